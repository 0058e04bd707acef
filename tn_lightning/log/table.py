"""Torchnet's log: a table of declared keys, with closures on its events."""

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_only

from .._internal.distributed import in_process_group, own_rank
from .file_views import stamped
from .keys import Arrivals, Keys
from .values import are_numbers, plain
from .view import LogView, Record

Handler = LogView | Callable[..., object]
# In this order jsonargparse can write a list of views back to a configuration file.
Handlers = Sequence[Handler] | Handler | None

STATUS_KEY = "__status__"
_EVENTS = {"on_set": "log, key, value", "on_get": "log, key", "on_flush": "log", "on_close": "log"}


def is_first_rank() -> bool:
    """Tell whether this process is alone, or rank 0 of a distributed job."""
    if in_process_group():
        return own_rank() == 0
    # Lightning also takes SLURM's task number for a rank, but such tasks may be separate experiments.
    return rank_zero_only.rank == 0 or "LOCAL_RANK" not in os.environ  # type: ignore[attr-defined]


class Table:
    """The part of `Log` that works without a Trainer."""

    def __init__(self, keys: Iterable[str] | None, handlers: Mapping[str, Handlers]) -> None:
        self._owner = type(self).__name__
        self._keys = Keys(keys, self._owner)
        self._arrivals = Arrivals(self._keys)
        self._values: dict[str, Any] = {}
        self._closures: dict[str, list[Callable[..., object]]] = {event: [] for event in _EVENTS}
        self._views: list[LogView] = []
        self._closed = False
        for event, given in handlers.items():
            self.attach(event, given)

    @property
    def keys(self) -> tuple[str, ...]:
        """The declared keys; `("*",)` if the Log takes every key."""
        return self._keys.names

    @property
    def record(self) -> Record:
        """A copy of the values set since the last flush, as plain Python, in the order declared."""
        values = self._keys.select(self._values)
        return Record(values if are_numbers(values) else plain(values))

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

    def _check(self, event: str, handler: Any) -> None:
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
            inspect.signature(handler).bind(*_EVENTS[event].split(", "))
        except ValueError:
            pass  # Some built-ins, such as print, have no signature to check.
        except TypeError as error:
            wanted = f"a view or a function of ({_EVENTS[event]})"
            raise TypeError(f"{self._owner}: {event} takes {wanted}, not {handler!r}: {error}.") from None

    def set(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> Self:
        """Put values into the table, and run the `on_set` closures for each.

        A tensor is copied without its graph, and stays on its device until the flush.

        Raises:
            KeyError: If a key is not declared. Then nothing is set.
        """
        self._require_open()
        if not isinstance(values, Mapping | None):
            raise TypeError(f"{self._owner}.set takes a mapping, as in set({{'loss': 0.1}}), not {values!r}.")
        values = {**(values or {}), **named}
        if "step" in values or len(self._keys.arrange(values)) < len(values):
            for key in values:
                self._keys.require(key, self._owner)
        if not are_numbers(values):
            for key, value in values.items():
                if isinstance(value, torch.Tensor):
                    values[key] = value.detach().clone()
        self._arrivals.note(values)
        self._store(values)
        return self

    def _store(self, values: Mapping[str, Any]) -> None:
        self._values.update(values)
        if closures := self._closures["on_set"]:
            for key, value in values.items():
                for closure in closures:
                    closure(self, key, value)

    def get(self, key: str, default: Any = None) -> Any:
        """Run the `on_get` closures and give a key's value, or `default` if it is unset since the flush."""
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
            try:
                record = self.record
            finally:
                self._values = {}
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
        first_rank, failure = is_first_rank(), None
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
