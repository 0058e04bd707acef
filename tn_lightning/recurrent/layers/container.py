"""A stack of layers that carries their states."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._internal.arrays import moved
from ..._internal.compiled import uncompiled
from ..._internal.signatures import signature
from ..._internal.tree import map_tensors, replace_tensors, tensors
from ..stateful.lanes import LaneLayout, Nest
from ..stateful.network import StatefulNetwork, steps_of
from . import modes
from .masks import check_reset

Result = tuple[Nest, Nest]
"""An output, and the state after it."""


class Recurrent(nn.Sequential):
    """An `nn.Sequential` that hands a state, `reset` and `valid` to the layers that take them. It nests.

    A layer is stateful if the second parameter of its `forward` is `state` or `hx`; it returns
    `(output, state)`. The stack's state is a tuple with an entry for each of them. If one takes no `reset`,
    like `nn.LSTM`, it is run from one reset to the next, and its lanes are cleared in between.

    The stack has `initial_state(lanes)` if a layer has. Its entries for the other layers are None.

    Args:
        *layers: Modules on time-major input, `(T, B, ...)`. A stateless one must treat each step alone.
        residual: Whether to add the stack's input to its output.

    Example:
        >>> block = tnl.Recurrent(nn.LayerNorm(8), tnl.CausalConv(8, 8, 3), tnl.MinGRU(8, 8), residual=True)
        >>> network = tnl.Recurrent(nn.Embedding(30, 8), block, tnl.GRU(8, 16), nn.Linear(16, 30))
        >>> scores, state = network(torch.zeros(5, 2, dtype=torch.long))
        >>> scores.shape, len(state)
        (torch.Size([5, 2, 30]), 2)
    """

    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__(*layers)
        self.residual = residual
        for name, layer in self.named_children():
            if isinstance(layer, nn.RNNBase) and (layer.batch_first or layer.bidirectional):
                raise ValueError(
                    f"Recurrent runs forward in time over (T, B, ...), so layer {name}, {layer}, must be "
                    "built without batch_first and bidirectional."
                )

    def forward(
        self,
        input: Nest,
        state: tuple | None = None,
        *,
        reset: Tensor | None = None,
        valid: Tensor | None = None,
    ) -> tuple[Nest, tuple]:
        """Run each layer on the output of the one before.

        Args:
            input: `(T, B, ...)`, or a nest of such tensors.
            state: What an earlier call returned. None, for the whole or for an entry, means fresh.
            reset: A `(T, B)` bool mask, true where a lane starts afresh.
            valid: A `(T, B)` bool mask, false on padding. NaN and inf there are read as zeros.

        Returns:
            The last layer's output, and the state after it.
        """
        layers = [(layer, _signature(layer)) for layer in self]
        count = sum(takes.state for _, takes in layers)
        if state is not None and (not isinstance(state, tuple | list) or len(state) != count):
            raise ValueError(
                f"Recurrent needs a state that is a tuple of {count}, one for each stateful layer."
            )
        if valid is not None:
            input = map_tensors(lambda each: _finite_padding(each, valid), input)
        output, states = input, list[Nest]()
        for layer, takes in layers:
            masks = _masks(takes, input, reset, valid)
            if not takes.state:
                output = layer(output, **masks)
                if takes.other and isinstance(output, tuple):
                    raise TypeError(
                        f"{type(layer).__name__} returns a tuple and takes {takes.other!r}. If that is a "
                        "state, name it `state`; otherwise wrap the layer in a module without it."
                    )
                continue
            own = None if state is None else state[len(states)]
            if reset is None or "reset" in masks:
                output, own = _step(layer, output, own, masks)
            else:
                output, own = _between_resets(layer, output, own, reset, valid)
            states.append(own)
        return _add(input, output) if self.residual else output, tuple(states)

    @property
    def initial_state(self) -> Callable[[int], tuple]:
        """A function of the number of lanes that returns a fresh state. Absent unless a layer has one."""
        makers = [StatefulNetwork(layer).initial_state for layer in self if _signature(layer).state]
        if not any(makers):
            raise AttributeError("No layer has an initial_state.")
        return lambda lanes: tuple(make and make(lanes) for make in makers)

    def extra_repr(self) -> str:
        """Mention the residual connection."""
        return "residual=True" if self.residual else ""


class _Signature(NamedTuple):
    state: bool
    masks: dict[str, bool]  # Those that it takes, and whether each is required.
    other: str | None  # A second positional parameter that is none of these.


_SIGNATURES: dict[type, _Signature] = {}  # `torch.compile` would warn of a `functools.cache`.
_LAYOUTS = WeakKeyDictionary[nn.Module, LaneLayout]()  # Finding one costs two trials of the layer.


def _signature(layer: nn.Module) -> _Signature:
    kind = type(uncompiled(layer))
    if kind not in _SIGNATURES:
        parameters = signature(kind.forward).parameters
        masks = {n: each.default is each.empty for n, each in parameters.items() if n in ("reset", "valid")}
        positional = [name for name, each in parameters.items() if each.kind < each.KEYWORD_ONLY]
        second = positional[2] if len(positional) > 2 and positional[2] not in masks else None
        stateful = second in ("state", "hx")
        if "state" in parameters and not stateful:
            raise TypeError(f"{kind.__name__}.forward must take `state` second, as in forward(input, state).")
        _SIGNATURES[kind] = _Signature(stateful, masks, None if stateful else second)
    return _SIGNATURES[kind]


def _masks(takes: _Signature, input: Nest, reset: Tensor | None, valid: Tensor | None) -> dict[str, Tensor]:
    """Return the masks for a layer. One that it requires and nobody gave says: no reset, or no padding."""
    masks = {}
    for name, required in takes.masks.items():
        if (mask := reset if name == "reset" else valid) is not None:
            masks[name] = mask
        elif required:
            first = tensors(input)[0]
            masks[name] = first.new_full(first.shape[:2], name == "valid", dtype=torch.bool)
    return masks


def _finite_padding(input: Tensor, valid: Tensor) -> Tensor:
    """Nobody reads the outputs on padding, but a gradient of zero times NaN would reach the real steps."""
    if not input.is_floating_point():
        return input
    return input.where(moved(valid, input.device)[:, :, *[None] * (input.dim() - 2)] | input.isfinite(), 0)


def _step(layer: nn.Module, input: Nest, state: Nest, masks: dict[str, Tensor]) -> Result:
    if state is None and hasattr(layer, "initial_state"):
        first = tensors(input)[0]
        state = StatefulNetwork(layer).fresh(first.shape[1], first.device)
    result = layer(input, state, **masks)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{type(layer).__name__} takes a state, so it must return (output, state).")
    return result[0], result[1]


def _add(input: Tensor, output: Tensor) -> Tensor:
    if not torch.jit.is_tracing() and input.shape != output.shape:
        raise ValueError(
            f"Recurrent(residual=True) adds its input, {tuple(input.shape)}, to its output, "
            f"{tuple(output.shape)}; make the layers keep the shape."
        )
    return input + output


@modes.uncompiled
def _between_resets(
    layer: nn.Module, input: Nest, state: Nest, reset: Tensor, valid: Tensor | None
) -> Result:
    """Run a layer that takes no `reset` from one reset to the next, or step by step in a trace."""
    first = tensors(input)[0]
    reset = check_reset(reset, first.shape[:2])
    unread = modes.is_traced(first) or modes.is_capturing(reset)
    network = StatefulNetwork(layer, strict=unread or bool(reset.any()))
    network.note_example(steps_of(input, 0, 1))
    try:
        if not unread:
            if network.strict:
                network.layout = _LAYOUTS[layer] = _LAYOUTS.get(layer) or network.layout
            return network.run(input, state, reset.cpu(), valid)
        outputs, fresh = [], network.fresh(first.shape[1], first.device)
        for step, lanes in enumerate(reset.unbind()):
            state = fresh if state is None else network.layout.clear(state, lanes, fresh)
            part, resets, valids = steps_of((input, reset, valid), step, step + 1)
            output, state = network.call(part, state, resets, valids)
            outputs.append(tensors(output))
        return replace_tensors(output, map(torch.cat, zip(*outputs, strict=True))), state
    except ValueError as error:
        error.add_note(f"Raised for {type(layer).__name__}, a layer of a Recurrent that takes no `reset`.")
        raise
