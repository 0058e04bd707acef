"""Other libraries' recurrences with resets. A library that is not installed gives no contender.

A contender runs a forward and a backward pass, with gradients for the input and every weight. It is given the
output that `tnl` computes, and checks once that its own is the same.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Contenders = dict[str, Callable[[], object]]


def _check(output: Any, expected: Tensor) -> None:
    torch.testing.assert_close(torch.tensor(np.array(output)), expected, atol=1e-4, rtol=1e-4)


def _jitted(function: Callable[..., Any], leaves: list[Tensor], rest: list[Tensor], seed: Tensor) -> Any:
    """Return a call of `function(*leaves, *rest)` and its backward pass, compiled as one program."""
    import jax

    @jax.jit
    def train(leaves: list, rest: list, seed: Any) -> Any:
        output, backward = jax.vjp(lambda *each: function(*each, *rest), *leaves)
        return output, backward(seed)

    arrays = jax.tree.map(lambda each: jax.numpy.asarray(each.detach().numpy()), [leaves, rest, seed])
    return lambda: jax.block_until_ready(train(*arrays))


def jax_rnn(layer: nn.RNNBase, input: Tensor, reset: Tensor, seed: Tensor, expected: Tensor) -> Contenders:
    """A jitted `lax.scan`, with the input's product taken out of the loop."""
    if not find_spec("jax"):
        return {}
    from jax import lax, numpy
    from jax.nn import sigmoid

    def lstm(from_input: Any, from_h: Any, h: Any, c: Any) -> tuple:
        i, f, g, o = numpy.split(from_input + from_h, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * numpy.tanh(g)
        return sigmoid(o) * numpy.tanh(c), c

    def gru(from_input: Any, from_h: Any, h: Any) -> tuple:
        (r, z, n), (hr, hz, hn) = numpy.split(from_input, 3, 1), numpy.split(from_h, 3, 1)
        n = numpy.tanh(n + sigmoid(r + hr) * hn)
        return (n + sigmoid(z + hz) * (h - n),)

    cell, parts = (lstm, 2) if isinstance(layer, nn.LSTM) else (gru, 1)

    def run(input: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any, reset: Any) -> Any:
        def step(state: tuple, now: tuple) -> tuple:
            state = tuple(numpy.where(now[1][:, None], 0, each) for each in state)
            state = cell(now[0], state[0] @ weight_hh + bias_hh, *state)
            return state, state[0]

        return lax.scan(step, (numpy.zeros(seed.shape[1:]),) * parts, (input @ weight_ih + bias_ih, reset))[1]

    train = _jitted(run, [input, *(each.t().contiguous() for each in layer.parameters())], [reset], seed)
    _check(train()[0], expected)
    return {"JAX": train}


def torchrl_rnn(
    layer: nn.RNNBase, input: Tensor, reset: Tensor, seed: Tensor, expected: Tensor
) -> Contenders:
    """TorchRL's module, which pads each stretch between resets. Its data is batch-first beforehand."""
    if not find_spec("torchrl"):
        return {}
    from tensordict import TensorDict
    from torchrl.modules import GRUModule, LSTMModule

    kind = LSTMModule if isinstance(layer, nn.LSTM) else GRUModule
    module = kind(layer.input_size, layer.hidden_size, in_key="x", out_key="y", default_recurrent_mode=True)
    getattr(module, layer.mode.lower()).load_state_dict(layer.state_dict())
    x, starts, grad = (each.detach().transpose(0, 1).contiguous() for each in (input, reset, seed))
    starts[:, 0], leaves = True, [x.requires_grad_(), *module.parameters()]

    def forward() -> Tensor:
        return module(TensorDict({"x": x, "is_init": starts[..., None]}, starts.shape))["y"]

    _check(forward().detach().transpose(0, 1), expected)
    return {"TorchRL": lambda: torch.autograd.grad(forward(), leaves, grad)}


def jax_scan(a: Tensor, b: Tensor, h: Tensor, keep: Tensor, seed: Tensor, expected: Tensor) -> Contenders:
    """A jitted `lax.scan`."""
    if not find_spec("jax"):
        return {}
    from jax import lax

    def run(a: Any, b: Any, h: Any, keep: Any) -> Any:
        return lax.scan(lambda h, now: (now[0] * now[2] * h + now[1],) * 2, h, (a, b, keep))[1]

    train = _jitted(run, [a, b], [h, keep], seed)
    _check(train()[0], expected)
    return {"JAX": train}


def mambapy_scan(a: Tensor, b: Tensor, keep: Tensor, seed: Tensor) -> Contenders:
    """mambapy's parallel scan, in the layout that it prefers. It starts from zeros, so it is not checked."""
    if not find_spec("mambapy"):
        return {}
    from mambapy.pscan import pscan

    x, y, mask, grad = (each.detach().transpose(0, 1)[..., None].contiguous() for each in (a, b, keep, seed))
    leaves = [x.requires_grad_(), y.requires_grad_()]
    return {"mambapy": lambda: torch.autograd.grad(pscan(x * mask, y), leaves, grad)}
