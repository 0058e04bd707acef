"""Carrying a network's state from one chunk to the next."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._internal.tree import map_tensors, replace_tensors, tensors
from ..engine.compiled import uncompiled
from .replay import Replay


def takes_reset(network: Callable[..., Any]) -> bool:
    """Tell whether a network's `forward` has a parameter called `reset`."""
    if isinstance(network, nn.Module):
        network = uncompiled(network).forward
    return "reset" in inspect.signature(network).parameters


class Carry:
    """Runs a network on successive chunks, and keeps each lane's state between them.

    Keep one for each stage: validation in the middle of a sequence must not touch training's state.

    Args:
        network: `forward(input, state)` or `forward(input, state, reset)`, giving `(output, state)`. The
            state is None at first, which means zeros, and then a nest of tensors with lanes on axis -2.
        boundary: "detach" keeps the state's value across chunks and stops its gradient; "reset" drops it.
        cuda_graph: Whether to replay the network from a CUDA graph, as in `TBPTTEngine`.

    Attributes:
        state: What the latest chunk has left, detached.
    """

    def __init__(
        self,
        network: Callable[..., Any],
        boundary: Literal["detach", "reset"] = "detach",
        *,
        cuda_graph: bool = False,
    ) -> None:
        if boundary not in ("detach", "reset"):
            raise ValueError(f"boundary is {boundary!r}; use 'detach' or 'reset'.")
        self.network = network
        self.boundary = boundary
        self.takes_reset = takes_reset(network)
        self.state: Any = None
        self._whole = network
        if cuda_graph:
            if not isinstance(network, nn.Module):
                raise TypeError("cuda_graph=True needs an nn.Module as the network, to find its parameters.")
            self._whole = Replay(network)

    def __call__(self, chunk: Mapping[str, Any]) -> Any:
        """Give the network's output (T, B, ...) for the next chunk."""
        input, reset, state = chunk["input"], chunk["reset"], self.state
        if self.boundary == "reset":
            state, reset = None, torch.cat([torch.ones_like(reset[:1]), reset[1:]])
        elif (reset[0] | (chunk["sequence_id"][0] < 0)).all():
            state = None
        else:
            state = map_tensors(lambda tensor: _first_lanes(tensor, reset.shape[1]), state)
        output, state = self.run(input, state, reset)
        self.state = map_tensors(Tensor.detach, state)
        return output

    def run(self, input: Any, state: Any, reset: Tensor) -> tuple[Any, Any]:
        """Run the network from a state, clearing lanes for it if it does not take `reset`."""
        if self.takes_reset:
            return _pair(self._whole(input, state, reset=reset))
        edges = [0, *(reset[1:].any(1).nonzero()[:, 0] + 1).tolist(), len(reset)]
        if len(edges) == 2:
            return _pair(self._whole(input, _cleared(state, reset[0])))
        outputs = []
        for start, stop in pairwise(edges):
            part = map_tensors(lambda tensor, steps=slice(start, stop): tensor[steps], input)  # type: ignore[misc]
            output, state = _pair(self.network(part, _cleared(state, reset[start])))
            outputs.append(tensors(output))
        return replace_tensors(output, map(torch.cat, zip(*outputs, strict=True))), state

    def release(self) -> None:
        """Free the memory of a CUDA graph, if there is one."""
        if isinstance(self._whole, Replay):
            self._whole.release()


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "A recurrent network must return (output, state), but this one returns a "
            f"{type(result).__name__}; several outputs go together in a tuple or a mapping."
        )
    return result[0], result[1]


def _first_lanes(tensor: Tensor, lanes: int) -> Tensor:
    if tensor.ndim < 2 or tensor.shape[-2] < lanes:
        raise ValueError(
            f"The carried state has shape {tuple(tensor.shape)}, but the chunk has {lanes} lanes; a state "
            "keeps its lanes on axis -2, and chunks must come in their order."
        )
    return tensor if tensor.shape[-2] == lanes else tensor[..., :lanes, :].contiguous()


def _cleared(state: Any, lanes: Tensor) -> Any:
    """Zero some lanes in a copy: a detached state shares its storage with the one it came from."""
    if state is None or not lanes.any():
        return state
    return map_tensors(
        lambda each: each.masked_fill(lanes[:, None].to(each.device, non_blocking=True), 0), state
    )
