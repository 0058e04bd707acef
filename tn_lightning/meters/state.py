"""Save, restore and pool what any torchmetrics Metric has seen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection, NormalizedRootMeanSquaredError, PearsonCorrCoef
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import MinMaxMetric, Running
from torchmetrics.wrappers.abstract import WrapperMetric

from .base import Meter
from .merging import FORMAT, State, gather, merge_all, portable, swapped

_UNDECLARED = {MinMaxMetric: ("min_val", "max_val"), Running: ("_num_vals_seen",)}
"""What metrics learn and keep outside their declared states."""

_MOMENTS = {
    PearsonCorrCoef: (
        "n_total",
        {"var_x": ("mean_x", "mean_x"), "var_y": ("mean_y", "mean_y"), "corr_xy": ("mean_x", "mean_y")},
    ),
    NormalizedRootMeanSquaredError: ("total", {"var_val": ("mean_val", "mean_val")}),
}
"""The metrics that declare no way to merge: their count, and each sum of products with its two means."""


def snapshot(metric: Metric | MetricCollection) -> dict[str, State]:
    """Copy what a metric and the metrics inside it have seen on this process.

    Args:
        metric: Any metric or collection.

    Returns:
        CPU tensors and primitives, which load under `weights_only`.
    """
    return {path: _snapshot(member) for path, member in _members(metric).items()}


def restore(metric: Metric | MetricCollection, snapshots: Sequence[dict[str, State]]) -> None:
    """Set a metric to the merge of snapshots, dropping all that it held.

    Args:
        metric: A metric of the class and settings that the snapshots came from.
        snapshots: After one the metric goes on exactly as the original would. Several serve to resume on
            fewer processes, and none resets the metric.
    """
    if not snapshots:
        metric.reset()
        return
    members = _members(metric)
    for saved in snapshots:
        if saved.keys() != members.keys():
            raise _mismatch(metric, f"metrics at {list(saved)}, not at {list(members)}")
    for path, member in members.items():
        own = [saved[path] for saved in snapshots]
        if isinstance(member, Meter):
            member._restore(own)
        else:
            merged = _merged(member, own, final=False)
            vars(member).update({**portable(own[0]["learnt"]), **merged})


@contextmanager
def pooled(metric: Metric) -> Iterator[bool]:
    """Let `compute` see all processes' states, and yield whether any process has updated the metric.

    Unlike torchmetrics' own exchange, this works when processes have seen different numbers of batches, or
    none, and when some of them hold a cached result.
    """
    members = _members(metric)
    seen = any(map(_updated, members.values()))
    if not all(member.sync_on_compute and member.distributed_available_fn() for member in members.values()):
        yield seen
        return
    everyone = gather((seen, snapshot(metric)), metric)
    with ExitStack() as stack:
        for path, member in members.items():
            own = [saved[path] for _, saved in everyone]
            merged = member._merged(own, True) if isinstance(member, Meter) else _merged(member, own, True)
            stack.enter_context(swapped(member, {**merged, "_to_sync": False}))
        yield any(seen for seen, _ in everyone)


def _members(metric: nn.Module) -> dict[str, Metric]:
    return {path: module for path, module in metric.named_modules() if isinstance(module, Metric)}


def _updated(metric: Metric) -> bool:
    if isinstance(metric, Running):
        return metric._num_vals_seen > 0
    return metric.update_called and not isinstance(metric, WrapperMetric | CompositionalMetric)


def _mismatch(metric: nn.Module, holds: str) -> ValueError:
    return ValueError(
        f"{type(metric).__name__}: the snapshot holds {holds}; restore it into a metric of the class and "
        "settings that it came from."
    )


def _own(metric: Metric, state: State) -> State:
    """Leave out the states that a wrapper only forwards to the metric inside it."""
    return {name: x for name, x in state.items() if name in vars(metric) or name not in metric.metric_state}


def _snapshot(metric: Metric) -> State:
    if isinstance(metric, Meter):
        return metric._snapshot()
    state = _own(metric, metric._cache or metric.metric_state)
    names = [name for kind, names in _UNDECLARED.items() if isinstance(metric, kind) for name in names]
    learnt = {name: getattr(metric, name) for name in names}
    return portable({"format": FORMAT, "updates": metric.update_count, "state": state, "learnt": learnt})


def _merged(metric: Metric, snapshots: list[State], final: bool) -> State:
    """Return the attributes of a metric that is not a `Meter`. If `final`, it gets no more updates."""
    names = _own(metric, metric.metric_state).keys()
    for saved in snapshots:
        if saved.get("format", 1) > FORMAT:
            raise _mismatch(metric, "the states of a later release")
        if "learnt" not in saved or _own(metric, saved["state"]).keys() != names:
            raise _mismatch(metric, f"the states {list(saved['state'])}, not {list(names)}")
    used = [saved for saved in snapshots if saved["updates"] or saved["learnt"].get("_num_vals_seen")]
    states = [_own(metric, saved["state"]) for saved in used or snapshots[:1]]
    moments = next((rule for kind, rule in _MOMENTS.items() if isinstance(metric, kind)), None)
    state = merge_all(metric, states, metric.device, final or moments is not None)
    if moments and len(states) > 1 and not final:
        state |= _merge_moments({k: x for k, x in state.items() if metric._reductions[k] is None}, *moments)
    if isinstance(metric, Running):
        state["_num_vals_seen"] = max(saved["learnt"]["_num_vals_seen"] for saved in snapshots)
    dropped = {"_computed": None, "_forward_cache": None, "_cache": None, "_is_synced": False}
    return {**state, **dropped, "_update_count": sum(saved["updates"] for saved in used)}


@torch.inference_mode(False)
def _merge_moments(stacked: State, count: str, products: dict[str, tuple[str, str]]) -> State:
    weights = stacked[count]
    by_prefix: dict[str, Callable] = {"min": torch.amin, "max": torch.amax}
    state = {name: by_prefix.get(name[:3], torch.sum)(values, 0) for name, values in stacked.items()}
    for product, (first, second) in products.items():
        for mean in (first, second):
            state[mean] = (weights * stacked[mean]).sum(0) / state[count]
        between = weights * (stacked[first] - state[first]) * (stacked[second] - state[second])
        state[product] += between.sum(0)
    return state
