"""The view that writes TensorBoard's event files."""

import os
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG
from torch.utils.tensorboard import SummaryWriter, summary

from .._internal import tensorboard as summaries
from .event_files import cut, event_files, last_steps, read_events
from .view import LogView, Record

_MOST_CURVES = 32


class TensorBoardView(LogView):
    """Writes records, status messages and hyperparameters for TensorBoard.

    A number becomes a curve and a string becomes text. A dict, or a list of up to 32 items, gives a tag for
    each item, and a longer list or a matrix gives a histogram. Records without a step are counted on from
    where the folder ends. When a resumed run repeats steps, its points replace the earlier ones.

    Args:
        path: The folder of this run. Give each run its own.
    """

    folder: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"TensorBoardView: {path} is not a local folder; use a TensorBoardLogger there.")
        self.folder = Path(path).expanduser().absolute()
        self._hyperparameters: dict[str, Any] = {}
        self._session: _Session | None = None

    @property
    def writer(self) -> SummaryWriter:
        """The SummaryWriter, for images, histograms and the like. A Log gives it as its `experiment`."""
        return self._open().writer

    def _open(self) -> "_Session":
        # A forked process has the writer but not its thread.
        if self._session is None or self._session.process != os.getpid():
            self._session = _Session(self.folder)
        return self._session

    def write(self, record: Record) -> None:
        values = [item for key, value in record.items() if key != "step" for item in _summaries(key, value)]
        step = record.get("step")
        self._open().add(values, None if step is None else int(step), record.evaluation)

    def status(self, message: str, time: datetime) -> None:
        self._open().add_message(_text("status", message))

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        self._hyperparameters.update(_flattened(values))

    def close(self) -> None:
        # Last, and only if nobody has used the writer for it: TensorBoard shows a run's first set alone.
        if self._hyperparameters:
            self.writer.flush()
            if SESSION_START_INFO_TAG not in last_steps(event_files(self.folder)):
                # Without the first part, a list of metrics, TensorBoard shows every curve's last value.
                for part in summary.hparams(self._hyperparameters, {})[1:]:
                    self._open().add_event(Event(summary=part))
            self._hyperparameters = {}
        if self._session is not None:
            self._session.close()
            self._session = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}


class _Session:
    """One event file, placed after those that the folder already holds."""

    def __init__(self, folder: Path) -> None:
        earlier = event_files(folder)
        self._earlier = last_steps(earlier)
        self._message = self._earlier.pop("status/text_summary", -1)
        self._last = dict(self._earlier)
        self._step = max(self._last.values(), default=-1)
        self._counting = True
        self.process = os.getpid()
        self._create(folder)
        if earlier and self._file < earlier[-1]:
            # Files are read in the order of their names, and the time in those is in whole seconds.
            self.close()
            self._file.unlink()
            time.sleep(1)
            self._create(folder)

    def _create(self, folder: Path) -> None:
        suffix = f".{uuid.uuid4().hex[:8]}"
        self.writer = SummaryWriter(str(folder), filename_suffix=suffix)
        self._file = next(folder.glob(f"*{suffix}"))
        self.close = weakref.finalize(self, _close, self.writer, self.process)

    def add(self, values: list[Summary.Value], step: int | None, evaluation: bool) -> None:
        if step is None:
            step = self._step + 1 if self._counting else self._step
        else:
            self._counting = False
            if evaluation:
                # A fresh Trainer evaluates at step 0, where a point would wipe out the curve before it.
                if self._last.get("epoch", step) > step:
                    values = [value for value in values if value.tag != "epoch"]
                end = max((self._last.get(value.tag, step) for value in values), default=step)
                step = end + 1 if end > step else step
            elif any(self._earlier.get(v.tag, step - 1) >= step for v in values if v.tag != "epoch"):
                self._rewind(step)
        self._step = step
        self._last.update({value.tag: step for value in values})
        self.add_event(Event(step=step, summary=Summary(value=values)))
        self.writer.flush()

    def add_message(self, value: Summary.Value) -> None:
        # TensorBoard keeps one text a step, so messages have a count of their own.
        self._message += 1
        self.add_event(Event(step=self._message, summary=Summary(value=[value])))
        self.writer.flush()

    def _rewind(self, step: int) -> None:
        """Have TensorBoard drop what earlier runs wrote from `step` on."""
        self.writer.flush()
        own = [event for event in read_events([self._file]) if event.summary.value and event.step >= step]
        summaries.forget_from(self.writer, step)
        for event in own:
            self.add_event(event)
        self._earlier = {}
        self._last = cut(self._last, step)

    def add_event(self, event: Event) -> None:
        summaries.add_event(self.writer, event)


def _close(writer: SummaryWriter, process: int) -> None:
    if process == os.getpid():
        writer.close()


def _summaries(tag: str, value: Any) -> Iterator[Summary.Value]:
    if isinstance(value, int | float):
        yield Summary.Value(tag=tag, simple_value=float(value))
    elif isinstance(value, str):
        yield _text(tag, value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _summaries(f"{tag}/{key}", item)
    elif isinstance(value, list):
        if len(value) <= _MOST_CURVES and not any(isinstance(item, list) for item in value):
            yield from _summaries(tag, dict(enumerate(value)))
        elif numbers := list(_finite_numbers(value)):
            yield from summary.histogram(tag, np.array(numbers, dtype=np.float64), bins=30).value
        else:
            yield _text(tag, str(value))


def _finite_numbers(values: list[Any]) -> Iterator[float]:
    for value in values:
        if isinstance(value, list):
            yield from _finite_numbers(value)
        elif isinstance(value, int | float) and abs(value) < float("inf"):
            yield value


def _text(tag: str, text: str) -> Summary.Value:
    return summary.text(tag, summaries.verbatim(text)).value[0]


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, int | float) else str(value)
