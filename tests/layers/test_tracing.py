"""Exported, traced and transformed layers follow masks other than their example's."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import tn_lightning as tnl
from tests.layers.zoo import LAYERS
from tn_lightning._internal.tree import map_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore:The tensor attributes.*_flat_weights",  # As from nn.LSTM.
    "ignore:.*torch.jit",
    "ignore::torch.jit.TracerWarning:torch.nn.modules.rnn",  # torch hides its own, outside of pytest.
    "ignore:The .grad attribute",  # Raised inside the compiler.
)
each_rnn = pytest.mark.parametrize("kind", [tnl.LSTM, tnl.GRU])


class Positional(nn.Module):
    def __init__(self, layer, *names):
        super().__init__()
        self.layer, self.names = layer, names

    def forward(self, input, state, masks):
        return self.layer(input, state, **dict(zip(self.names, masks, strict=True)))


def arguments(module, steps, lanes):
    with torch.no_grad():
        state = module.layer(torch.randn(3, lanes, 4))[1]
    masks = {"reset": torch.rand(steps, lanes) < 0.4, "lengths": torch.randint(steps + 1, [lanes])}
    return torch.randn(steps, lanes, 4), state, tuple(masks[name] for name in module.names)


def exported(module, steps=Dim.DYNAMIC):
    example = arguments(module, 5, 7)
    shapes = map_tensors(
        lambda each: [{5: steps, 7: Dim.DYNAMIC}.get(size, Dim.STATIC) for size in each.shape], example
    )
    return torch.export.export(module.eval(), example, dynamic_shapes=shapes).module()


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        ("stack", []),
        ("stack", ["reset"]),
        ("dilated", ["reset"]),
        ("pointwise", []),
        ("gru", ["lengths", "reset"]),
    ],
)
def test_export_with_any_number_of_steps_and_lanes(name, masks):
    module = Positional(LAYERS[name](), *masks)
    program = exported(module)
    for steps, lanes in (1, 1), (2, 3), (23, 2):
        given = arguments(module, steps, lanes)
        assert_close(program(*given), module(*given))


@pytest.mark.parametrize(
    ("name", "masks"), [("stack", []), ("stack", ["reset"]), ("torch's", ["reset"]), ("user's", ["reset"])]
)
def test_export_with_a_fixed_number_of_steps(name, masks):
    if name == "torch's" and torch.__version__ < "2.13":
        pytest.skip("in an export, torch's own nn.LSTM returns a state with an axis too many")
    module = Positional(LAYERS[name](), *masks)
    given = arguments(module, 5, 2)
    assert_close(exported(module, Dim.STATIC)(*given), module(*given))


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        ("lstm", []),
        ("gru", []),
        ("lstm", ["lengths", "reset"]),
        ("gru", ["lengths"]),
        ("stack", ["reset"]),
        # Finding the lanes of a state compares sizes, of which a trace warns.
        pytest.param(
            "torch's", ["reset"], marks=pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
        ),
    ],
)
def test_a_trace_keeps_masks_as_inputs(name, masks):
    module = Positional(LAYERS[name](), *masks)
    example, given = arguments(module, 5, 3), arguments(module, 5 if masks else 9, 2)
    traced = torch.jit.trace(module, example)
    assert_close(traced(*given), module(*given))
    if masks:
        with pytest.raises(RuntimeError, match="Expected 5 elements"):
            traced(*arguments(module, 6, 3))


@each_rnn
def test_a_trace_keeps_the_lengths_of_packed_input_and_refuses_a_reset_with_it(kind):
    layer = kind(4, 3, bidirectional=True).requires_grad_(False)
    example, given = (pack_padded_sequence(torch.randn(4, 2, 4), each)[:2] for each in ([4, 1], [3, 3]))

    def run(data, batch_sizes, **masks):
        return layer(PackedSequence(data, batch_sizes), **masks)[0].data

    assert_close(torch.jit.trace(run, example)(*given), run(*given))
    layer = kind(4, 3).requires_grad_(False)
    with pytest.raises(ValueError, match="cannot be traced"):
        torch.jit.trace(lambda *packed: run(*packed, reset=torch.eye(4, 2).bool()), example)


@pytest.mark.parametrize(
    ("name", "masks"),
    [("lstm", ["lengths"]), ("gru", ["lengths", "reset"]), ("stack", []), ("stack", ["reset"])],
)
def test_func_grad_and_forward_mode(name, masks):
    module = Positional(LAYERS[name](), *masks)
    input, *others = arguments(module, 5, 3)

    def loss(x):
        return module(x, *others)[0].square().sum()

    expected = torch.autograd.functional.vjp(loss, input)[1]
    assert_close(torch.func.grad(loss)(input), expected)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(loss(forward_ad.make_dual(input, expected))).tangent
    assert_close(slope, expected.square().sum())


@each_rnn
def test_a_tangent_on_a_weight_alone(kind):
    layer, input = kind(4, 3), torch.randn(5, 2, 4)
    expected = torch.autograd.grad(layer(input)[0].sum(), layer.bias_ih_l0)[0].sum()
    with forward_ad.dual_level():
        bias = forward_ad.make_dual(layer.bias_ih_l0.detach(), torch.ones_like(layer.bias_ih_l0))
        output = torch.func.functional_call(layer, {"bias_ih_l0": bias}, input)[0]
        assert_close(forward_ad.unpack_dual(output).tangent.sum(), expected)


@each_rnn
def test_vmap_over_sequences_with_their_own_lengths(kind):
    layer, input, lengths = kind(4, 3, bidirectional=True), torch.randn(5, 3, 4), torch.tensor([2, 5, 0])
    output = torch.func.vmap(lambda x, n: layer(x, lengths=n)[0], (1, 0), 1)(input, lengths)
    assert_close(output, layer(input, lengths=lengths)[0])


@pytest.mark.parametrize("name", ["stack", "user's"])
def test_a_compiled_stack(name):
    module = Positional(LAYERS[name](), "reset")
    compiled = torch.compile(module, backend="aot_eager")
    for _ in range(2):
        given = arguments(module, 5, 3)
        assert_close(compiled(*given), module(*given))
