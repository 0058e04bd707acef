"""Finding out, before the first update, whether a network keeps lanes and sequences apart.

Its layers do not tell: a `batch_first` or bidirectional layer is fine if it is used within one step. So the
network is run on a few real positions, twice, with a change that must make no difference.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.isolated_eval import undisturbed
from .._internal.tree import map_tensors, tensors
from .carry import Carry

_LANES = 3
_FIRST_LANE_OF_STATE = (..., 0, slice(None))


def check_network(network: nn.Module, chunk: Mapping[str, Any]) -> None:
    """Raise if the network would mix lanes or sequences."""
    steps = (
        2 if len(chunk["reset"]) < 4 else 4
    )  # Never the number of lanes, so that the axes can be told apart.
    half = steps // 2
    ours, others = _positions(chunk, (2, steps, _LANES))
    try:
        output, state = trial(network, chunk, ours)
    except Exception as error:
        error.add_note(
            f"Raised in a trial of the network on {steps} steps of {_LANES} lanes. {_cure(network)}"
        )
        raise
    _check_shapes(network, output, state, steps)

    changed, after = trial(network, chunk, torch.cat([ours[:, :1], others[:, 1:]], dim=1))
    if _differ(output, changed, (slice(None), 0)) or _differ(state, after, _FIRST_LANE_OF_STATE):
        raise ValueError(
            f"The network mixes lanes: one lane's result depends on the others' input. {_cure(network)}"
        )

    if Carry(network).takes_reset:
        shifted = map_tensors(lambda each: each + 0.5 if each.is_floating_point() else each, state)
        one, state_one = trial(network, chunk, ours, state, reset_at=half)
        two, state_two = trial(
            network, chunk, torch.cat([others[:half], ours[half:]]), shifted, reset_at=half
        )
        if _differ(one, two, (slice(half, None), 0)) or _differ(state_one, state_two, _FIRST_LANE_OF_STATE):
            raise ValueError(
                "The network takes `reset` but carries context across it, so sequences would mix. Hand "
                "`reset` to every layer that looks back, as in `self.lstm(input, state, reset=reset)` for a "
                "tnl.LSTM, or remove the parameter, and lanes will refill at chunk starts."
            )


def trial(
    network: nn.Module, chunk: Mapping[str, Any], positions: Tensor, state: Any = None, reset_at: int = 0
) -> tuple[Any, Any]:
    """Run the network on a grid of the chunk's positions, and leave no trace in it or in the generators."""
    input = map_tensors(lambda each: each.flatten(0, 1)[positions.to(each.device)], chunk["input"])
    reset = torch.zeros(positions.shape, dtype=torch.bool)
    reset[reset_at, slice(None) if state is None else 0] = True
    with (
        undisturbed(network),
        torch.compiler.set_stance("force_eager"),
        _no_backward_direction(network, *positions.shape),
    ):
        return Carry(network).run(input, state, reset)


def _positions(chunk: Mapping[str, Any], shape: tuple[int, ...]) -> Tensor:
    real = (chunk["sequence_id"] >= 0).flatten().nonzero()[:, 0]
    return real[torch.randint(len(real), shape, generator=torch.Generator().manual_seed(0))]


@contextmanager
def _no_backward_direction(network: nn.Module, steps: int, lanes: int) -> Iterator[None]:
    """Refuse a bidirectional layer that runs along the chunk's time axis."""

    def refuse(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        shape = getattr(arguments[0], "shape", ())[:2] if arguments else ()
        if shape == ((lanes, steps) if layer.batch_first else (steps, lanes)):
            raise ValueError(
                "A bidirectional layer cannot be truncated: its backward direction needs the steps after "
                "the chunk, so it has no state to carry or reset. Train it on whole sequences with "
                "DataModule and OptimEngine, giving tnl.LSTM their `lengths`."
            )

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.RNNBase) and layer.bidirectional:
                hooks.enter_context(layer.register_forward_pre_hook(refuse))
        yield


def _check_shapes(network: nn.Module, output: Any, state: Any, steps: int) -> None:
    given = f"For an input of {steps} steps and {_LANES} lanes"
    for each in tensors(state):
        if each.ndim < 2 or each.shape[-2] != _LANES:
            raise ValueError(
                f"{given}, the network's state has shape {tuple(each.shape)}; lanes belong on its axis -2. "
                f"{_cure(network)}"
            )
    timed = [each for each in tensors(output) if each.ndim]
    if not timed or any(each.shape[:2] != (steps, _LANES) for each in timed):
        raise ValueError(
            f"{given}, the network's output has shape {[tuple(each.shape) for each in tensors(output)]}; it "
            f"must have a value for every step and lane, also where only a label is scored. {_cure(network)}"
        )


def _differ(one: Any, two: Any, where: Any) -> bool:
    pairs = [
        (a[where].float(), b[where].float())
        for a, b in zip(tensors(one), tensors(two), strict=True)
        if a.ndim
    ]
    return not all(torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)


def _cure(network: nn.Module) -> str:
    if any(getattr(module, "batch_first", False) for module in network.modules()):
        return "Chunks are time-major, (T, B, ...): build its layers without batch_first=True."
    return "Chunks are time-major, (T, B, ...), and each lane is a sequence of its own."
