"""Elapsed time."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .base import Meter
from .inputs import LARGEST
from .merging import State


class TimeMeter(Meter):
    """The seconds on the clock since the meter was made or reset, without those in which it was stopped.

    Over several processes it gives the longest time, and counts the units of them all. A saved or copied
    meter goes on from the time that it showed. The meter does not wait for a GPU's queued work.

    Args:
        unit: Return the seconds per unit, which is NaN until a unit has been counted.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.TimeMeter()
        >>> meter.stop()
        >>> meter.value() == meter.value()
        True
    """

    reads = "time"
    higher_is_better = False
    full_state_update = True  # The time is no merge of batches' parts, so `Running` must refuse it.
    _built_in = True
    seconds: Tensor
    units: Tensor
    running: Tensor

    def __init__(self, unit: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unit = unit
        self.add_state("seconds", 0.0, "max")
        self.add_state("units", 0.0, "sum")
        self.add_state("running", 1.0, "max")
        self._since = perf_counter()

    def update(self, n: float = 1) -> None:
        """Count `n` units."""
        if not 0 <= float(n) <= LARGEST:
            raise self._inputs.error(f"a count is {float(n)}; counts must be finite and not negative.")
        self._accumulate({"units": float(n)})

    def inc_unit(self, n: float = 1) -> None:
        """Count `n` units."""
        self.update(n)

    def stop(self) -> None:
        """Stop the clock."""
        self._run(False)

    def resume(self) -> None:
        """Let the clock run again."""
        self._run(True)

    def compute(self) -> Tensor:
        """Return the seconds, or the seconds per unit, as a tensor."""
        seconds = self.metric_state["seconds"]
        return (seconds / self.units).where(self.units > 0, math.nan) if self.unit else seconds

    @property
    def metric_state(self) -> State:
        """The states by name, with the seconds up to now."""
        return {
            **super().metric_state,
            "seconds": self.seconds + self.running * (perf_counter() - self._since),
        }

    def _run(self, running: bool) -> None:
        self.unsync()
        self.seconds, self._since = self.metric_state["seconds"], perf_counter()
        self.running = torch.full_like(self.running, running)

    def _start(self, attributes: State) -> None:
        super()._start({**attributes, "_since": perf_counter()})

    def _merged(self, snapshots: Sequence[State], final: bool) -> State:
        merged = super()._merged(snapshots, final)
        if final:
            merged["_states"]["running"].zero_()  # All processes read the same time.
        return merged

    def _compute_last(self, sync: bool = False) -> Tensor:
        return self.compute() if sync else type(self).compute(self)

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_since": perf_counter() - self._since}

    def __setstate__(self, state: State) -> None:
        super().__setstate__({**state, "_since": perf_counter() - state["_since"]})
