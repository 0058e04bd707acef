"""Open checkpoints that may be damaged, or someone else's."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from ..config.errors import blame


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Open a checkpoint without running or importing anything that it names."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True) if is_whole(path) else None
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}; give a .ckpt file.") from None
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds more than tensors and plain values; it is not loaded.") from None
    except RuntimeError:
        saved = None
    if not isinstance(saved, dict) or "state_dict" not in saved:
        raise ValueError(f"{path} is not a checkpoint, or a damaged one; give a .ckpt file.")
    return saved


def is_whole(path: Path) -> bool:
    """Return whether every byte of a checkpoint matches its checksums."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except (zipfile.BadZipFile, OSError, ValueError, EOFError, NotImplementedError, RuntimeError):
            return False


def load_weights(engine: LightningModule, saved: dict[str, Any], path: Path) -> None:
    """Put a checkpoint's weights into an engine, refusing those of another network."""
    engine.configure_model()
    with blame(f"{path} does not fit this model"):
        engine.load_state_dict(saved["state_dict"])
