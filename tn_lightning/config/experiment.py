"""A whole config: its sections, and the objects built from them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything

from .._internal.messages import suggest
from .._internal.rng import default_seed
from .errors import ConfigError
from .nodes import REFERABLE, Group, Node, follow
from .resolve import arguments
from .signatures import Signature, Slot, signature
from .tree import as_list, is_object, merge

_SECTIONS = {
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
}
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

    Args:
        config: The config as plain data, as `read` gives it.

    Attributes:
        log_dir: What `${log_dir}` stands for.

    Raises:
        ConfigError: If a name, key or value is wrong.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        written = {name: value for name, value in merge({}, config).items() if name not in _IGNORED}
        for theirs, ours in (("optimizer", "optimizer"), ("lr_scheduler", "scheduler")):
            if (value := written.pop(theirs, None)) is not None:  # Where LightningCLI has them.
                written = merge(written, {"model": {ours: value}})
        written |= {name: as_list(written[name]) for name in ("logs", "import_from") if name in written}
        # Last on the path, so as to hide no installed module.
        sys.path += [each for each in map(str, written.get("import_from", ())) if each not in sys.path]
        self._settings = {}
        for name, owner in (("trainer", Trainer), ("checkpoint", Saving)):
            given = written.pop(name, None) or {}
            if not isinstance(given, dict) or is_object(given):
                raise ConfigError(f"{name}: give a mapping of its settings.")
            self._settings[name] = arguments(given, signature(owner, None), name, f"the {name}")
        for name in written.keys() - _SECTIONS.keys():
            for meant in (f"{prefix}{name}".replace("-", "_") for prefix in ("", "max_")):
                if meant in self._settings["trainer"].signature.own:
                    raise ConfigError(f"{name}: a config has no such key; did you mean trainer.{meant}?")
        sections = Signature(_SECTIONS, dict.fromkeys(self._settings, Slot()), open=False)
        self._sections = arguments(written, sections, "", "a config")
        self._built: dict[str, Any] = {}
        self._building: list[str] = []
        self.log_dir = "."

    def dump(self) -> dict[str, Any]:
        """Give the resolved config, with the seed and all plain defaults but the Trainer's."""
        sections = self._sections.dump() | {"seed_everything": self.seed}
        trainer = Group(self._settings["trainer"].given).dump()  # A recipe plans what is left out.
        return sections | {"trainer": trainer, "checkpoint": self._settings["checkpoint"].dump()}

    @property
    def seed(self) -> int:
        """The seed. True and false stand for that of the environment, which by default is 0."""
        seed = self.get("seed_everything")
        seed = default_seed() if isinstance(seed, bool) else seed
        if not 0 <= seed < 2**32:
            raise ConfigError(f"seed_everything: {seed} is not allowed; give 0 to {2**32 - 1}.")
        return seed

    def build(self) -> tuple[LightningModule, LightningDataModule | None]:
        """Seed the generators, then build the data module and the engine, and give both, engine first."""
        seed_everything(self.seed, workers=True, verbose=False)
        data = self.get("data")
        return self.get("model"), data

    def settings(self, section: str) -> dict[str, Any]:
        """Build what the config gives under "trainer" or "checkpoint"."""
        return dict(self._settings[section].bind(dict, self._lookup).keywords)

    def setting(self, name: str) -> Any:
        """Build one of the Trainer's arguments, or give None if the config has none."""
        node = self._settings["trainer"].given.get(name)
        return None if node is None else node.build(self._lookup)

    def get(self, section: str) -> Any:
        """Build a section such as "data" or "logs", or give its default."""
        node = self._sections.given.get(section)
        return _SECTIONS[section].default if node is None else self._once(section, node)

    def _once(self, key: str, node: Node) -> Any:
        if key in self._building:
            raise ConfigError(f"{key}: refers to itself, through {' and '.join(self._building)}.")
        if key not in self._built:
            self._building.append(key)
            try:
                self._built[key] = node.build(self._lookup)
            finally:
                self._building.pop()
        return self._built[key]

    def _lookup(self, path: str) -> Any:
        section, *names = path.split(".")
        if section not in REFERABLE:
            raise ValueError(f"${{{path}}} starts with no section; {suggest(section, REFERABLE)}")
        if section == "log_dir":
            return self.log_dir
        node = self._sections.given.get(section)
        if isinstance(node, Group) and names:  # An unused dataset is never built.
            item = follow(node.items, names[:1], path)
            return follow(self._once(f"{section}.{names[0]}", item), names[1:], path)
        return follow(self.get(section), names, path)
