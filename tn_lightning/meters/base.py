"""The base class of meters: Torchnet's interface and torchmetrics', over an `Accumulator`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from . import merging
from .accumulator import Accumulator
from .arrays import Array, as_array, as_tensor, no_autocast
from .calls import as_inputs, uncompiled
from .merging import map_arrays

T = TypeVar("T")

_REDUCTIONS = {"sum": dim_zero_sum, "min": dim_zero_min, "max": dim_zero_max}


class Meter(Accumulator):
    """A torchmetrics `Metric` with Torchnet's `add`, `value` and `reset`.

    A subclass declares its states with `add_state`, and writes `update` and `compute`:

        class MAEMeter(Meter):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.add_state("total", 0.0, "sum")
                self.add_state("count", 0, "sum")

            def update(self, output, target):
                self.total += (output - target).abs().sum()
                self.count += target.numel()

            def compute(self):
                return self.total / self.count

    `update` gets its arrays, lists and numbers as tensors on one device, without a graph, in at least
    float32 and outside autocast. It works on empty states, which are merged into the running ones when it
    returns, so an error leaves the meter unchanged. `compute` sees the states of all processes merged.

    States keep their type when the model is cast, follow the inputs to their device, are part of
    `state_dict`, and are never shared between the members of a `MetricCollection`.

    Args:
        **kwargs: torchmetrics' `process_group`, `sync_on_compute`, `dist_sync_on_step`, `dist_sync_fn` and
            `distributed_available_fn`.
    """

    reads: ClassVar[Literal["prediction", "loss", "time"]] = "prediction"
    """What an engine gives to `update`: `(output, target)`, `(loss, n)`, or nothing."""

    is_differentiable = False

    def add_state(  # type: ignore[override]
        self, name: str, default: Tensor | list | float, dist_reduce_fx: str | Callable[[Tensor], Tensor]
    ) -> None:
        """Declare a state, which is then an attribute.

        Args:
            name: The attribute's name.
            default: Its value when nothing has been seen, which must change nothing when merged: a tensor,
                an empty list, a float (kept in float64) or an int (kept in int64).
            dist_reduce_fx: How the states of batches and of processes merge: `"sum"`, `"min"`, `"max"`, a
                function of the states stacked on a new first axis, or `"cat"` for a list.
        """
        reduce = _REDUCTIONS.get(dist_reduce_fx, dist_reduce_fx)  # type: ignore[arg-type]
        if isinstance(default, list) and not default and reduce == "cat":
            self._declare(name, [], merging.extend)
        elif callable(reduce) and not isinstance(default, list):
            self._declare(name, as_tensor(default), functools.partial(merging.reduce_stacked, reduce))
        else:
            raise self._error(
                f"state {name!r} cannot start as {default!r} and merge by {dist_reduce_fx!r}; use a tensor "
                "or number with 'sum', 'min', 'max' or a function, or [] with 'cat'."
            )

    def add(self, *args: Any, **kwargs: Any) -> None:
        """Take in a batch. This is Torchnet's name for `update`."""
        self.update(*args, **kwargs)

    def value(self) -> Any:
        """Give the result over all processes: Python numbers, or tensors for vectors and matrices."""
        return map_arrays(lambda tensor: tensor if tensor.ndim else tensor.item(), self.compute())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Take in a batch, and give `compute`'s result for that batch alone."""
        self.update(*args, **kwargs)
        return self._compute_last(self.dist_sync_on_step)

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw the result, or the results given as `val`, and give matplotlib's figure and axes."""
        return self._plot(val, ax)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def _array(self, value: Any) -> Array:
        try:
            return as_array(value)
        except (TypeError, ValueError) as error:
            advice = "pass tensors, NumPy arrays, numbers, or lists of numbers with rows of one length"
            raise self._error(f"cannot read an input ({error}); {advice}.") from error

    # Results

    def _read(self, function: Callable[[], T]) -> T:
        """Call a function of the states, with those of all processes merged."""
        if self._logged == "step":
            self._logged = "epoch"
        if self._local is not None or not (self.sync_on_compute and self.distributed_available_fn()):
            self._verify()
            return function()
        self.sync()
        try:
            return self._read(function)
        finally:
            self.unsync()

    def _verify(self) -> None:
        """Raise the errors that `update` could not see without waiting for a device."""

    def _compute_last(self, sync: bool = False) -> Any:
        """Give the result of the last batch alone."""
        assert self._last is not None
        running = {**self.metric_state, "_local": self._local, "_update_count": self._update_count}
        vars(self).update(self._fresh(), _local=None)
        try:
            self._merge(self._last)
            self.sync(should_sync=sync)
            return self._tensors(type(self).compute(self))
        finally:
            vars(self).update(running)

    def _tensors(self, result: Any) -> Any:
        if isinstance(result, dict):
            return {key: self._tensors(item) for key, item in result.items()}
        if isinstance(result, list | tuple):
            items = [self._tensors(item) for item in result]
            return items if isinstance(result, list) else tuple(items)
        if isinstance(result, Tensor) and result.is_cuda:
            return result.clone()
        return Accumulator._place(self, result)

    # What torchmetrics and Lightning call

    def _wrap_update(self, update: Callable) -> Callable:
        return uncompiled(self._guard(update))

    def _guard(self, update: Callable) -> Callable:
        """Give `update` what the class's documentation promises it."""

        @functools.wraps(update)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            inputs = as_inputs([*args, *kwargs.values()], self._array)
            device = next((item.device for item in inputs if isinstance(item, Tensor)), torch.device("cpu"))
            running = self.metric_state
            vars(self).update(
                map_arrays(lambda t: t.to(device, copy=True, non_blocking=device.type == "cuda"), self._empty)
            )
            try:
                with torch.no_grad(), no_autocast(device):
                    update(*inputs[: len(args)], **dict(zip(kwargs, inputs[len(args) :], strict=True)))
                part = map_arrays(torch.clone, self.metric_state)
            finally:
                vars(self).update(running)
            self._accumulate(part)

        return wrapped

    def _wrap_compute(self, compute: Callable) -> Callable:
        @functools.wraps(compute)
        def wrapped() -> Any:
            return self._tensors(self._read(compute))

        return wrapped

    @property
    def _forward_cache(self) -> Any:
        """What `self.log` reports for a step. Working it out on demand makes logging work after `add`."""
        if self._last is None:
            return None
        vars(self)["_logged"] = "step"
        return self._compute_last()

    @_forward_cache.setter
    def _forward_cache(self, _: Any) -> None:
        pass
