"""What is GRU's own. The contract check compares it with nn.GRU on each stretch between resets."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import tn_lightning as tnl
from tn_lightning.testing.backend_case import Case, Trial, assert_agree


def test_it_has_the_arguments_parameters_and_name_of_nn_gru():
    modules = []
    for kind in tnl.registry.load("networks", "gru"), nn.GRU:
        torch.manual_seed(0)
        modules.append(kind(3, 4, 2, False, True, 0.1, True, dtype=torch.float64))
    assert type(modules[0]) is tnl.GRU and isinstance(modules[0], nn.GRU)
    assert repr(modules[0]) == repr(modules[1])
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["batch", "unbatched", "packed"])
@pytest.mark.parametrize("with_state", [False, True])
def test_every_call_of_nn_gru_gives_its_results(device, form, with_state):
    options = {"batch_first": True, "bidirectional": True, "device": device}
    ours, peer = tnl.GRU(3, 4, 2, **options), nn.GRU(3, 4, 2, **options)
    ours.load_state_dict(peer.state_dict())
    input, state = torch.randn(3, 5, 3, device=device), torch.randn(4, 3, 4, device=device)
    if form == "unbatched":
        input, state = input[0], state[:, 0].contiguous()
    elif form == "packed":
        input = pack_padded_sequence(input, [2, 5, 3], batch_first=True, enforce_sorted=False)
    assert_close(ours(input, state if with_state else None), peer(input, state if with_state else None))


def test_a_bad_state_is_refused():
    gru, input, state = tnl.GRU(3, 4), torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
    with pytest.raises(TypeError, match="one tensor"):
        gru(input, (state, state))
    with pytest.raises(RuntimeError, match=r"\(1, 2, 4\), got \(2, 4\)"):
        gru(input, state[0])


@pytest.mark.parametrize("options", [{}, {"ragged": True, "resets": 0.3}, {"packed": True, "bias": False}])
def test_autocast_lowers_the_products_and_keeps_the_state_wide(options):
    trial = Trial(Case(layer="gru", **options), "torch")
    trial.input = trial.input.bfloat16()
    leaves = trial.leaves()
    with torch.autocast("cpu", torch.bfloat16):
        output, h = trial.forward()
    assert output.dtype == h.dtype == torch.float32
    assert_agree(trial.differentiate((output, h), leaves), trial.expected(), 0.03)


def test_second_derivatives_with_lengths_and_reset():
    gru, input = tnl.GRU(2, 3).double(), torch.randn(4, 3, 2, dtype=torch.float64, requires_grad=True)
    reset = torch.eye(4, 3).bool()
    assert torch.autograd.gradgradcheck(lambda x: gru(x, lengths=[4, 2, 3], reset=reset)[0], [input])
