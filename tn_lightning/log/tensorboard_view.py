"""The view that writes TensorBoard's event files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter, summary

from .._internal.tensorboard import add_event, verbatim
from .tensorboard_run import Runs
from .view import LogView, Record

_MOST_CURVES = 32


class TensorBoardView(LogView):
    """Writes records, status messages and hyperparameters for TensorBoard.

    A number becomes a curve and a string becomes text. A dict, or a list of up to 32 items, gives a tag for
    each item, and a longer list or a matrix gives a histogram. Records without a step are counted.

    The first run writes into the folder, and later ones into `run_1`, `run_2` and so on inside it. A Trainer
    that resumes goes on with the checkpoint's run, and replaces its points from the checkpoint's step on.

    Args:
        path: The folder.
        purge_step: For a loop of your own that resumes: go on with the run in `path` from this step.

    Example:
        >>> for loss in (0.5, 0.25):
        ...     with tnl.Log(on_flush=tnl.TensorBoardView("curves")) as log:
        ...         log.set(loss=loss).flush(step=0)
        >>> os.path.isdir("curves/run_1")
        True
    """

    folder: Path

    def __init__(self, path: str | os.PathLike[str], *, purge_step: int | None = None) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"TensorBoardView: {path} is not a local folder; use a TensorBoardLogger there.")
        self.folder = Path(path).expanduser().absolute()
        self._hyperparameters: dict[str, Any] = {}
        self._runs = Runs(self.folder)
        self._turn_to(None if purge_step is None else self.folder, purge_step)

    def _turn_to(self, run: Path | None, purge_step: int | None = None) -> None:
        self._runs.turn_to(run, purge_step)
        self._first_step = purge_step or 0
        self._step, self._counting = self._first_step - 1, True
        self._ends: dict[str, int] = {}  # The last step of each key.
        self._messages = 0
        self._trained = self._described = False

    @property
    def writer(self) -> SummaryWriter:
        """The SummaryWriter, for images, histograms and the like. A Log gives it as its `experiment`."""
        return self._runs.writer()

    def restart(self) -> None:
        """Begin a new run, if this one has got beyond step 0. A Log calls this when a new training starts."""
        if self._trained:
            self._turn_to(None)
            self._runs.writer()  # Callers may hold it already.

    def resume(self, checkpoint: str | os.PathLike[str], step: int) -> None:
        """Go on with a checkpoint's run, or begin a new one if that is unknown. A Log calls this."""
        run = self._runs.owner(checkpoint)
        self._turn_to(run, None if run is None else step)
        self._runs.writer()  # Callers may hold it already.

    def record_checkpoints(self, checkpoints: Iterable[str]) -> None:
        """Note checkpoints as this run's own, for `resume` to find it by. A Log calls this."""
        self._runs.record_checkpoints(checkpoints)

    def write(self, record: Record) -> None:
        values = {key: value for key, value in record.items() if key != "step"}
        self._counting &= "step" not in record
        step = int(record.get("step", self._step + self._counting))
        keys = values.keys() - {"epoch"}
        if record.evaluation:
            # A fresh Trainer evaluates at step 0, and a resumed one counts its validation batches anew.
            if self._ends.get("epoch", self._first_step - 1) > step:
                values.pop("epoch", None)
            end = max((self._ends.get(key, self._first_step - 1) for key in keys), default=step)
            step = end + 1 if end > step else step
        elif any(self._ends.get(key, step) > step for key in keys):
            self._turn_to(None)
        self._step = step
        self._ends.update(dict.fromkeys(values, step))
        self._trained |= step > 0 and not record.evaluation
        self._add(values, step)

    def status(self, message: str, time: datetime) -> None:
        # TensorBoard keeps one text a step, so messages have a count of their own.
        self._add({"status": message}, self._first_step + self._messages)
        self._messages += 1

    def _add(self, values: Mapping[str, Any], step: int) -> None:
        """Write one event, since each costs a switch to the writer's thread."""
        parts = [part for tag, value in values.items() for part in _summarize(tag, value)]
        add_event(writer := self.writer, Event(step=step, summary=Summary(value=parts)))
        writer.flush()

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        self._hyperparameters.update(_flattened(values))

    def close(self) -> None:
        # Last, since TensorBoard shows a run's first set alone, and an engine writes a fuller one.
        if self._hyperparameters and not self._described:
            # Without the first part, a list of metrics, TensorBoard shows every curve's last value.
            for part in summary.hparams(self._hyperparameters, {})[1:]:
                add_event(self.writer, Event(summary=part))
            self._described = True
        self._hyperparameters = {}
        self._runs.close()


def _summarize(tag: str, value: object) -> Iterator[Summary.Value]:
    if isinstance(value, int | float):
        yield Summary.Value(tag=tag, simple_value=float(value))
    elif isinstance(value, str):
        yield from summary.text(tag, verbatim(value)).value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _summarize(f"{tag}/{key}", item)
    elif isinstance(value, list):
        if len(value) <= _MOST_CURVES and not any(isinstance(item, list) for item in value):
            yield from _summarize(tag, dict(enumerate(value)))
        elif numbers := list(_finite_numbers(value)):
            yield from summary.histogram(tag, np.array(numbers, dtype=np.float64), 30).value
        else:
            yield from _summarize(tag, str(value))


def _finite_numbers(values: list[Any]) -> Iterator[float]:
    for value in values:
        if isinstance(value, list):
            yield from _finite_numbers(value)
        elif isinstance(value, int | float) and abs(value) < float("inf"):
            yield value


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, int | float) else str(value)
