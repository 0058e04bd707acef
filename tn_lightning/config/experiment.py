"""A whole config: its sections, and the objects built from them."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything

from .._internal.rng import default_seed
from .errors import ConfigError
from .nodes import Builder, Node, dump, refuse_explosion
from .process import importable, seed_variables
from .resolve import arguments, with_defaults
from .signatures import Signature, Slot
from .tree import as_list, differences, is_object, leaves, merge

_SECTIONS = Signature(
    own={
        "name": Slot(str, default="experiment"),
        "recipe": Slot(str | None, default=None),
        "import_from": Slot(list[str], default=[]),
        "seed_everything": Slot(int | bool, default=0),
        "values": Slot(dict[str, Any], default={}),
        "datasets": Slot(dict[str, Any], "datasets", {}),
        "data": Slot(LightningDataModule | None, "datamodules", None),
        "model": Slot(LightningModule, "engines"),
        "logs": Slot(list[Any], "log_views", []),
        "ckpt_path": Slot(str | None, default=None),
        "weights": Slot(str | None, default=None),
    },
    passed_on={"trainer": Slot(), "checkpoint": Slot()},
)
_IGNORED = ("provenance", "weights_only", "verbose", "return_predictions")


@dataclass
class Saving:
    """When a run saves its checkpoint, beside its end and a signal."""

    every_seconds: float | None = 10.0
    every_steps: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value > 0:
                raise ConfigError(f"checkpoint.{name}: {value} is not allowed; give more than 0, or null.")


class Experiment:
    """A config, checked. Its objects are built on first use, each once.

    Two things outlast it in the process: the modules that the config names stay imported, and `build` seeds
    the global generators. `sys.path` and the environment are as before; see `applied`.

    Args:
        config: The config as plain data, as `read` returns it.

    Attributes:
        referred: What references have stood for, by dotted path. An entry put here is used as it is.

    Raises:
        ConfigError: If a name, key or value is wrong.

    Example:
        >>> network = {"class_path": "linear", "in_features": 4, "out_features": "${values.classes}"}
        >>> config = {"values": {"classes": 3}, "model": {"class_path": "optim", "network": network}}
        >>> engine, data = Experiment(config).build()
        >>> engine.network
        Linear(in_features=4, out_features=3, bias=True)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        written = {name: value for name, value in merge({}, config).items() if name not in _IGNORED}
        for theirs, ours in (("optimizer", "optimizer"), ("lr_scheduler", "scheduler")):
            if (value := written.pop(theirs, None)) is not None:  # Where LightningCLI has them.
                written = merge(written, {"model": {ours: value}})
        written |= {name: as_list(written[name]) for name in ("logs", "import_from") if name in written}
        refuse_explosion(written)
        self._folders = list(map(str, written.get("import_from", ())))
        with importable(self._folders):
            self._settings = {
                "trainer": _settings(written.pop("trainer", None), Trainer, "trainer"),
                "checkpoint": _settings(written.pop("checkpoint", None), Saving, "checkpoint"),
            }
            _refuse_trainer_keys(written.keys() - _SECTIONS.own.keys())
            self._sections = arguments(written, _SECTIONS, "", "a config")
        defaults = {name: Node.default(name, slot.default) for name, slot in _SECTIONS.own.items()}
        self._builder = Builder(defaults | self._sections)
        self.referred = self._builder.referred

    @property
    def log_dir(self) -> str:
        """What `${log_dir}` stands for: the working folder, until it is set."""
        return self._builder.log_dir

    @log_dir.setter
    def log_dir(self, folder: str) -> None:
        self._builder.log_dir = folder

    @functools.cached_property
    def seed(self) -> int:
        """The seed. True and false stand for that of the environment, which by default is 0."""
        seed = self._builder.build(self._builder.sections["seed_everything"])
        seed = default_seed() if isinstance(seed, bool) else seed
        if not 0 <= seed < 2**32:
            raise ConfigError(f"seed_everything: {seed} is not allowed; give 0 to {2**32 - 1}.")
        return seed

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put `import_from` on `sys.path`, and the seed into Lightning's environment variables, for a block.

        Train inside it if processes are spawned, or if your modules import one another inside functions.
        """
        with importable(self._folders), seed_variables(self.seed):
            yield

    def build(self) -> tuple[LightningModule, LightningDataModule | None]:
        """Seed the global generators, and then build the data module and the engine.

        Returns:
            The engine, and the data module if the config has one.
        """
        with self.applied():
            seed_everything(self.seed, workers=True, verbose=False)
            data = self.get("data")
            return self.get("model"), data

    def get(self, section: str) -> Any:
        """Build a section such as "data" or "logs", or return its default."""
        return (
            self.referred[section]
            if section in self.referred
            else self._build(self._builder.sections[section])
        )

    def partial(self, section: str, without: Collection[str] = ()) -> functools.partial[Any] | None:
        """Return a section's class with its built arguments, less the optional ones that `without` names."""
        bind = self._builder.sections[section].bind
        with self.applied():
            return bind(self._builder, without) if bind else None

    def settings(self, section: str) -> dict[str, Any]:
        """Build what the config gives under "trainer" or "checkpoint"."""
        return {name: self._build(node) for name, node in self._settings[section].items()}

    def setting(self, name: str) -> Any:
        """Build one of the Trainer's arguments, or return None if the config has none."""
        node = self._settings["trainer"].get(name)
        return node and self._build(node)

    def dump(self) -> dict[str, Any]:
        """Return the resolved config, with the seed and all plain defaults but the Trainer's."""
        return dump(self._written())

    def differences(
        self, saved: Mapping[str, Any], planned: Mapping[str, Any] | None = None
    ) -> dict[str, tuple[Any, Any]]:
        """Compare with a run's saved config as plain data, so that nothing which that names is imported.

        Args:
            saved: The other config. An argument that it lacks, and that is at its default here, is the same.
            planned: Further arguments of the Trainer, which count as this config's.

        Returns:
            The saved value and this config's, by dotted key.
        """
        theirs = {name: value for name, value in saved.items() if name not in _IGNORED}
        plan = {"trainer": dict(planned or {})}
        stated = dict(leaves(theirs)) | dict(leaves(merge(dump(self._written(), defaults=False), plan)))
        return {
            key: pair for key, pair in differences(theirs, merge(self.dump(), plan)).items() if key in stated
        }

    def _written(self) -> dict[str, Any]:
        return with_defaults(self._sections, _SECTIONS) | {
            "seed_everything": self.seed,
            "trainer": self._settings["trainer"],  # A recipe plans what is left out.
            "checkpoint": with_defaults(self._settings["checkpoint"], Signature.of(Saving)),
        }

    def _build(self, node: Node) -> Any:
        with self.applied():
            return self._builder.build(node)


def _settings(given: object, owner: type, name: str) -> dict[str, Node]:
    if not isinstance(given := given or {}, dict) or is_object(given):
        raise ConfigError(f"{name}: give a mapping of its settings.")
    return arguments(given, Signature.of(owner), name, f"the {name}")


def _refuse_trainer_keys(unknown: set[str]) -> None:
    for name in unknown:
        for meant in (f"{prefix}{name}".replace("-", "_") for prefix in ("", "max_")):
            if meant in Signature.of(Trainer).own:
                raise ConfigError(f"{name}: a config has no such key; did you mean trainer.{meant}?")
