"""The Log, which is Torchnet's table of declared keys and a Lightning logger at once."""

import operator
import os
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyExperiment
from torch.utils.tensorboard import SummaryWriter

from .._internal.distributed import in_process_group, is_rank_zero
from .._internal.lightning import loaded_step
from .._internal.pickling import ByValue
from .._internal.signatures import signature
from .file_views import stamped
from .keys import POSITION, Keys, MissingKeys
from .tensorboard_view import TensorBoardView
from .values import plain
from .view import LogView, Record

Handler = LogView | Callable[..., object]
# In this order jsonargparse can write a list of views back to a configuration file.
Handlers = Sequence[Handler] | Handler | None

STATUS_KEY = "__status__"
_EVENTS = {"on_set": "log, key, value", "on_get": "log, key", "on_flush": "log", "on_close": "log"}


class Log(Logger):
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

    Example:
        >>> with tnl.Log(["loss", "error"], on_flush=tnl.TextView()) as log:
        ...     log.set(loss=0.25, error=7.5).flush(step=100)
        step 100 | loss 0.25 | error 7.5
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
        self._owner = type(self).__name__
        self._keys = Keys(keys, self._owner)
        self._missing_keys = MissingKeys(self._keys)
        self._values: dict[str, Any] = {}
        self._closures: dict[str, list[Callable[..., object]]] = {event: [] for event in _EVENTS}
        self._views: list[LogView] = []
        self._closed = False
        self._save_dir = save_dir
        self._trainer: weakref.ref[Trainer] | None = None
        for event, given in {"flush": on_flush, "set": on_set, "get": on_get, "close": on_close}.items():
            self.attach(event, given)

    @property
    def keys(self) -> tuple[str, ...]:
        """The declared keys; `("*",)` if the Log takes every key."""
        return self._keys.names

    @property
    def record(self) -> Record:
        """A copy of the values set since the last flush, as plain Python, in the order declared."""
        return Record(plain(self._keys.select(self._values)))

    def attach(self, event: str, handlers: Handlers) -> None:
        """Add a view or a closure, or a list of them, to an event.

        Args:
            event: `"on_set"`, `"on_get"`, `"on_flush"` or `"on_close"`; the `on_` may be left out.
            handlers: Closures run in the order attached. A view hears of both records and messages,
                whether it is attached to `on_flush` or to `on_set`.
        """
        name = event if event in _EVENTS else f"on_{event}"
        if name not in _EVENTS:
            raise ValueError(f"{self._owner}: there is no event {event!r}; choose from {', '.join(_EVENTS)}.")
        if handlers is None:
            return
        listed = isinstance(handlers, Iterable) and not isinstance(handlers, str)
        given: list[Any] = list(handlers) if listed else [handlers]  # type: ignore[arg-type]
        for handler in given:
            self._check(name, handler)
        for handler in given:
            if not isinstance(handler, LogView):
                self._closures[name].append(handler)
            elif handler not in self._views:
                self._views.append(handler)

    def _check(self, event: str, handler: Handler) -> None:
        if isinstance(handler, LogView):
            if event not in ("on_flush", "on_set"):
                raise ValueError(f"{self._owner}: a view goes in on_flush, not {event}; the Log closes it.")
            for key in handler.keys or ():
                if "*" not in key and key != "step":
                    self._keys.require(key, type(handler).__name__)
            return
        if isinstance(handler, type) and issubclass(handler, LogView):
            raise TypeError(f"{self._owner}: {event} needs a view, not its class: {handler.__name__}(...).")
        try:
            signature(handler).bind(*_EVENTS[event].split(", "))
        except ValueError:
            pass  # Some built-ins, such as print, have no signature to check.
        except TypeError as error:
            wanted = f"a view or a function of ({_EVENTS[event]})"
            raise TypeError(f"{self._owner}: {event} takes {wanted}, not {handler!r}: {error}.") from None

    def set(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Self:
        """Put values into the table, and run the `on_set` closures for each.

        A tensor is copied without its graph, and stays on its device until the flush.

        Args:
            values: Values by key, for keys that are no Python names.
            named: More values.

        Returns:
            This Log.

        Raises:
            KeyError: If a key is not declared. Then nothing is set.
        """
        self._require_open()
        if not isinstance(values, Mapping | None):
            raise TypeError(f"{self._owner}.set takes a mapping, as in set({{'loss': 0.1}}), not {values!r}.")
        values = {**(values or {}), **named}
        for key, value in values.items():
            self._keys.require(key, self._owner)
            if isinstance(value, torch.Tensor):
                values[key] = value.detach().clone()
        self._missing_keys.note(values)
        self._store(values)
        return self

    def _store(self, values: Mapping[str, Any]) -> None:
        self._values.update(values)
        for key, value in values.items():
            for closure in self._closures["on_set"]:
                closure(self, key, value)

    def get(self, key: str, default: Any = None) -> Any:
        """Run the `on_get` closures and return a key's value, or `default` if unset since the flush."""
        if key != "step":
            self._keys.require(key, self._owner)
        for closure in self._closures["on_get"]:
            closure(self, key)
        return self._values.get(key, default)

    def status(self, message: object) -> None:
        """Record a timestamped message at once. `on_set` closures get it under the key `"__status__"`."""
        self._require_open()
        text, now = plain(str(message)), datetime.now().astimezone()
        self._tell_views("status", text, now)
        for closure in self._closures["on_set"]:
            closure(self, STATUS_KEY, stamped(text, now))

    def flush(self, step: int | None = None) -> None:
        """Run the `on_flush` closures, hand the table to the views, and empty it.

        Args:
            step: Recorded under `"step"`, which need not be declared.
        """
        self._require_open()
        self._flush(step, evaluation=False)

    def _flush(self, step: int | None, evaluation: bool) -> None:
        if step is not None:
            self._values["step"] = operator.index(step)
        try:
            for closure in self._closures["on_flush"]:
                closure(self)
        finally:
            values, self._values = self._values, {}
            record = Record(plain(self._keys.select(values)))
            if record:
                record.evaluation = evaluation
                self._tell_views("write", record)

    def close(self) -> None:
        """Flush what is still in the table, run the `on_close` closures and close the views, once."""
        if self._closed:
            return
        try:
            if self._values:
                self.flush()
            for closure in self._closures["on_close"]:
                closure(self)
        finally:
            self._closed = True
            self._tell_views("close")

    def _tell_views(self, method: str, *arguments: Any) -> None:
        """Call each view that writes in this process; one that fails does not cost the others their turn."""
        first_rank, failure = _is_first_rank(), None
        for view in self._views:
            if first_rank or view.every_rank or method == "close":
                try:
                    getattr(view, method)(*arguments)
                except Exception as error:
                    failure = failure or error
        if failure is not None:
            raise failure

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"{self._owner}: the log is closed; make a new one, which appends to its files.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is what the Trainer asks of a logger.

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
    def experiment(self) -> SummaryWriter | DummyExperiment | None:
        """The SummaryWriter of the first TensorBoardView, or None. Other ranks than 0 get a dummy."""
        for view in self._tensorboard_views():
            return view.writer if _is_first_rank() else DummyExperiment()
        return None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Set the declared keys among `metrics` and flush, on rank 0. The Trainer calls this."""
        self._require_open()
        if not _is_first_rank():
            return
        trainer = self._current_trainer()
        declared = self._keys.select(metrics)
        if self._values or not declared.keys() <= POSITION:
            self._store(declared)
            self._flush(step, evaluation=_is_evaluating(trainer, metrics))
        self._missing_keys.note(metrics, _stage(trainer))
        if "epoch" in metrics:
            self._missing_keys.epoch(metrics["epoch"])

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Hand the hyperparameters to the views. The Trainer calls this."""
        self._tell_views("hyperparameters", plain(vars(params) if isinstance(params, Namespace) else params))

    def log_graph(self, model: torch.nn.Module, input_array: torch.Tensor | None = None) -> None:
        """Note which Trainer is logging: this call is the only one that leads a logger to it."""
        try:
            trainer = model.trainer
        except (AttributeError, RuntimeError):
            return
        if not isinstance(trainer, Trainer) or trainer is self._current_trainer():
            return
        self._trainer = weakref.ref(trainer)
        if trainer.state.fn == "fit" and _is_first_rank():
            for view in self._tensorboard_views():
                if trainer.ckpt_path is not None:
                    view.resume(trainer.ckpt_path, loaded_step(trainer))
                elif trainer.global_step == 0:
                    view.restart()

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        """Note which run a checkpoint belongs to. The Trainer calls this."""
        saved = [checkpoint_callback.best_model_path, checkpoint_callback.last_model_path]
        for view in self._tensorboard_views():
            view.record_checkpoints([*saved, *checkpoint_callback.best_k_models])

    def finalize(self, status: str) -> None:
        """Write out everything at the end of a Trainer call, and stay open for the next."""
        evaluation = _is_evaluating(self._current_trainer(), {})
        self._trainer = None
        if self._values:
            self._flush(None, evaluation)
        self._tell_views("close")
        if status == "success" and _is_first_rank():
            self._missing_keys.warn(typos_only=evaluation)

    def _tensorboard_views(self) -> list[TensorBoardView]:
        return [view for view in self._views if isinstance(view, TensorBoardView)]

    def _current_trainer(self) -> Trainer | None:
        return None if self._trainer is None else self._trainer()

    def __getstate__(self) -> dict[str, Any]:
        # Lambdas reach spawned processes by value. Unflushed values stay here, so that they are written once.
        by_value = {name: _Rebound(vars(self)[name]) for name in ("_closures", "_views")}
        return {**vars(self), **by_value, "_values": {}, "_trainer": None}


class _Rebound(ByValue):
    """Goes through `__reduce__` in a deep copy too, so that the copy's closures refer to the copied Log."""

    __deepcopy__ = None  # type: ignore[assignment]


def _is_first_rank() -> bool:
    # SLURM's tasks may be separate experiments, until a launcher or a process group makes them one job.
    return is_rank_zero() or not (in_process_group() or os.environ.keys() & {"RANK", "LOCAL_RANK"})


def _stage(trainer: Trainer | None) -> str | None:
    if trainer is None:
        return None
    return "val" if trainer.validating else "test" if trainer.testing else "train"


def _is_evaluating(trainer: Trainer | None, metrics: Mapping[str, Any]) -> bool:
    if trainer is None:
        return False
    # Lightning adds the epoch to what it logs at the training step, not to what it logs per batch.
    return trainer.state.fn != "fit" or (trainer.validating and "epoch" not in metrics)
