"""What a run starts from: nothing, some weights, or a whole checkpoint."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..config.errors import ConfigError, blame
from ..config.experiment import Experiment
from .folder import checkpoint_at, is_whole
from .resume import EarlierRun, weights_alone
from .saver import STOPPED_EARLY


@dataclass
class Start:
    """Where a run starts.

    Attributes:
        checkpoint: The file that the Trainer restores, if any.
        step: Its step.
        finished: Whether a callback has ended that run, which Lightning would train further.
    """

    checkpoint: str | None = None
    step: int = 0
    finished: bool = False


def prepare(experiment: Experiment, earlier: EarlierRun | None, trained: Path | None) -> Start:
    """Load the weights that a run starts from into its engine, refusing files that do not fit it.

    Args:
        experiment: The config, built.
        earlier: The run to resume, whose checkpoint comes before any that the config names.
        trained: A checkpoint to evaluate if the config names none.
    """
    files = {
        "--resume": earlier and earlier.folder.newest_checkpoint(),
        "ckpt_path": experiment.get("ckpt_path"),
        "weights": experiment.get("weights"),
        "the latest run": trained,
    }
    key = next((key for key, file in files.items() if file), None)
    if key is None:
        return Start()
    path = checkpoint_at(str(files[key]))
    saved = _read(path, key)
    with blame(f"{key}: {path} does not fit this model"):
        experiment.get("model").load_state_dict(saved["state_dict"])
    if key == "weights":
        return Start()
    start = Start(str(path), saved.get("global_step", 0))
    if earlier is not None and key == "--resume":
        changed = earlier.differences.keys()
        fixed_length = any("total_steps" in state for state in saved.get("lr_schedulers", ()))
        if fixed_length and (limits := sorted(changed & {"trainer.max_steps", "trainer.max_epochs"})):
            reason = "the saved scheduler is made for the old length"
            raise ConfigError(f"{limits[0]}: {reason}. {weights_alone(earlier.folder)}")
        new_rules = any(each.startswith(("trainer.max_", "trainer.callbacks")) for each in changed)
        start.finished = saved.get(STOPPED_EARLY, False) and not new_rules
    return start


def _read(path: Path, key: str) -> dict[str, Any]:
    """Open a checkpoint without running or importing anything that it names."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True) if is_whole(path) else None
    except OSError as error:
        raise ConfigError(f"{key}: {path}: {error.strerror}; give a .ckpt file.") from None
    except pickle.UnpicklingError:
        raise ConfigError(
            f"{key}: {path} holds more than tensors and plain values; it is not loaded."
        ) from None
    except RuntimeError:
        saved = None
    if not isinstance(saved, dict) or "state_dict" not in saved:
        raise ConfigError(f"{key}: {path} is not a checkpoint, or a damaged one; give a .ckpt file.")
    return saved
