"""Every layer gives each sequence, in lanes and chunks, what it would get alone and whole."""

import gc
import weakref
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tn_lightning as tnl
from tests.layers.zoo import LAYERS, Decay, Learned, alone
from tn_lightning._internal.tree import tensors

NAN, INF = float("nan"), float("inf")
STARTS = [[0, 5, 6, 13], [0], [0, 4, 8]]
RESET = torch.tensor([[step in starts for starts in STARTS] for step in range(14)])
each_layer = pytest.mark.parametrize("name", LAYERS)


def in_chunks(layer, input, chunk):
    state, outputs = None, []
    for part, reset in zip(input.split(chunk), RESET.split(chunk), strict=True):
        output, state = layer(part, state, reset=reset if reset.any() else None)
        outputs.append(output)
    return torch.cat(outputs)


def each_alone(layer, input):
    lanes = [
        torch.cat(
            [alone(layer, input[start:stop, [lane]]) for start, stop in pairwise([*starts, len(input)])]
        )
        for lane, starts in enumerate(STARTS)
    ]
    return torch.cat(lanes, 1)


def with_gradients(output, leaves):
    return output, *torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)


@each_layer
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_outputs_and_gradients(device, name, dtype, tolerance):
    layer = LAYERS[name]().to(device, dtype)
    input = torch.randn(14, 3, 4, device=device, dtype=dtype, requires_grad=True)
    leaves = [input, *layer.parameters()]
    expected = with_gradients(each_alone(layer, input), leaves)
    for chunk in 1, 4, 14:
        actual = with_gradients(in_chunks(layer, input, chunk), leaves)
        assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "torch's"])
def test_bfloat16_autocast(name):
    layer, input = LAYERS[name](), torch.randn(14, 3, 4, requires_grad=True)
    leaves = [input, *layer.parameters()]
    with torch.autocast("cpu", torch.bfloat16):
        output = in_chunks(layer, input, 4)
    pairs = zip(
        with_gradients(output.float(), leaves), with_gradients(each_alone(layer, input), leaves), strict=True
    )
    for actual, expected in pairs:
        assert_close(actual, expected, atol=0.05 * float(expected.detach().abs().max()), rtol=0)


@each_layer
@pytest.mark.parametrize("poison", [NAN, INF])
def test_nothing_crosses_a_reset(name, poison):
    layer, clean = LAYERS[name](), torch.randn(14, 3, 4)
    dirty, later = clean.clone(), torch.ones(14, 3).bool()
    dirty[:6, 0] = dirty[3, 2] = poison
    later[:6, 0] = later[:4, 2] = False
    results = []
    for input in dirty.requires_grad_(), clean.requires_grad_():
        output, gradient = with_gradients(in_chunks(layer, input, 5)[later], [input])
        results.append((output, gradient[later]))
    assert_close(*results)


@pytest.mark.parametrize("name", ["min-gru", "conv", "dilated", "depthwise"])
def test_nan_in_padding_reaches_no_real_step(name):
    layer, input = LAYERS[name](), torch.randn(14, 3, 4)
    expected = with_gradients(each_alone(layer, input.requires_grad_())[:10], [input])
    input.detach()[10:] = NAN
    output, gradient = with_gradients(in_chunks(layer, input, 14)[:10], [input])
    assert_close((output, gradient[:10]), (expected[0], expected[1][:10]))


@pytest.mark.parametrize("name", ["stack", "torch's"])
def test_with_valid_nan_in_padding_reaches_no_gradient_of_a_stack(name):
    layer, input = LAYERS[name](), torch.randn(14, 3, 4, requires_grad=True)
    leaves, valid = [input, *layer.parameters()], torch.arange(14)[:, None] < torch.tensor([14, 9, 0])
    expected = with_gradients(each_alone(layer, input)[valid], leaves)
    input.detach()[~valid] = NAN
    assert_close(with_gradients(layer(input, reset=RESET, valid=valid)[0][valid], leaves), expected)


@each_layer
def test_a_reset_at_the_first_step_ignores_the_given_state(name):
    layer, input = LAYERS[name](), torch.randn(3, 3, 4)
    with torch.no_grad():
        state = layer(torch.full_like(input, NAN))[1]
    output = layer(input, state, reset=RESET[:3])[0]
    assert_close(output, layer(input)[0])
    assert all(each.isfinite().all() for each in with_gradients(output, list(layer.parameters())))


@pytest.mark.parametrize("name", ["gru", "min-gru", "conv"])
def test_the_state_shares_no_memory_with_the_input_or_the_output(name):
    input = torch.randn(5, 3, 4)
    with torch.no_grad():
        output, state = LAYERS[name]()(input)
    output.fill_(NAN), input.fill_(NAN)
    assert all(each.isfinite().all() for each in tensors(state))


def test_recurrent_hands_each_layer_the_masks_that_it_takes():
    class Masked(nn.Module):
        def forward(self, input, valid):
            return input * valid[:, :, None]

    class Count(nn.Module):
        def forward(self, input, state=None, *, valid=None):
            counts = valid.cumsum(0) + (0 if state is None else state)
            return input + counts[:, :, None], counts[-1]

    network, valid = (
        tnl.Recurrent(Count(), tnl.Recurrent(Masked())),
        torch.tensor([[1], [1], [1], [0]]).bool(),
    )
    output, state = network(torch.zeros(4, 1, 1), reset=torch.arange(4)[:, None] == 2, valid=valid)
    assert output.flatten().tolist() == [1, 2, 1, 0] and state == (torch.tensor([1]), ())
    assert tnl.Recurrent(Masked())(torch.ones(4, 1, 1))[0].all()


def test_recurrent_has_an_initial_state_only_if_a_layer_has():
    assert not hasattr(tnl.Recurrent(tnl.GRU(4, 4), tnl.Recurrent(Decay())), "initial_state")
    network = tnl.Recurrent(tnl.GRU(4, 4), nn.Tanh(), tnl.Recurrent(learned := Learned()))
    state, input = network.initial_state(3), torch.randn(2, 3, 4)
    assert_close(state, (None, (learned.first.expand(3, 4),)))
    assert_close(network(input, state), network(input))


def test_recurrent_looks_through_a_compiled_layer():
    layer, input = tnl.CausalConv(4, 4, 2), torch.randn(14, 3, 4)
    network = tnl.Recurrent(torch.compile(layer, backend="eager"))
    assert_close(network(input, reset=RESET)[0], each_alone(layer, input))


class Hidden(nn.Module):
    def forward(self, input, hidden=None):
        return input, input[-1]


class Forgetful(nn.Module):
    def forward(self, input, state=None):
        return input


class Shared(nn.Module):
    def forward(self, input, state=None):
        return input, input.sum()


class Counted(nn.Module):
    def forward(self, input, state=None):
        return input, (state or 0) + len(input)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tnl.Recurrent(nn.GRU(4, 4, batch_first=True)), ValueError, "layer 0, GRU.*batch_first"),
        (lambda x: tnl.Recurrent(tnl.LSTM(4, 4, bidirectional=True)), ValueError, "bidirectional"),
        (lambda x: tnl.Recurrent(Hidden())(x), TypeError, "Hidden .* 'hidden'.* name it `state`"),
        (lambda x: tnl.Recurrent(Forgetful())(x), TypeError, r"Forgetful .* \(output, state\)"),
        (lambda x: tnl.Recurrent(Shared())(x, reset=RESET), ValueError, "Shared"),
        (lambda x: tnl.Recurrent(Counted())(x, reset=RESET), ValueError, "(?s)type int.*Counted"),
        (lambda x: tnl.Recurrent(Decay())(x, (None, None)), ValueError, "tuple of 1"),
        (lambda x: tnl.Recurrent(nn.Linear(4, 1), residual=True)(x), ValueError, "keep the shape"),
        (lambda x: tnl.MinGRU(4, 4)(x[0]), ValueError, r"\(T, B, input_size\)"),
        (lambda x: tnl.CausalConv(4, 4, 0), ValueError, "at least 1"),
        (lambda x: tnl.CausalConv(3, 4, 2)(x), ValueError, r"\(T, B, 3\)"),
        (lambda x: tnl.CausalConv(4, 4, 2)(x, x), ValueError, r"state of shape \(1, 3, 4\)"),
        (lambda x: tnl.CausalConv(4, 4, 2)(x, reset=RESET.T), ValueError, "reset has shape"),
    ],
)
def test_a_mistake_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(14, 3, 4))


def test_a_stack_tries_a_layer_without_reset_once_and_does_not_keep_it_alive():
    layer, lanes = nn.LSTM(2, 3), []
    layer.register_forward_pre_hook(lambda _, arguments: lanes.append(arguments[0].shape[1]))
    reset = torch.zeros(4, 5, dtype=torch.bool)
    reset[2, 1] = True
    for _ in range(2):
        tnl.Recurrent(layer)(torch.ones(4, 5, 2), reset=reset)
    assert lanes == [2, 3, 5, 5, 5, 5]
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None
