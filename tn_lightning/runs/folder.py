"""A run's folder: its config, its logs and its checkpoints."""

import itertools
import os
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from .. import registry
from .._internal.files import sync_file
from ..config.yaml_files import dump
from .checkpoints import is_whole

_PACKAGES = ("tn-lightning", "torch", "lightning", "torchmetrics", "numpy")


class NoRunError(ValueError):
    """A file or folder is there, but no config of a run is with it."""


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

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """Return the run that a user means by its folder, by `ROOT/NAME`, or by a checkpoint in it.

        Raises:
            ValueError: If the path is none of these.
        """
        path = Path(path).expanduser()
        if not path.exists():
            raise ValueError(f"{path}: No such file or directory.")
        if path.is_dir():
            runs = [cls(path), *sorted(cls.existing(path), key=lambda run: not run.checkpoints())]
        else:
            above = (path if "checkpoints" in path.parts else path.absolute()).parents
            runs = [cls(path.parent), *(cls(each.parent) for each in above if each.name == "checkpoints")]
        for run in runs:
            if run.config.is_file():
                return run
        raise NoRunError(
            f"{path} belongs to no run; give a folder such as lightning_logs/NAME/version_0 or a checkpoint "
            "in it, or copy the run's config.yaml beside the checkpoint."
        )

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

    def checkpoints(self) -> list[Path]:
        """List those of the last and the previous checkpoint that exist."""
        return list(filter(Path.exists, (self.last, self.previous)))

    def save_config(self, config: Mapping[str, object], **history: object) -> None:
        """Write the config. Its provenance gets the versions of what runs it, and `history`."""
        plugins = {entry.distribution: entry.version for entry in registry.entries() if entry.version}
        provenance = {
            "python": platform.python_version(),
            "packages": {name: metadata.version(name) for name in _PACKAGES} | plugins,
            "threads": torch.get_num_threads(),
            "directory": os.getcwd(),
            **history,
        }
        partial = self.config.with_suffix(".partial")
        partial.write_text(dump({**config, "provenance": provenance}), "utf-8")
        _sync(partial)
        partial.replace(self.config)

    def save_checkpoint(self, write: Callable[[Path], None], first: bool) -> None:
        """Write on all processes, and have the first put the file in place of the last."""
        partial = self.last.with_suffix(".partial")
        write(partial)
        if first:
            _sync(partial)
            if self.last.exists():
                self.last.replace(self.previous)
            partial.replace(self.last)

    def set_aside_torn(self) -> list[Path]:
        """Rename damaged checkpoints that are newer than a whole one, and list them."""
        torn = list(itertools.takewhile(lambda path: not is_whole(path), self.checkpoints()))
        for path in torn:
            path.replace(path.with_suffix(".torn"))
        return torn


def checkpoint_at(path: str | os.PathLike[str]) -> Path:
    """Return the checkpoint that a user means by a file, a run's folder, or `ROOT/NAME`."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    for run in (RunFolder(path), *RunFolder.existing(path)):
        if found := run.checkpoints():
            return found[0] if len(found) == 1 or is_whole(found[0]) else found[1]
    raise ValueError(f"{path} holds no checkpoints/last.ckpt; give a run that has trained, or a .ckpt file.")


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        sync_file(file)
