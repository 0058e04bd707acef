"""Find the run that `--resume` continues, or that an evaluation is about.

Other runs' configs are compared as plain data, so nothing that they name is imported.
"""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from ..config.errors import ConfigError
from ..config.experiment import Experiment
from ..config.tree import leaves, merge
from ..config.yaml_files import read
from .folder import RunFolder

_STEPS = {"trainer.max_steps", "trainer.max_epochs"}
_LENGTH = (*_STEPS, "trainer.max_time")

# Where a run computes and what it shows. Any other key may change the result.
_FUSED = "model.optimizer.fused"
_FREE = (
    _FUSED,
    *("name", "checkpoint", "logs", "data.predict"),
    *("data.num_workers", "data.persistent_workers", "data.pin_memory", "data.on_device"),
    *("trainer.accelerator", "trainer.strategy", "trainer.devices", "trainer.num_nodes"),
    *("trainer.benchmark", "trainer.deterministic", "trainer.inference_mode", "trainer.detect_anomaly"),
    *("trainer.default_root_dir", "trainer.logger", "trainer.log_every_n_steps", "trainer.profiler"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.enable_autolog_hparams"),
    *("trainer.num_sanity_val_steps", "trainer.limit_predict_batches"),
)
_FREE_IN_EVALUATION = ("data.test", "data.eval_batch_size", "trainer.limit_test_batches", "model.meters")
_PER_PROCESS = ("data.batch_size", "data.lanes")
_TRAINER_DEFAULTS = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
_MOST_SHOWN = 3

# The configs of release 0.1 do not say what their recipe has planned. Its recipes plan these.
_PLANNED_IN_0_1 = ("max_steps", "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")


@dataclass
class EarlierRun:
    """A saved run, compared with the experiment at hand.

    Attributes:
        folder: Its folder.
        config: Its config.
        planned: The Trainer's arguments in it that its recipe has chosen.
        differences: What makes it another experiment, as its value and the present one by dotted key.
        lengths: The same for the limits on its length, and for a batch size that changes with them.
    """

    folder: RunFolder
    config: dict[str, Any]
    planned: dict[str, Any]
    differences: dict[str, tuple[Any, Any]]
    lengths: dict[str, tuple[Any, Any]]

    @property
    def has_other_time(self) -> bool:
        """Whether `max_time` has changed."""
        return any(_is_within(key, ["trainer.max_time"]) for key in self.lengths)

    @property
    def has_other_batch(self) -> bool:
        """Whether it is to go on with another batch size."""
        return not self.lengths.keys().isdisjoint(_PER_PROCESS)

    @classmethod
    def compare(cls, folder: RunFolder, experiment: Experiment, free: Sequence[str]) -> "EarlierRun":
        """Read a run's config, and find what differs outside the `free` keys."""
        saved, asked = read(folder.config), experiment.dump()
        trainer = saved.get("trainer") or {}
        names = saved.get("provenance", {}).get("planned", _PLANNED_IN_0_1 if saved.get("recipe") else ())
        planned = {name: trainer[name] for name in names if name in trainer}
        kept = {name: value for name, value in planned.items() if name not in asked["trainer"]}
        found = experiment.differences(saved, planned=kept)
        for name, usual in _TRAINER_DEFAULTS.items():
            pair = [each.get(name, usual) for each in (trainer, kept | asked["trainer"])]
            if name.endswith(("_batches", "_interval")) and {*map(type, pair)} == {int, float}:
                found[f"trainer.{name}"] = tuple(pair)  # 1 is a batch, and 1.0 all of them.
            elif pair[0] == pair[1]:
                found.pop(f"trainer.{name}", None)
        found = {key: pair for key, pair in found.items() if not _is_within(key, free)}
        lengths = {key: found.pop(key) for key in list(found) if _is_within(key, _LENGTH)}
        (key, then), (_, now) = _total_batch(saved), _total_batch(asked)
        is_resized = found.pop(key, None) is not None
        if then != now:
            # At the same length it is another job of a sweep. The loader refuses it inside an epoch.
            extends = is_resized and lengths.keys() & _STEPS
            (lengths if extends else found)[key] = (then, f"{now} over all processes")
        return cls(folder, saved, planned, found, lengths)

    def continued(self, experiment: Experiment) -> Experiment:
        """Return the experiment with this run's `fused`, since its checkpoint sets that for the optimizer."""
        then, now = (dict(leaves(each)) for each in (self.config, experiment.dump()))
        if _FUSED not in now or then.get(_FUSED) == now[_FUSED]:
            return experiment
        return Experiment(merge(experiment.dump(), {"model": {"optimizer": {"fused": then.get(_FUSED)}}}))

    def describe(self) -> str:
        """Say how the experiment at hand differs from this run's."""
        pairs = self.differences or self.lengths
        changes = [f"{key}: was {then} and is {now}" for key, (then, now) in pairs.items()]
        more = [f"and {len(changes) - _MOST_SHOWN} more"] if len(changes) > _MOST_SHOWN else []
        return "; ".join(changes[:_MOST_SHOWN] + more)

    def extensions(self, step: int) -> list[dict[str, Any]]:
        """Return the steps at which the run's length has changed, with the limits that held until then."""
        earlier = self.config.get("provenance", {}).get("extended", [])
        limits = {key: then for key, (then, _) in self.lengths.items()}
        return [*earlier, {"step": step, **limits}] if limits else earlier

    def refuse_fixed_length(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        """Raise if the number of steps changes under a saved scheduler that is made for it, as OneCycleLR is.

        An engine refuses that only once the run's config has been replaced, and other modules never do.
        """
        is_fixed = any("total_steps" in state for state in checkpoint.get("lr_schedulers", ()))
        if is_fixed and self.lengths.keys() & _STEPS:
            raise ConfigError(
                f"{self.describe()}, but the saved scheduler is made for the old length. Restore it, or "
                f"replace --resume by --weights {path} to start from the weights alone."
            )

    def refuse_if_past_its_end(self, trainer: Trainer) -> None:
        """Raise if new limits have left a Trainer nothing to train, which would report the old result."""
        if self.lengths and (0 <= trainer.max_steps < trainer.global_step or not trainer.should_stop):
            raise ConfigError(
                f"{self.describe()}, but {self.folder.path} is already at step {trainer.global_step} and "
                f"epoch {trainer.current_epoch}. To extend that run, put both max_steps and max_epochs "
                "beyond that; for a run of this length, give another --name."
            )


def find_resumable(folders: Sequence[RunFolder], experiment: Experiment) -> EarlierRun | None:
    """Return the first run of the experiment, or None if no run has trained.

    Raises:
        ConfigError: If all the runs that have trained are other experiments.
    """
    run = _find(folders, experiment, _FREE)
    if run is not None and run.differences:
        raise ConfigError(
            f"{run.describe()}, so {run.folder.path} is another experiment. Continue that run with "
            f"`run {run.folder.path} --resume`, give this one its own --name, or replace --resume by "
            f"--weights {run.folder.last} (or --ckpt_path, to keep the optimizer too)."
        )
    return run


def find_requeued(folders: Sequence[RunFolder], experiment: Experiment) -> EarlierRun | None:
    """Return the first run of the experiment that also has its length, for a job that starts again."""
    run = _find(folders, experiment, _FREE)
    return None if run is None or run.differences or run.lengths else run


def find_trained(folders: Sequence[RunFolder], experiment: Experiment) -> Path | None:
    """Return the folder of the first run of the experiment, or None if no run has trained.

    Raises:
        ConfigError: If all the runs that have trained are other experiments.
    """
    trained = [folder for folder in folders if folder.checkpoints()]
    run = _find(trained, experiment, (*_FREE, *_FREE_IN_EVALUATION))
    if run is not None and (run.differences or run.has_other_batch):
        raise ConfigError(
            f"{run.describe()}, so {run.folder.path} is another experiment. Name the run to evaluate, as in "
            f"--ckpt_path {run.folder.path}."
        )
    return run.folder.path if run else None


def _find(folders: Sequence[RunFolder], experiment: Experiment, free: Sequence[str]) -> EarlierRun | None:
    """Return a run of the same length, else one of another length, else the first that has trained."""
    runs = []
    for folder in folders:
        with contextlib.suppress(ConfigError):  # Without a config that can be read, it is no run.
            run = EarlierRun.compare(folder, experiment, free)
            if folder.checkpoints() or not (run.differences or run.lengths):
                runs.append(run)
    same = [run for run in runs if not run.differences]
    same.sort(key=lambda run: (run.has_other_batch, bool(run.lengths), not run.folder.checkpoints()))
    return next(iter(same or runs), None)


def may_change_result(key: str) -> bool:
    """Return whether a dotted key of a config is part of what makes it an experiment."""
    return not _is_within(key, _FREE)


def _is_within(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _total_batch(config: Mapping[str, Any]) -> tuple[str, object]:
    """Return the key that sizes a batch, and its size over all processes, where the config tells them."""
    trainer, data = config.get("trainer") or {}, config.get("data") or {}
    devices, nodes = trainer.get("devices", 1), trainer.get("num_nodes", 1)
    devices = len(devices) if isinstance(devices, list) else devices
    sizes = ((key, size) for key, size in leaves(data, "data") if key in _PER_PROCESS and size)
    key, size = next(sizes, ("trainer.devices", 1))
    factors = (size, devices, nodes)
    if all(isinstance(each, int) and each > 0 for each in factors):
        return key, math.prod(factors)
    return key, " x ".join(map(str, factors))
