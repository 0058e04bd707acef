"""A stack of layers that carries their states."""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._internal.isolated_eval import undisturbed
from ..._internal.tree import map_tensors, replace_tensors, tensors
from . import modes
from .gather import moved
from .masks import check_reset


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
        input: Any,
        state: tuple | None = None,
        *,
        reset: Tensor | None = None,
        valid: Tensor | None = None,
    ) -> tuple[Any, tuple]:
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
        output, states = input, list[Any]()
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
                output, own = _between_resets(layer, output, own, masks, reset)
            states.append(own)
        return _add(input, output) if self.residual else output, tuple(states)

    @property
    def initial_state(self) -> Callable[[int], tuple]:
        """A function of the number of lanes that returns a fresh state. Absent unless a layer has one."""
        makers = [_initial_state(layer) for layer in self if _signature(layer).state]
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


def _signature(layer: nn.Module) -> _Signature:
    kind = type(getattr(layer, "_orig_mod", layer))  # What `torch.compile` has wrapped.
    if kind not in _SIGNATURES:
        parameters = inspect.signature(kind.forward).parameters
        masks = {n: each.default is each.empty for n, each in parameters.items() if n in ("reset", "valid")}
        positional = [name for name, each in parameters.items() if each.kind < each.KEYWORD_ONLY]
        second = positional[2] if len(positional) > 2 and positional[2] not in masks else None
        stateful = second in ("state", "hx")
        if "state" in parameters and not stateful:
            raise TypeError(f"{kind.__name__}.forward must take `state` second, as in forward(input, state).")
        _SIGNATURES[kind] = _Signature(stateful, masks, None if stateful else second)
    return _SIGNATURES[kind]


def _masks(takes: _Signature, input: Any, reset: Tensor | None, valid: Tensor | None) -> dict[str, Tensor]:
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


def _initial_state(layer: nn.Module) -> Callable[[int], Any] | None:
    make = getattr(layer, "initial_state", None)
    return make if callable(make) else None


def _step(layer: nn.Module, input: Any, state: Any, masks: dict[str, Tensor]) -> tuple[Any, Any]:
    if state is None and (make := _initial_state(layer)):
        state = make(tensors(input)[0].shape[1])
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
    layer: nn.Module, input: Any, state: Any, masks: dict[str, Tensor], reset: Tensor
) -> tuple[Any, Any]:
    """Run a layer that takes no `reset` from one reset to the next, or step by step in a trace."""
    first = tensors(input)[0]
    reset = check_reset(reset, first.shape[:2])
    unread = modes.is_traced(first) or modes.is_capturing(reset)
    clears = [True] * len(reset.unbind()) if unread else reset.any(1).tolist()
    edges = sorted({0, len(clears), *(step for step, clear in enumerate(clears) if clear)})
    outputs, axes = [], list(_lane_axes(layer, input, masks)) if any(clears) else []
    for start, stop in pairwise(edges):
        if state is not None and clears[start]:
            state = _cleared(layer, state, axes, reset[start])
        part, part_masks = map_tensors(lambda each, steps=slice(start, stop): each[steps], (input, masks))  # type: ignore[misc]
        output, state = _step(layer, part, state, part_masks)
        outputs.append(tensors(output))
    return replace_tensors(output, map(torch.cat, zip(*outputs, strict=True))), state


def _lane_axes(layer: nn.Module, input: Any, masks: dict[str, Tensor]) -> Iterator[int]:
    def shapes(lanes: int) -> list[torch.Size]:
        part, part_masks = map_tensors(lambda each: each[:1, [0] * lanes], (input, masks))
        with undisturbed(layer):
            return [each.shape for each in tensors(_step(layer, part, None, part_masks)[1])]

    for two, three in zip(shapes(2), shapes(3), strict=True):
        axes = [axis for axis, sizes in enumerate(zip(two, three, strict=True)) if sizes == (2, 3)]
        if len(axes) != 1:
            raise ValueError(
                f"{type(layer).__name__}'s state has no one axis of lanes; make it take `reset`."
            )
        yield axes[0]


def _cleared(layer: nn.Module, state: Any, axes: list[int], lanes: Tensor) -> Any:
    old = tensors(state)
    fresh = tensors(make(lanes.shape[0])) if (make := _initial_state(layer)) else [0] * len(old)
    new = [
        torch.where(lanes.to(each.device)[:, *[None] * (each.dim() - axis - 1)], start, each)
        for each, start, axis in zip(old, fresh, axes, strict=True)
    ]
    return replace_tensors(state, new)
