"""Finding the run that `--resume` continues, or that an evaluation is about."""

import contextlib
import functools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.errors import ConfigError
from ..config.experiment import Experiment
from ..config.tree import as_list, leaves, merge
from ..config.yaml_files import read
from .folder import RunFolder

# A data module itself refuses a total batch size or lane count other than the checkpoint's.
_MAY_CHANGE = ("trainer.", "checkpoint.", "logs.", "data.num_workers", "data.batch_size", "data.lanes")


@dataclass
class EarlierRun:
    """A run that could be continued.

    Attributes:
        folder: Its folder.
        config: Its saved config, with the user's changes laid over it.
        differences: What those alter, as the old and the new value by dotted key.
        unasked: Its settings, by dotted key, that a new run of the same command would not have.
    """

    folder: RunFolder
    config: dict[str, Any]
    differences: dict[str, tuple[Any, Any]]
    unasked: dict[str, Any]

    @classmethod
    def open(cls, folder: RunFolder, changes: list[dict[str, Any]], asked: dict[str, Any]) -> "EarlierRun":
        """Compare a run's saved config with the user's changes, and with the config of a new run."""
        saved = Experiment(read(folder.config)).dump()
        config = functools.reduce(lambda then, change: merge(then, _news(change, then)), changes, saved)
        config = Experiment(config).dump()
        unasked = {key: kept for key, (kept, _) in _differences(config, asked).items()}
        return cls(folder, config, _differences(saved, config), unasked)

    @property
    def own_settings(self) -> list[str]:
        """The flags that would make a new run of the same command this experiment."""
        own = {key: value for key, value in self.unasked.items() if not key.startswith(_MAY_CHANGE)}
        return [shlex.join([f"--{key}", "null" if each is None else str(each)]) for key, each in own.items()]


def _differences(one: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, after = dict(leaves(one)), dict(leaves(other))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    pairs.pop("trainer.default_root_dir", None)  # The folder may have been moved.
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def find_run(parent: Path, changes: list[dict[str, Any]], asked: dict[str, Any]) -> EarlierRun | None:
    """Give the newest run of the same experiment, or else the newest that the changes do not contradict.

    Args:
        parent: The folder of the runs.
        changes: The user's files and flags.
        asked: The resolved config that a new run would have.

    Raises:
        ConfigError: If the changes would make every run with a checkpoint another experiment.
    """
    fitting, refusals = [], []
    for folder in RunFolder.existing(parent):
        has_checkpoint = folder.newest_checkpoint() is not None
        try:
            run = EarlierRun.open(folder, changes, asked)
        except ConfigError as error:
            refusals += [f"{folder.path} cannot resume: {error}"] * has_checkpoint
            continue
        if key := next((key for key in run.differences if not key.startswith(_MAY_CHANGE)), None):
            then, now = run.differences[key]
            refusal = f"{key}: was {then} in {folder.path} and is now {now}, so that run cannot resume."
            refusals += [f"{refusal} {weights_alone(folder)}"] * has_checkpoint
        elif has_checkpoint or not run.differences:
            fitting.append(((bool(run.own_settings), bool(run.differences), not has_checkpoint), run))
    if refusals and not fitting:
        raise ConfigError(refusals[0])
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def find_trained(parent: Path, changes: list[dict[str, Any]], asked: dict[str, Any]) -> Path | None:
    """Give the checkpoint of the run that has this network and is most like the settings, newest first."""
    runs = []
    for folder in filter(RunFolder.newest_checkpoint, RunFolder.existing(parent)):
        with contextlib.suppress(ConfigError):
            runs.append(EarlierRun.open(folder, changes, asked))
    alike = [run for run in runs if not any(key.startswith("model.network") for key in run.differences)]
    best = min(alike, key=lambda run: (len(run.differences), len(run.unasked)), default=None)
    return best.folder.newest_checkpoint() if best else None


def weights_alone(folder: RunFolder) -> str:
    """Say what to do about a setting that a run cannot resume with."""
    return f"Restore it, or replace --resume by --weights {folder.last} to start from the weights alone."


def _news(change: Any, saved: Any) -> Any:
    """Leave out what a change appends to a list, where the saved run was given it too."""
    if not (isinstance(change, dict) and isinstance(saved, dict)):
        return change
    news = {}
    for key, value in change.items():
        if str(key).endswith("+"):
            had = as_list(saved.get(key[:-1]))
            news[key] = [item for item in as_list(value) if not any(_covers(each, item) for each in had)]
        else:
            news[key] = _news(value, saved.get(key))
    return news


def _covers(resolved: Any, item: Any) -> bool:
    is_verb = isinstance(resolved, dict) and list(resolved) == [item]
    return is_verb or merge(resolved, item) == resolved
