"""The Log, which is Torchnet's table and a Lightning logger at once."""

import os
import weakref
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyExperiment

from .._internal.pickling import ByValue
from .keys import POSITION
from .table import Handlers, Table, is_first_rank
from .tensorboard_view import TensorBoardView
from .values import plain


class Log(Table, Logger):
    """A table of declared keys that is written out, by views and closures, at each flush.

    As `Trainer(logger=log)` it sets the declared keys among those logged, ignores the rest, and flushes
    with the step. It warns of a declared key that never arrives. It stays open between Trainer calls.

    Args:
        keys: The keys that may be set, where `*` stands for any text, as in `"val/*"`. None takes every key.
        on_set: Closures `(log, key, value)`, run for each value set and each status message.
        on_get: Closures `(log, key)`, run before a value is read.
        on_flush: Views, and closures `(log)`, run before the table is emptied.
        on_close: Closures `(log)`, run once by `close`.
        save_dir: Where a Trainer whose first logger this is puts its `checkpoints` folder. By default the
            folder of the first view that has one, and otherwise the Trainer's `default_root_dir`.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        on_set: Handlers = None,
        on_get: Handlers = None,
        on_flush: Handlers = None,
        on_close: Handlers = None,
        *,
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        handlers = {"on_flush": on_flush, "on_set": on_set, "on_get": on_get, "on_close": on_close}
        super().__init__(keys, handlers)
        self._save_dir = save_dir
        self._trainer: weakref.ref[Trainer] | None = None

    @property
    def name(self) -> str:
        """Empty, so that the Trainer adds no folder to `save_dir`."""
        return ""

    @property
    def version(self) -> str:
        """Empty: a Log appends, and keeps no numbered versions."""
        return ""

    @property
    def save_dir(self) -> str | None:
        """The folder that the Trainer uses for checkpoints and as its `log_dir`."""
        folders = [self._save_dir, *(view.folder for view in self._views)]
        return next((os.fspath(folder) for folder in folders if folder is not None), None)

    @property
    def log_dir(self) -> str | None:
        """The same as `save_dir`."""
        return self.save_dir

    @property
    def experiment(self) -> Any:
        """The SummaryWriter of the first TensorBoardView, or None. Other ranks than 0 get a dummy."""
        for view in self._views:
            if isinstance(view, TensorBoardView):
                return view.writer if is_first_rank() else DummyExperiment()
        return None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Set the declared keys among `metrics` and flush, on rank 0. The Trainer calls this."""
        self._require_open()
        if not is_first_rank():
            return
        trainer = self._current_trainer()
        declared = self._keys.select(metrics)
        if self._values or not declared.keys() <= POSITION:
            self._store(declared)
            self._flush(step, evaluation=_is_evaluating(trainer, metrics))
        self._arrivals.note(metrics, _stage(trainer))
        if "epoch" in metrics:
            self._arrivals.epoch(metrics["epoch"])

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Hand the hyperparameters to the views. The Trainer calls this."""
        self._tell_views("hyperparameters", plain(vars(params) if isinstance(params, Namespace) else params))

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Note which Trainer is logging: this call is the only one that leads a logger to it."""
        try:
            trainer = model.trainer
        except (AttributeError, RuntimeError):
            return
        if isinstance(trainer, Trainer):
            self._trainer = weakref.ref(trainer)

    def finalize(self, status: str) -> None:
        """Write out everything at the end of a Trainer call, and stay open for the next."""
        evaluation = _is_evaluating(self._current_trainer(), {})
        self._trainer = None
        if self._values:
            self._flush(None, evaluation)
        self._tell_views("close")
        if status == "success" and is_first_rank():
            self._arrivals.warn(typos_only=evaluation)

    def _current_trainer(self) -> Trainer | None:
        return None if self._trainer is None else self._trainer()

    def __getstate__(self) -> dict[str, Any]:
        # Lambdas reach spawned processes by value. Unflushed values stay here, so that they are written once.
        by_value = {name: _Rebound(vars(self)[name]) for name in ("_closures", "_views")}
        return {**vars(self), **by_value, "_values": {}, "_trainer": None}


class _Rebound(ByValue):
    """Goes through `__reduce__` in a deep copy too, so that the copy's closures refer to the copied Log."""

    __deepcopy__ = None  # type: ignore[assignment]


def _stage(trainer: Trainer | None) -> str | None:
    if trainer is None:
        return None
    return "val" if trainer.validating else "test" if trainer.testing else "train"


def _is_evaluating(trainer: Trainer | None, metrics: Mapping[str, Any]) -> bool:
    if trainer is None:
        return False
    # Lightning adds the epoch to what it logs at the training step, not to what it logs per batch.
    return trainer.state.fn != "fit" or (trainer.validating and "epoch" not in metrics)
