"""A meter's states: how they are kept, merged, moved, saved and shared between processes."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from .._internal.distributed import own_rank
from . import merging
from .arrays import Array, as_tensor
from .merging import Merge, State, map_arrays

_FORMAT = 1


class Accumulator(Metric):
    """The half of `Meter` that holds states, each with its rule for merging in a later part."""

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that give the states their meaning. States merge only where these agree."""

    def __init__(self, **kwargs: Any) -> None:
        for option in ("compute_on_cpu", "compute_with_cache"):
            if kwargs.pop(option, False):
                raise self._error(f"{option}=True is not supported; leave it out.")
        # A cached result would let a process with no new samples skip an exchange that the others wait in.
        super().__init__(compute_with_cache=False, **kwargs)
        # The states are attributes that torchmetrics is not told of, so it neither casts nor shares them.
        self._empty: State = {}
        self._merges: dict[str, Merge] = {}
        self._last: State | None = None
        self._local: tuple[State, int] | None = None
        self._saved = True
        self._logged: Literal["no", "step", "epoch"] = "no"
        self.register_load_state_dict_pre_hook(_load)

    def reset(self) -> None:
        """Forget everything."""
        vars(self).update(self._fresh(), _update_count=0, _last=None, _local=None, _logged="no")

    def sync(
        self,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        """Merge the states of all processes, which must all call this.

        Until `unsync`, `reset` or the next `add`, any one process can then read the result by itself.
        """
        if should_sync and self._local is None and (distributed_available or self.distributed_available_fn)():
            gather = dist_sync_fn or self.dist_sync_fn or gather_all_tensors
            local = self.metric_state, self._update_count
            snapshots = merging.gather(self._snapshot(), gather, process_group or self.process_group)
            vars(self).update(self._merged(snapshots), _local=local)

    def unsync(self, should_unsync: bool = True) -> None:
        """Go back to this process's own states after `sync`."""
        if self._local is not None:
            vars(self).update(self._local[0], _update_count=self._local[1], _local=None)

    @property
    def metric_state(self) -> State:
        """The states by name."""
        return {name: getattr(self, name) for name in self._empty}

    def merge_state(self, incoming_state: State | Metric) -> None:
        """Take in all that another meter with the same settings has seen, or its `metric_state`."""
        if isinstance(incoming_state, Accumulator):
            other = incoming_state._snapshot()
        elif isinstance(incoming_state, dict):
            other = {**self._snapshot(), "state": merging.portable(incoming_state), "updates": 1}
        else:
            raise self._error(f"cannot merge a {type(incoming_state).__name__}; pass a meter like this one.")
        self._restore([self._snapshot(), other])

    def persistent(self, mode: bool = False) -> None:
        """Choose whether `state_dict` holds the states, as it does by default."""
        self._saved = mode

    def state_dict(  # type: ignore[override]
        self, destination: State | None = None, prefix: str = "", keep_vars: bool = False
    ) -> State:
        """Give the module's state, with this process's states as one tensor of bytes."""
        destination = super().state_dict(destination, prefix, keep_vars)
        # Lightning writes checkpoints after it has read a logged meter's epoch figure and before it resets
        # the meter. Saving that finished epoch would mix it into the next one after loading.
        if self._saved and self._logged != "epoch":
            destination[prefix + "state"] = merging.pack({**self._snapshot(), "rank": own_rank()})
        return destination

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_last": None}

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")

    def _declare(self, name: str, empty: Any, merge: Merge = merging.add) -> None:
        self._empty[name], self._merges[name] = empty, merge
        vars(self)[name] = map_arrays(self._place, empty)

    def _place(self, array: Array) -> Array:
        """Copy an array into the form and place in which states are kept."""
        device = torch.device("cpu") if self.device.type == "mps" else self.device  # MPS lacks float64.
        return as_tensor(array).to(device, copy=True, non_blocking=device.type == "cuda")

    def _fresh(self) -> State:
        return map_arrays(self._place, self._empty)

    def _accumulate(self, part: State) -> None:
        """Take in one batch's part of the states, which must share no memory with the inputs."""
        state = self.__dict__  # Assigning through nn.Module costs more than a small batch.
        if state["_local"] is not None:
            self.unsync()
        self._merge(part)
        state["_last"] = part
        state["_update_count"] += 1

    def _merge(self, part: State) -> None:
        state, merges = self.__dict__, self._merges
        for name in part:
            state[name] = merges[name](state[name], part[name])

    def _snapshot(self) -> State:
        state, updates = self._local or (self.metric_state, self._update_count)
        settings = {name: getattr(self, name) for name in self.settings}
        return merging.portable({"format": _FORMAT, "settings": settings, "updates": updates, "state": state})

    def _merged(self, snapshots: Sequence[State]) -> State:
        for snapshot in snapshots:
            self._check_snapshot(snapshot)
        parts = [map_arrays(self._place, snapshot["state"]) for snapshot in snapshots]
        state = parts[0] if parts else self._fresh()
        for part in parts[1:]:
            state = {name: merge(state[name], part[name]) for name, merge in self._merges.items()}
        return {**state, "_update_count": sum(snapshot["updates"] for snapshot in snapshots)}

    def _check_snapshot(self, snapshot: State) -> None:
        advice = "use a meter of the class and settings that it came from"
        if snapshot.get("format") != _FORMAT:
            raise self._error(f"the state is from another kind of metric or a later release; {advice}.")
        for name, theirs in snapshot["settings"].items():
            if (ours := merging.portable(getattr(self, name, None))) != theirs:
                raise self._error(f"the state is for {name}={theirs!r}, not {name}={ours!r}; {advice}.")
        if snapshot["state"].keys() != self._empty.keys():
            raise self._error(f"the state holds {[*snapshot['state']]}, not {[*self._empty]}; {advice}.")

    def _restore(self, snapshots: Sequence[State]) -> None:
        vars(self).update(self._merged(snapshots), _last=None, _local=None, _logged="no")

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> Self:
        # `self.log` calls `to` at every step, so staying on one device must cost little and lose nothing.
        state, device, last = self.__dict__, self.device, self._last
        state["_last"] = None  # Or torchmetrics would have the step's figure worked out, only to move it.
        super()._apply(fn, exclude_state)
        if self.device == device:
            state["_last"] = last
        else:
            self.unsync()
            state.update(map_arrays(self._place, self.metric_state))
        return self


def _load(meter: Accumulator, state_dict: State, prefix: str, *_: Any) -> None:
    """Take a meter's entry out of a `state_dict` that is being loaded. Without one, the meter is emptied."""
    packed = state_dict.pop(prefix + "state", None)
    snapshots = [] if packed is None else [merging.unpack(packed)]
    if snapshots or meter._saved:
        # Every process loads the first one's checkpoint, whose samples must count once.
        meter._restore([snapshot for snapshot in snapshots if snapshot["rank"] == own_rank()])
