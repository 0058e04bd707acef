"""The base class of meters: a torchmetrics `Metric` with Torchnet's interface."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from .._internal.arrays import as_tensor, is_numeric
from .._internal.distributed import own_rank
from .._internal.tree import map_leaves, map_tensors
from . import format1, merging
from .arrays import moved
from .inputs import Inputs
from .merging import State, swapped
from .plotting import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")


class Meter(Metric):
    """A torchmetrics `Metric` with Torchnet's `add`, `value` and `reset`.

    A subclass declares its states with `add_state`, and writes `update` and `compute`. `update` gets its
    arrays, lists and numbers as tensors on one device, without a graph, in at least float32 and outside
    autocast. It works on empty states, which are merged into the running ones when it returns, so an error
    leaves the meter unchanged. With `full_state_update = True` it works on the running states instead.

    States keep their type when the model is cast, follow the inputs to their device, are part of
    `state_dict`, and are never shared between the members of a `MetricCollection`.

    Args:
        **kwargs: torchmetrics' `process_group`, `sync_on_compute`, `dist_sync_on_step`, `dist_sync_fn` and
            `distributed_available_fn`.

    Example:
        >>> class MAEMeter(tnl.Meter):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_state("total", 0.0, "sum")
        ...         self.add_state("count", 0, "sum")
        ...     def update(self, output, target):
        ...         self.total += (output - target).abs().sum()
        ...         self.count += target.numel()
        ...     def compute(self):
        ...         return self.total / self.count
        >>> meter = MAEMeter()
        >>> meter.add([1.0, 2.0], [2.0, 5.0])
        >>> meter.value()
        2.0
    """

    reads: ClassVar[Literal["prediction", "loss", "time"]] = "prediction"
    """What an engine passes to `update`: `(output, target)`, `(loss, n)`, or nothing."""

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that give the states their meaning. States merge only where these agree."""

    is_differentiable = False
    full_state_update = False

    # A built-in `update` reads its own inputs and ends in `_accumulate`; its results are new arrays.
    _built_in: ClassVar[bool] = False
    # What the states list along one axis, whose size all batches must share, and that axis.
    _columns: tuple[str, int] | None = None

    def __init__(self, **kwargs: Any) -> None:
        inputs = Inputs(type(self).__name__)
        for option in ("compute_on_cpu", "compute_with_cache"):
            if kwargs.pop(option, False):
                raise inputs.error(f"{option}=True is not supported; leave it out.")
        # A cached result would let a process with no new samples skip an exchange that the others wait in.
        super().__init__(compute_with_cache=False, **kwargs)
        # A collection updates only one of the metrics whose states are equal after the first batch, whatever
        # their settings. NaN equals nothing.
        super().add_state("_unshared", torch.tensor(math.nan), "max")
        self._inputs = inputs
        self._states: State = {}
        self._empty: State = {}  # Wrappers share `_defaults` with their metric, and cast them.
        self._saved: set[str] = set()
        self._last: State | None = None
        self._local: State | None = None
        self._fault: str | None = None
        self._logged: Literal["no", "step", "epoch"] = "no"
        self.register_load_state_dict_pre_hook(Meter._load)

    def add_state(
        self,
        name: str,
        default: Tensor | np.ndarray | list | float,
        dist_reduce_fx: str | Callable | None = None,
        persistent: bool = True,
    ) -> None:
        """Declare a state, which is then an attribute.

        Args:
            name: The attribute's name.
            default: Its value when nothing has been seen: a tensor, an empty list, a float (kept in float64)
                or an int (kept in int64).
            dist_reduce_fx: How the states of batches and of processes merge: `"sum"`, `"min"`, `"max"`,
                `"cat"`, or a function of the stacked states, to which `default` must make no difference.
                Lists are concatenated. Batches cannot be merged by `"mean"`, by None or by a sum that starts
                above 0, so such a tensor turns `full_state_update` on.
            persistent: Whether `state_dict` holds it.
        """
        if hasattr(type(self), name):
            raise self._inputs.error(f"a state cannot be called {name!r}, as the class uses that name.")
        vars(self).pop(name, None)
        empty = [*default] if isinstance(default, list) else as_tensor(default).clone()
        self._empty[name] = default if self._built_in and not isinstance(default, list) else empty
        self._states[name] = None  # torchmetrics assigns it, through `__setattr__`.
        super().add_state(name, empty, dist_reduce_fx)
        self._states[name] = self._fresh()[name]
        self._saved |= {name} if persistent else set()
        if isinstance(empty, Tensor) and (
            dist_reduce_fx in (None, "mean") or (dist_reduce_fx == "sum" and empty.any())
        ):
            vars(self)["full_state_update"] = True

    def add(self, *args: Any, **kwargs: Any) -> None:
        """Take in a batch. This is Torchnet's name for `update`."""
        self.update(*args, **kwargs)

    def value(self) -> Any:
        """Return the result over all processes: Python numbers, or tensors for vectors and matrices."""
        return map_tensors(lambda tensor: tensor if tensor.ndim else tensor.item(), self.compute())

    def reset(self) -> None:
        """Forget everything."""
        self._start({"_states": self._fresh(), "_update_count": 0, "_fault": None})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Take in a batch, and return `compute`'s result for that batch alone."""
        if self.full_state_update and not self._built_in:
            with swapped(self, {"_logged": "no"}):  # torchmetrics reads the result as `self.log` does.
                return super().forward(*args, **kwargs)
        self.update(*args, **kwargs)
        return self._compute_last(self.dist_sync_on_step)

    def plot(self, val: Any = None, ax: "Axes | None" = None) -> Plot:
        """Draw the result, or the results given as `val`, and return matplotlib's figure and axes."""
        return cast(Plot, self._plot(val, ax))

    def sync(
        self,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        """Merge the states of all processes, which must all call this. The arguments are torchmetrics'.

        Until `unsync`, `reset` or the next `add`, any one process can then read the result by itself.
        """
        if should_sync and self._local is None and (distributed_available or self.distributed_available_fn)():
            pooled = {**self._gathered(dist_sync_fn, process_group), "_is_synced": True}
            self._local = {name: vars(self)[name] for name in pooled}
            vars(self).update(pooled)

    def unsync(self, should_unsync: bool = True) -> None:
        """Go back to this process's own states after `sync`."""
        if should_unsync and self._local is not None:
            vars(self).update(self._local, _local=None)

    @property
    def metric_state(self) -> State:
        """The states by name."""
        return {name: getattr(self, name) for name in self._empty}

    def merge_state(self, incoming_state: State | Metric) -> None:
        """Take in all that another meter with the same settings has seen, or its `metric_state`."""
        own = self._snapshot()
        if isinstance(incoming_state, Meter):
            self._restore([own, incoming_state._snapshot()])
        elif isinstance(incoming_state, dict):
            self._restore([own, {**own, "state": incoming_state, "updates": 1}])
        else:
            raise self._inputs.error(
                f"cannot merge a {type(incoming_state).__name__}; pass a meter like this."
            )

    def persistent(self, mode: bool = False) -> None:
        """Choose whether `state_dict` holds the states, as it does by default."""
        self._saved = set(self._empty) if mode else set()

    def state_dict(  # type: ignore[override]
        self, destination: State | None = None, prefix: str = "", keep_vars: bool = False
    ) -> State:
        """Return the module's state, with this process's states as one tensor of bytes."""
        destination = super().state_dict(destination, prefix, keep_vars)
        # Lightning writes checkpoints after it has read a logged meter's epoch result and before it resets
        # the meter. Saving that finished epoch would mix it into the next one after loading.
        if self._saved and self._logged != "epoch":
            saved = self._snapshot()
            saved["state"] |= {name: self._defaults[name] for name in self._empty.keys() - self._saved}
            destination[prefix + "state"] = merging.pack({**saved, "rank": own_rank()})
        return destination

    def __getattr__(self, name: str) -> Any:
        states = vars(self).get("_states", ())
        if name not in states:
            return super().__getattr__(name)
        # Built-in meters add up numbers and NumPy arrays, at a fraction of the cost, until someone looks.
        if self._built_in and isinstance(states[name], list):
            states[name][:] = map(as_tensor, states[name])
        elif self._built_in and not isinstance(states[name], Tensor):
            with torch.inference_mode(False):
                states[name] = moved(states[name], self._home)
        return states[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_states", ()):
            self._states[name] = value
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)
        return f"{type(self).__name__}({settings})"

    def __hash__(self) -> int:
        return id(self)  # Metric's hash walks every list state, whenever a module lists its children.

    # Taking in a batch

    def _wrap_update(self, update: Callable) -> Callable:
        guarded = update if self._built_in else functools.partial(self._guarded, update)

        @functools.wraps(update)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            # torch.compile would compile the update again whenever a count changes. Disabling it only
            # here saves others the seconds that importing the compiler takes.
            (torch.compiler.disable(guarded) if torch.compiler.is_compiling() else guarded)(*args, **kwargs)

        return wrapped

    def _guarded(self, update: Callable, /, *args: Any, **kwargs: Any) -> None:
        """Call a subclass's `update` as the class's documentation promises."""
        inputs = self._inputs.tensors([*args, *kwargs.values()])
        args, kwargs = tuple(inputs[: len(args)]), dict(zip(kwargs, inputs[len(args) :], strict=True))
        device = next((item.device for item in inputs if isinstance(item, Tensor)), self._home)
        with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            if self.full_state_update:
                self.unsync()
                update(*args, **kwargs)
                self._update_count += 1
                return
            with swapped(self, {"_states": self._fresh(device)}):
                update(*args, **kwargs)
                part = map_tensors(torch.clone, self.metric_state)
            self._accumulate(part)

    def _accumulate(self, part: State) -> None:
        """Take in one batch's part of the states, which must share no memory with the inputs."""
        if self._local is not None:
            self.unsync()
        self._merge(part)
        attributes = vars(self)  # Assigning through nn.Module costs more than a small batch.
        attributes["_last"] = part
        attributes["_update_count"] += 1

    def _merge(self, part: State) -> None:
        states = self._states
        if self._columns:
            self._check_columns([states, part])
        for name, value in part.items():
            states[name] = merging.merge(states[name], value, self._reductions[name])

    def _reduce_states(self, incoming_state: State) -> None:
        self._merge({name: incoming_state[name] for name in self._empty})  # `Running` calls this.

    def _check_columns(self, states: Sequence[State]) -> None:
        assert self._columns is not None
        (what, axis), sizes = self._columns, []
        for state in states:
            for value in map(state.get, self._empty):
                if shape := getattr(value[0] if isinstance(value, list) and value else value, "shape", ()):
                    sizes.append(shape[axis])
                    break
        for size in sizes[1:]:
            if size != sizes[0]:
                message = f"the input has {size} {what}, but earlier input had {sizes[0]}; use one number."
                raise self._inputs.error(message)

    # Reading the result

    def _wrap_compute(self, compute: Callable) -> Callable:
        return functools.wraps(compute)(lambda: self._tensors(self._read(compute)))

    def _read(self, function: Callable[[], T]) -> T:
        """Call a function of the states, with those of all processes merged."""
        if self._logged == "step":
            self._logged = "epoch"
        if self._to_sync and self.sync_on_compute and self.distributed_available_fn():
            with swapped(self, self._gathered()):
                return self._read(function)
        self._verify()
        return function()

    def _verify(self) -> None:
        """Raise the errors that no single `update` could see."""
        if fault := self._fault or self._inputs.fault():
            raise self._inputs.error(f"{fault} It came in a batch on a GPU; call reset() to go on.")

    def _compute_last(self, sync: bool = False) -> Any:
        """Return the result of the last batch alone."""
        with swapped(self, {"_states": self._fresh()}):
            self._merge(self._last or {})
            with swapped(self, self._gathered() if sync and self.distributed_available_fn() else {}):
                return self._tensors(type(self).compute(self))

    def _tensors(self, result: Any) -> Any:
        """Return a result with its numbers and arrays as tensors on the meter's device."""
        copy = not self._built_in
        return map_leaves(lambda leaf: moved(leaf, self._home, copy) if is_numeric(leaf) else leaf, result)

    @property
    def _forward_cache(self) -> Any:
        """What `self.log` reports for a step. Working it out on demand makes logging work after `add`."""
        result = self._forward_result if self._last is None else self._compute_last()
        if result is not None:
            vars(self)["_logged"] = "step"
        return result

    @_forward_cache.setter
    def _forward_cache(self, result: Any) -> None:
        self._forward_result = result

    # Moving, saving and pooling the states

    @property
    def _home(self) -> torch.device:
        return torch.device("cpu") if self.device.type == "mps" else self.device  # MPS lacks float64.

    def _fresh(self, device: torch.device | None = None) -> State:
        states: State = {
            name: [] if isinstance(empty, list) else empty for name, empty in self._empty.items()
        }
        for name, empty in states.items():
            if isinstance(empty, Tensor):
                with torch.inference_mode(False):  # A state must stay writable after a validation run.
                    states[name] = moved(empty, device or self._home, copy=True)
        return states

    def _start(self, attributes: State) -> None:
        self.unsync()
        self._inputs.extremes.clear()
        vars(self).update(attributes, _last=None, _forward_result=None, _logged="no")

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> Self:
        # `self.log` calls `to` at every step, so staying on one device must cost little and lose nothing.
        device = self.device
        with swapped(self, {"_last": None, "_forward_result": None}):
            super()._apply(fn, exclude_state=list(self._defaults))
        if self.device != device:
            self._restore([self._snapshot()])
        return self

    def _snapshot(self) -> State:
        with swapped(self, self._local or {}):
            return {
                "format": merging.FORMAT,
                "settings": self._settings(),
                "updates": self._update_count,
                "state": merging.portable(self.metric_state),
                "fault": self._fault or self._inputs.fault(),
            }

    def _settings(self) -> State:
        settings = {name: getattr(self, name) for name in self.settings}
        return map_leaves(
            lambda x: x.tolist() if isinstance(x, Tensor | np.ndarray | np.generic) else x, settings
        )

    def _merged(self, snapshots: Sequence[State], final: bool) -> State:
        """Return the attributes of a meter that has seen it all. If `final`, it gets no more updates."""
        snapshots = [self._checked(saved) for saved in snapshots]
        if self.full_state_update and not self._built_in:  # Its empty states would count, as in a mean.
            snapshots = [saved for saved in snapshots if saved["updates"]] or snapshots[:1]
        states = [saved["state"] for saved in snapshots]
        if self._columns:
            self._check_columns(states)
        return {
            "_states": merging.merge_all(self, states, self._home, final),
            "_update_count": sum(saved["updates"] for saved in snapshots),
            "_fault": next(filter(None, (saved["fault"] for saved in snapshots)), None),
        }

    def _checked(self, saved: State) -> State:
        if saved.get("format") == 1:
            saved = format1.upgrade(saved, self._defaults)
        ours = self._settings()
        if saved.get("format") != merging.FORMAT or "settings" not in saved:
            problem = "is from another kind of metric or a later release"
        elif differing := [name for name, theirs in saved["settings"].items() if theirs != ours.get(name)]:
            name = differing[0]
            problem = f"is for {name}={saved['settings'][name]!r}, not {name}={ours.get(name)!r}"
        elif saved["state"].keys() != self._empty.keys():
            problem = f"holds {list(saved['state'])}, not {list(self._empty)}"
        else:
            return saved
        raise self._inputs.error(
            f"the state {problem}; use a meter of the class and settings that it came from."
        )

    def _gathered(self, function: Callable | None = None, group: Any = None) -> State:
        snapshots = merging.gather(self._snapshot(), self, function, group)
        return {**self._merged(snapshots, final=True), "_to_sync": False}

    def _restore(self, snapshots: Sequence[State]) -> None:
        self._start(self._merged(snapshots, final=False))

    def _load(self, state_dict: State, prefix: str, *_: object) -> None:
        """Take the meter's entry out of a `state_dict` that is being loaded. Without one, it is emptied."""
        packed = state_dict.pop(prefix + "state", None)
        saved = None if packed is None else merging.unpack(packed)
        # Every process loads the first one's checkpoint, whose samples must count once.
        if saved and saved["rank"] == own_rank():
            self._restore([saved])
        elif saved or self._saved:
            self.reset()
