"""The contract of a stateful network, and running any network that keeps it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..._internal.arrays import moved
from ..._internal.compiled import uncompiled
from ..._internal.distributed import world_size
from ..._internal.isolated_eval import eval_mode, isolated_eval
from ..._internal.signatures import signature
from ..._internal.tree import map_tensors, replace_tensors, tensors
from .lanes import LaneLayout, Nest, copied, refuse_other_leaves

Forward = Callable[..., Any]
"""`forward(input, state)`, which may also take `reset` and `valid`, and returns `(output, state)`."""


def takes_reset(network: Forward) -> bool:
    """Return whether a network's `forward` has a parameter called `reset`."""
    return StatefulNetwork(network).takes_reset


class StatefulNetwork:
    """Calls a network with the arguments that it takes, and starts lanes afresh where it cannot itself.

    Args:
        network: A module or a function.
        strict: Whether to look at the state in the first run, and refuse anything but tensors in it.

    Attributes:
        module: The network, the owner of a method, or an empty module for a function.
        example: The first lane of the first input, on which `layout` tries the network.
    """

    def __init__(self, network: Forward, *, strict: bool = True) -> None:
        self.network, self.strict = network, strict
        owner = getattr(network, "__self__", network)
        self.module = owner if isinstance(owner, nn.Module) else nn.Module()
        inner = uncompiled(network)
        names = signature(inner.forward if isinstance(inner, nn.Module) else inner).parameters
        self.takes_reset, self.takes_valid = "reset" in names, "valid" in names
        self._starter: Any = inner if _takes_one_argument(getattr(inner, "initial_state", None)) else None
        self.example: Nest = None

    @property
    def initial_state(self) -> Callable[[int], Nest] | None:
        """The network's function of that name. It is not kept, as it may be one that cannot be pickled."""
        return None if self._starter is None else self._starter.initial_state

    def note_example(self, input: Nest) -> None:
        """Keep a lane of an input (T, B, ...) as the example, unless there is one."""
        if self.example is None:
            self.example = map_tensors(lambda each: each[:, :1].detach().clone(), input)

    @cached_property
    def layout(self) -> LaneLayout:
        """Where the state has its lanes, from trials on two and on three copies of the example."""
        with isolated_eval(self.module):
            two, three = self._state_of_copies(2), self._state_of_copies(3)
        if self.strict:
            refuse_other_leaves(two)
        try:
            return LaneLayout(two, three)
        except ValueError as error:
            raise ValueError(f"{error} {self.time_major_hint()}") from None

    def _state_of_copies(self, lanes: int) -> Nest:
        input = map_tensors(lambda each: each.repeat_interleave(lanes, 1), self.example)
        first = tensors(input)[0]
        reset = torch.zeros(first.shape[:2], dtype=torch.bool)
        reset[0] = True
        return self.call(input, self.fresh(lanes, first.device), reset)[1]

    def time_major_hint(self) -> str:
        """Return a sentence for errors that may come from a network which takes lanes for steps."""
        if any(getattr(module, "batch_first", False) for module in self.module.modules()):
            return "Chunks are time-major, (T, B, ...): build its layers without batch_first=True."
        return "Chunks are time-major, (T, B, ...), and each lane is a sequence of its own."

    def fresh(self, lanes: int, device: torch.device) -> Nest:
        """Return the state to start some lanes from: a copy of the network's `initial_state`, or None."""
        if self.initial_state is None:
            return None
        return copied(map_tensors(lambda each: each.to(device), self.initial_state(lanes)))

    def call(
        self, input: Nest, state: Nest, reset: Tensor, valid: Tensor | None = None, via: Forward | None = None
    ) -> tuple[Nest, Nest]:
        """Call the network once, or `via` in its place. `valid` is true throughout by default."""
        masks = {"reset": reset} if self.takes_reset else {}
        if self.takes_valid:
            first = tensors(input)[0]
            valid = torch.ones_like(reset) if valid is None else valid
            masks["valid"] = moved(valid, first.device)
        forward = self.network if via is None else via
        if self.module.training and reset.numel() == 1:
            with ExitStack() as stack:  # One position has no statistics of its own.
                for layer in self.module.modules():
                    if isinstance(layer, nn.BatchNorm1d):
                        stack.enter_context(eval_mode(layer))
                result = forward(input, state, **masks)
        else:
            result = forward(input, state, **masks)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                "A recurrent network must return (output, state), but this one returns a "
                f"{type(result).__name__}; several outputs go together in a tuple or a mapping."
            )
        return result[0], result[1]

    def run(
        self, input: Nest, state: Nest, reset: Tensor, valid: Tensor | None = None, via: Forward | None = None
    ) -> tuple[Nest, Nest]:
        """Run the network so that each lane starts afresh wherever `reset` says.

        A network that does not take `reset` runs piece by piece, from one step with a reset to the next.

        Args:
            input: Tensors (T, B, ...).
            state: What the network has returned for these lanes, or None if all are fresh.
            reset: Booleans (T, B) on the CPU.
            valid: Booleans (T, B) that are false on padding.
            via: Stands in for the network if that gets all steps in one call.
        """
        self.note_example(input)
        if self.strict:
            _ = self.layout
        device = tensors(input)[0].device
        if self.takes_reset:
            state = self.fresh(reset.shape[1], device) if state is None else state
            return self.call(input, state, reset, valid, via)
        edges = [0, *(reset[1:].any(1).nonzero()[:, 0] + 1).tolist(), len(reset)]
        if len(edges) == 2:
            return self.call(input, self._cleared(state, reset[0], device), reset, valid, via)
        self.refuse_sync_batch_norm("a reset inside a chunk", 'pass refill="chunk", or take `reset`')
        outputs = []
        for start, stop in pairwise(edges):
            part, resets, valids = steps_of((input, reset, valid), start, stop)
            output, state = self.call(part, self._cleared(state, resets[0], device), resets, valids)
            outputs.append(tensors(output))
        shares = [(stop - start) / len(reset) for start, stop in pairwise(edges)]
        return replace_tensors(output, (_joined(each, shares) for each in zip(*outputs, strict=True))), state

    def _cleared(self, state: Nest, lanes: Tensor, device: torch.device) -> Nest:
        if state is None:
            return self.fresh(len(lanes), device)
        # A learned initial state gets a gradient from every chunk, if only zeros: DDP waits for one.
        if not lanes.any() and (self.initial_state is None or not torch.is_grad_enabled()):
            return state
        return self.layout.clear(state, lanes, self.fresh(len(lanes), device))

    def refuse_sync_batch_norm(self, cause: str, cure: str) -> None:
        """Raise if further calls of the network, which other processes may not make, would wait for them."""
        layers = self.module.modules() if world_size() > 1 else ()
        if any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in layers):
            raise ValueError(
                f"With {cause}, processes call the network unequally often, so SyncBatchNorm would hang; "
                f"{cure}, or leave out sync_batchnorm."
            )


def steps_of(nest: Nest, start: int | None, stop: int | None) -> Nest:
    """Return some steps of time-major tensors. A single number has none, and stays."""
    return map_tensors(lambda each: each[start:stop] if each.ndim else each, nest)


def _joined(pieces: tuple[Tensor, ...], shares: list[float]) -> Tensor:
    """Join one output's pieces in time. A single number, such as an auxiliary loss, is their mean."""
    if pieces[0].ndim:
        return torch.cat(pieces)
    return torch.stack([piece * share for piece, share in zip(pieces, shares, strict=True)]).sum()


def _takes_one_argument(function: Any) -> bool:
    """Tell the contract's `initial_state` from a parameter, a layer or another helper of that name."""
    try:
        signature(function).bind(1)
    except TypeError:
        return False
    return not isinstance(function, nn.Module)
