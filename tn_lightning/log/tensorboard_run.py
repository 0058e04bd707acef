"""Which folder a run's event files go into.

TensorBoard shows a folder as one run, and a point at an earlier step hides the rest of its curve. So two runs
never share a folder, and only a resumed run goes back in its own.
"""

import itertools
import os
import tempfile
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from .._internal.tensorboard import forget_from

_EVENTS = "events.out.tfevents."
_CHECKPOINTS = ".checkpoints"  # In a run's folder: a line for each checkpoint that the run has saved.


class Runs:
    """The runs in `root`, `root/run_1`, `root/run_2` and so on, and one writer that is turned between them.

    Attributes:
        current: The folder of the run that is written, or None until a new run needs one.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._writer: tuple[int, SummaryWriter] | None = None  # With the process that it belongs to.
        self.turn_to(None)

    def turn_to(self, run: Path | None, purge_step: int | None = None) -> None:
        """Go on with a run from a step, or with None begin a new run."""
        self.current, self._purge_step = run, purge_step

    def writer(self) -> SummaryWriter:
        """Return the writer, set to the current run."""
        if self._writer is None or self._writer[0] != os.getpid():  # A forked process lacks its thread.
            self._writer = os.getpid(), _closed_writer()
            weakref.finalize(self, _close, *self._writer)
        writer = self._writer[1]
        if self.current is None:
            later = (self.root / f"run_{number}" for number in itertools.count(1))
            self.current = next(run for run in itertools.chain([self.root], later) if not _is_used(run))
        if writer.log_dir != str(self.current) or self._purge_step is not None:
            writer.close()
            writer.log_dir = str(self.current)
        if self._purge_step is not None:
            # Files are read in the order of their names, and the time in those is in whole seconds.
            if any(self.current.glob(f"{_EVENTS}{int(time.time())}.*")):
                time.sleep(1 - time.time() % 1)
            forget_from(writer, self._purge_step)
            self._purge_step = None
        return writer

    def record_checkpoints(self, checkpoints: Iterable[str]) -> None:
        """Note checkpoints as the current run's own."""
        if self.current is not None and self.current.is_dir():
            new = _identities(checkpoints) - _recorded(self.current)
            with (self.current / _CHECKPOINTS).open("a") as file:
                file.writelines(f"{line}\n" for line in new)

    def owner(self, checkpoint: str | os.PathLike[str]) -> Path | None:
        """Return the run that has recorded a checkpoint, or else the only run, if there is just one."""
        runs = [run for run in [self.root, *self.root.glob("run_*")] if _is_used(run)]
        owners = [run for run in runs if _identities([checkpoint]) & _recorded(run)] or runs
        return owners[0] if len(owners) == 1 else None

    def close(self) -> None:
        """Release the file. The writer opens another when it is used again."""
        if self._writer is not None:
            _close(*self._writer)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_writer": None}


def _closed_writer() -> SummaryWriter:
    """Return a writer that opens a file in its `log_dir` when it is first used.

    The Trainer asks for the writer before it says whether it resumes, and a new one makes a file at once.
    """
    with tempfile.TemporaryDirectory() as scratch, SummaryWriter(scratch) as writer:
        return writer


def _close(process: int, writer: SummaryWriter) -> None:
    if process == os.getpid():
        writer.close()


def _is_used(run: Path) -> bool:
    return any(run.glob(f"{_EVENTS}*"))


def _recorded(run: Path) -> set[str]:
    return set((run / _CHECKPOINTS).read_text().splitlines()) if (run / _CHECKPOINTS).exists() else set()


def _identities(checkpoints: Iterable[str | os.PathLike[str]]) -> set[str]:
    """Name files by their size and time, as a later run may save under the same path."""
    stats = [os.stat(path) for path in checkpoints if os.path.exists(path)]
    return {f"{stat.st_size} {stat.st_mtime_ns}" for stat in stats}
