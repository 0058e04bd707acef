"""A run's folder: its config, its logs and its checkpoints."""

import os
import platform
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import registry
from .._internal.files import sync_file
from ..config.yaml_files import dump

_PACKAGES = ("tn-lightning", "torch", "lightning", "torchmetrics", "numpy")


@dataclass(frozen=True)
class RunFolder:
    """`ROOT/NAME/version_N`. Files in it are replaced whole or not at all."""

    path: Path

    @classmethod
    def existing(cls, parent: Path) -> list["RunFolder"]:
        """List the runs of one name, newest first."""
        runs = [cls(path) for path in parent.glob("version_*") if path.name.partition("_")[2].isdecimal()]
        return sorted(runs, key=lambda run: -run.version)

    @classmethod
    def new(cls, parent: Path) -> "RunFolder":
        """Make the next version, which no run that starts at the same moment can get."""
        parent.mkdir(parents=True, exist_ok=True)
        number = max((run.version + 1 for run in cls.existing(parent)), default=0)
        while True:
            try:
                (parent / f"version_{number}").mkdir()
            except FileExistsError:
                number += 1
            else:
                return cls(parent / f"version_{number}")

    @property
    def version(self) -> int:
        """The run's number."""
        return int(self.path.name.partition("_")[2])

    @property
    def config(self) -> Path:
        """The resolved config."""
        return self.path / "config.yaml"

    @property
    def last(self) -> Path:
        """The newest checkpoint."""
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def previous(self) -> Path:
        """The checkpoint before it, kept until the run has finished."""
        return self.last.with_name("previous.ckpt")

    def save_config(self, config: dict[str, Any]) -> None:
        """Write the config, with the versions of what runs it."""
        import torch

        plugins = {entry.distribution: entry.version for entry in registry.entries() if entry.version}
        provenance = {
            "python": platform.python_version(),
            "packages": {name: metadata.version(name) for name in _PACKAGES} | plugins,
            "threads": torch.get_num_threads(),
            "directory": os.getcwd(),
            "arguments": sys.argv[1:],
        }
        partial = _partial(self.config)
        partial.write_text(dump({**config, "provenance": provenance}), "utf-8")
        _sync(partial)
        partial.replace(self.config)

    def save_checkpoint(self, write: Callable[[Path], None], first: bool) -> None:
        """Write on all processes, and have the first put the file in place of the last."""
        partial = _partial(self.last)
        write(partial)
        if first:
            _sync(partial)
            if self.last.exists():
                self.last.replace(self.previous)
            partial.replace(self.last)

    def set_aside_torn(self) -> list[Path]:
        """Rename damaged checkpoints that are newer than a whole one, and list them."""
        torn = []
        for path in filter(Path.exists, (self.last, self.previous)):
            if is_whole(path):
                break
            torn.append(path)
            path.replace(path.with_suffix(".torn"))
        return torn

    def newest_checkpoint(self) -> Path | None:
        """Give the checkpoint to go on from, once the torn ones are set aside."""
        return next(filter(Path.exists, (self.last, self.previous)), None)


def checkpoint_at(path: str | os.PathLike[str]) -> Path:
    """Give the checkpoint that a user means by a file, a run's folder, or the folder of several runs."""
    path = Path(path).expanduser()
    runs = [RunFolder(path), *RunFolder.existing(path)]
    return next(filter(None, map(RunFolder.newest_checkpoint, runs)), path)


def is_whole(path: Path) -> bool:
    """Tell whether every byte of a checkpoint matches its checksums."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except (zipfile.BadZipFile, OSError, ValueError, EOFError, NotImplementedError, RuntimeError):
            return False


def _partial(path: Path) -> Path:
    return path.with_suffix(".partial")


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        sync_file(file)
