"""What each meter of an engine gets from a batch."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from .._internal.arrays import moved
from .._internal.tree import map_tensors
from ..meters import ClassErrorMeter, ConfusionMeter, PerplexityMeter
from ..meters.report import assume_logits, reads
from .criteria import class_axis, takes_logits
from .state import State

MeterInput = str | int | Callable[[Any], tuple[Any, ...]]
"""A key or index into the network's outputs, or a function of the state that returns a meter's arguments."""

Update = tuple[Metric, tuple[Any, ...]]


def check_meters(meters: Mapping[str, Metric], val_meters: Mapping[str, Metric], inputs: Mapping) -> None:
    """Refuse anything but Metrics under names of their own, and inputs for meters that are not there."""
    for given in (meters, val_meters):
        if not hasattr(given, "items"):
            raise TypeError('meters needs a name for each, as in meters={"error": tnl.ClassErrorMeter()}.')
    named = [*meters.items(), *val_meters.items()]
    names = [name for name, _ in named]
    for name, meter in named:
        if not isinstance(meter, Metric):
            raise TypeError(f"The meter {name!r} is {meter!r}; give an instance of a torchmetrics Metric.")
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is in meters and in val_meters; give one of them another name.")
        if not callable(inputs.get(name)):
            reads(meter)
    if unknown := inputs.keys() - set(names):
        raise ValueError(f"meter_inputs names {sorted(unknown)}, but the meters are {names}.")


class MeterInputs:
    """Works out the arguments of one stage's meters.

    Args:
        state: The stage's state.
        choices: The engine's `meter_inputs`.
        host_copy: Returns a tensor's copy on the CPU, where there is one.
    """

    def __init__(
        self, state: State, choices: Mapping[str, MeterInput], host_copy: Callable[[Tensor], Tensor]
    ) -> None:
        self._choices, self._host_copy = choices, host_copy
        self._reads: dict[str, str] = {}
        self._class_axes: dict[str, int] = {}
        self._need_probabilities: set[str] = set()
        if (logits := takes_logits(state.criterion)) is not None:
            for name in state.meters.keys() - choices.keys():
                assume_logits(state.meters[name], logits)
                # These take a batch for probabilities whenever all of its logits lie between 0 and 1.
                if logits and _has_task(state.meters[name], "Binary", "Multilabel"):
                    self._need_probabilities.add(name)

    def updates(self, state: State) -> list[Update]:
        """Return each meter that has something to read in the state's batch, with its arguments."""
        updates: list[Update] = []
        for name, meter in state.meters.items():
            choice = self._choices.get(name)
            if callable(choice):
                if state.output is not None:
                    updates.append((meter, map_tensors(Tensor.detach, tuple(choice(state)))))
                continue
            kind = self._reads.get(name) or self._reads.setdefault(name, reads(meter))
            if kind == "time":
                updates.append((meter, ()))
            elif kind == "prediction":
                if state.output is not None:
                    output, target = _choose(name, choice, *state.scored)
                    output = map_tensors(Tensor.detach, output)
                    if name in self._need_probabilities:
                        output = output.float().sigmoid()
                    updates.append((meter, self._by_class(name, meter, state, output, target)))
            elif state.loss is not None:
                updates.append((meter, (state.loss.detach(), state.weight)[: 2 if kind == "loss" else 1]))
        return updates

    def _by_class(self, name: str, meter: Metric, state: State, output: Any, target: Any) -> tuple[Any, Any]:
        """Leave ignored targets out, and put the classes on the axis where the meter takes them."""
        ignored = state.scorer.ignore_index(output, target)
        if ignored is None or not isinstance(output, Tensor) or output.ndim != target.ndim + 1:
            return output, target
        rows = None
        if getattr(meter, "ignore_index", None) != ignored:
            counted = (self._host_copy(target) != ignored).flatten()
            rows = None if counted.all() else counted.nonzero()[:, 0]
        if target.ndim > 1:
            if rows is not None or any(isinstance(part, _TAKE_ROWS) for part in meter.modules()):
                axis = self._class_axis(name, state, output, target)
                output, target = output.movedim(axis, -1).flatten(0, -2), target.flatten()
            elif _has_task(meter, "Multiclass"):
                output = output.movedim(self._class_axis(name, state, output, target), 1)
        if rows is None:
            return output, target
        rows = moved(rows, target.device)
        return output[rows], target[rows]

    def _class_axis(self, name: str, state: State, output: Tensor, target: Tensor) -> int:
        fitting = [axis for axis in (1, -1) if output.movedim(axis, -1).shape[:-1] == target.shape]
        if len(fitting) == 1:
            self._class_axes[name] = fitting[0]
        axis = self._class_axes.get(name, class_axis(state.criterion))
        if axis not in fitting:
            raise ValueError(
                f"The meter {name!r} cannot tell which axis of the output {tuple(output.shape)} holds the "
                f"classes of the target {tuple(target.shape)}. Give it rows (N, C) and (N,) through a "
                "function in meter_inputs."
            )
        return axis


_TAKE_ROWS = (ClassErrorMeter, ConfusionMeter, PerplexityMeter)


def _has_task(meter: Metric, *tasks: str) -> bool:
    """Return whether a meter is or holds one of torchmetrics' classification metrics for these tasks."""
    return any(
        kind.__module__.startswith("torchmetrics.") and kind.__name__.startswith(tasks)
        for part in meter.modules()
        for kind in type(part).__mro__
    )


def _choose(name: str, choice: str | int | None, output: Any, target: Any) -> tuple[Any, Any]:
    if choice is None:
        return output, target
    if isinstance(output, Mapping):
        keys = list(output)
    else:
        keys = list(range(len(output))) if isinstance(output, tuple | list) else []
    if choice not in keys:
        has = f"has the outputs {keys}" if keys else "has a single output"
        raise ValueError(f"meter_inputs gives the meter {name!r} output {choice!r}, but the network {has}.")
    targets: Any = target
    return output[choice], targets[choice] if isinstance(target, Mapping | tuple | list) else target
