"""A stateful network as a function of flat, named tensors."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

from ..._internal.isolated_eval import isolated_eval
from ..._internal.tree import leaves, map_tensors, replace_tensors, tensors
from ..layers import GRU, LSTM
from ..stateful.lanes import Nest
from ..stateful.network import StatefulNetwork

STEPS, LANES = "steps", "lanes"

Run = Callable[..., Sequence[Tensor]]
"""Takes and returns tensors in the order of a graph's ports."""

_TRACED_LANES = 3  # torch.export takes a size of 1 for a constant.
_LONGEST_MEMORY = 2048


class Port(NamedTuple):
    """An input or an output of the graph. An axis has a size, or a name if its size is free."""

    name: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    def zeros(self, sizes: dict[str, int], otherwise: int) -> Tensor:
        """Return a tensor for this port, with the given sizes of named axes."""
        shape = [sizes.get(axis, otherwise) if isinstance(axis, str) else axis for axis in self.shape]
        return torch.zeros(shape, dtype=self.dtype)


class Graph(nn.Module):
    """Maps `(*input, start, *state)` to `(*output, *next_state)`, on its own copy of a network.

    Args:
        network: A network as the engine takes it.
        step: An input (1, 1, ...) on the CPU.

    Attributes:
        inputs: The ports of the input, `start` and the state.
        states: Those of the state alone.
        outputs: The ports of the output and the next state.
        masks: Which of `reset` and `valid` the network gets, if it takes them. The others are None.
    """

    def __init__(self, network: nn.Module, step: Nest) -> None:
        super().__init__()
        self.network = copy_for_inference(network)
        self.stateful, self.masks = StatefulNetwork(self.network), {"reset", "valid"}
        self.stateful.note_example(step)
        self.layout = self.stateful.layout
        with isolated_eval(self.network):
            output, _ = self._run(1, None)
            self.states = self._state_ports()
        self.inputs = [*_timed_ports("input", step), Port("start", (LANES,), torch.bool), *self.states]
        self.outputs = [*_timed_ports("output", output), *map(_next, self.states)]
        for module in self.network.modules():
            _use_own_layer(module)
        # torch.export names a program's inputs after the parameters of `forward`.
        self.forward = partial(self._forward)
        parameters = [Parameter(port.name, Parameter.POSITIONAL_OR_KEYWORD) for port in self.inputs]
        self.forward.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.training = False

    def arguments(self, steps: int) -> tuple[Tensor, ...]:
        """Return zeros to trace the graph on. A file may keep them, so they hold none of the user's data."""
        return tuple(port.zeros({STEPS: steps, LANES: _TRACED_LANES}, 7) for port in self.inputs)

    def dynamic_shapes(self, free_steps: bool) -> tuple[dict[int, Dim], ...]:
        """Return the free axes of each argument, as torch.export takes them."""

        def is_free(axis: int | str) -> bool:
            return isinstance(axis, str) and (free_steps or axis != STEPS)

        return tuple(
            {i: Dim.DYNAMIC for i, axis in enumerate(port.shape) if is_free(axis)} for port in self.inputs
        )

    def _forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
        count = len(self.inputs) - len(self.states) - 1
        input, start = replace_tensors(self.stateful.example, flat[:count]), flat[count]
        # A network that gets `reset` starts its lanes itself, but may do so with a product, which keeps NaN.
        resets = self.stateful.takes_reset and "reset" in self.masks
        fresh = None if resets else map_tensors(as_real, self.stateful.fresh(start.shape[0], start.device))
        cleared = self.layout.clear(self.layout.unflatten(flat[count + 1 :]), start, fresh)
        parts = zip(tensors(cleared), tensors(self.layout.example), strict=True)
        state = self.layout.unflatten(
            torch.view_as_complex(x) if like.is_complex() else x for x, like in parts
        )
        reset = (torch.arange(flat[0].shape[0]) == 0)[:, None] & start
        output, state = self.stateful.call(input, state, reset, via=self._call)
        return tuple(map(as_real, (*tensors(output), *self.layout.flatten(state))))

    def _call(self, input: Nest, state: Nest, **masks: Tensor) -> tuple[Nest, Nest]:
        return self.network(
            input, state, **{k: mask if k in self.masks else None for k, mask in masks.items()}
        )

    def _run(self, steps: int, state: Nest) -> tuple[Nest, Nest]:
        input = map_tensors(lambda x: x.repeat_interleave(steps, 0), self.stateful.example)
        return self.stateful.run(input, state, (torch.arange(steps)[:, None] == 0) & (state is None))

    def _state_ports(self) -> list[Port]:
        """Run until the state keeps its shape, so that a memory is full. What grows on gets a free axis."""
        state = self._run(1, None)[1]
        before = now = [as_real(each) for each in self.layout.flatten(state)]
        with suppress(Exception):  # A table of positions may end first.
            for steps in 1, *[64] * (_LONGEST_MEMORY // 64):
                state = self._run(steps, state)[1]
                before, now = now, [as_real(each) for each in self.layout.flatten(state)]
                if [each.shape for each in before] == [each.shape for each in now]:
                    break
        ports = []
        for number, (old, new, lanes) in enumerate(zip(before, now, self.layout.axes.values(), strict=True)):
            shape: list[int | str] = [
                a if a == b else f"memory_{number}" for a, b in zip(old.shape, new.shape, strict=True)
            ]
            shape[lanes] = LANES
            ports.append(Port(f"state_{number}", tuple(shape), new.dtype))
        return ports


def copy_for_inference(network: nn.Module) -> nn.Module:
    """Return a copy on the CPU, in evaluation mode."""
    # `deepcopy` refuses what a module has kept from a pass with gradients, such as a normalised weight.
    kept = {
        id(x): x.detach().clone()
        for module in network.modules()
        for x in tensors(vars(module))
        if not x.is_leaf
    }
    twin = copy.deepcopy(network, kept)
    twin.cpu().requires_grad_(False).eval()
    for module in twin.modules():
        if isinstance(module, LSTM | GRU):
            module.backend = "torch"  # A plugin may need a GPU, or compile its kernels for a few trials.
    return twin


def _use_own_layer(module: nn.Module) -> None:
    """Turn torch's LSTM or GRU, which fixes the number of steps, into ours. A subclass keeps its methods."""
    for theirs, ours in (nn.LSTM, LSTM), (nn.GRU, GRU):
        if isinstance(module, theirs) and not isinstance(module, ours):
            kind = type(module)
            module.__class__ = ours if kind is theirs else type(kind.__name__, (kind, ours), {})
            module.backend = "torch"


def _timed_ports(prefix: str, nest: Nest) -> list[Port]:
    ports: dict[str, Port] = {}
    for path, leaf in leaves(nest):
        if isinstance(leaf, Tensor):
            name = re.sub(r"\W", "_", "_".join(map(str, (prefix, *path))))
            if name in ports:
                raise ValueError(f"Two fields of the {prefix} would both be named {name}; rename one.")
            field = as_real(leaf) if prefix == "output" else leaf
            ports[name] = Port(name, (STEPS, LANES, *field.shape[2:]) if leaf.ndim else (), field.dtype)
    return list(ports.values())


def _next(port: Port) -> Port:
    shape = (axis if axis == LANES or isinstance(axis, int) else f"next_{axis}" for axis in port.shape)
    return Port(f"next_{port.name}", tuple(shape), port.dtype)


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor as pairs on a last axis, as ONNX needs it, and any other as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
