"""Small inputs that other LSTMs get wrong."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import tn_lightning as tnl
from tn_lightning.recurrent.layers.packed import Layout
from tn_lightning.recurrent.lstm import LSTMCall

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def lstm(device):
    return tnl.LSTM(3, 4, 2, backend="torch").to(device)


def alone(lstm, input, state=None):
    peer = nn.LSTM(3, 4, 2).to(input.device)
    peer.load_state_dict(lstm.state_dict())
    return peer(input, state and tuple(part.contiguous() for part in state))


def test_lengths_5_3_1_are_laid_out_in_packed_order():
    state = torch.zeros(1, 3, 1)
    layout = Layout(LSTMCall(torch.zeros(5, 3, 1), state, state, [], lengths=np.array([5, 3, 1])))
    assert " ".join(f"{'ABC'[row % 3]}{row // 3}" for row in layout.source) == "A0 B0 C0 A1 B1 A2 B2 A3 A4"
    assert layout.batch_sizes.tolist() == [3, 2, 2, 1, 1]
    positions = LSTMCall(torch.zeros(9, 1), state, state, [], lengths=np.array([5, 3, 1])).positions()
    assert [*positions[:, 0], positions.max() + 1] == [0, 3, 5, 7, 8, 9]
    assert ((positions >= 0).sum(), positions.size) == (9, 15)


def test_one_sgd_step_moves_the_sum_of_the_biases_by_twice_rate_times_gradient(lstm, device):
    before = (lstm.bias_ih_l0 + lstm.bias_hh_l0).detach()
    lstm(torch.randn(5, 2, 3, device=device), lengths=[5, 2])[0].sum().backward()
    torch.optim.SGD(lstm.parameters(), lr=0.1).step()
    assert lstm.bias_ih_l0.grad.abs().max() > 0.01
    assert_close(lstm.bias_ih_l0 + lstm.bias_hh_l0, before - 2 * 0.1 * lstm.bias_ih_l0.grad)


@pytest.mark.parametrize("chunk", [2, 3, 5])
def test_lengths_5_2_2_in_two_lanes_run_as_if_alone_and_no_gradient_crosses(lstm, device, chunk):
    a, b, c = (torch.randn(length, 3, device=device, requires_grad=True) for length in (5, 2, 2))
    lanes = torch.stack([a, torch.cat([b, c, a.new_zeros(1, 3)])], 1)
    reset = torch.tensor([[1, 1], [0, 0], [0, 1], [0, 0], [0, 0]]).bool()
    state, outputs = None, []
    for input, mask in zip(lanes.split(chunk), reset.split(chunk), strict=True):
        output, state = lstm(input, state, reset=mask)
        outputs.append(output)
    output = torch.cat(outputs)
    assert_close([output[:, 0], output[:2, 1], output[2:4, 1]], [alone(lstm, x)[0] for x in (a, b, c)])
    output[2:4, 1].sum().backward()
    assert c.grad.all() and not b.grad.any() and not a.grad.any()


@pytest.mark.parametrize("padding", [0, 99, NAN, INF])
def test_unsorted_lengths_with_a_state_for_each_row(lstm, device, padding):
    input, (h, c), lengths = (
        torch.randn(3, 3, 3, device=device),
        torch.randn(2, 2, 3, 4, device=device),
        [1, 3, 2],
    )
    input[1:, 0] = input[2:, 2] = padding
    output, state = lstm(input.requires_grad_(), (h, c), lengths=torch.tensor(lengths))
    for row, length in enumerate(lengths):
        actual = output[:length, row], (state[0][:, row], state[1][:, row])
        assert_close(actual, alone(lstm, input[:length, row], (h[:, row], c[:, row])))
        assert not output[length:, row].any()
    (output.sum() + state[1].sum()).backward()
    assert all(leaf.grad.isfinite().all() for leaf in (input, *lstm.parameters()))


@pytest.mark.parametrize("lengths", [[3, 0, 1], [0, 0, 0]])
def test_an_empty_row_keeps_its_state_and_adds_no_loss(lstm, device, lengths):
    input = torch.randn(3, 3, 3, device=device, requires_grad=True)
    h, c = torch.randn(2, 2, 3, 4, device=device)
    output, state = lstm(input, (h, c), lengths=lengths, reset=torch.ones(3, 3).bool())
    assert torch.equal(state[0][:, 1], h[:, 1]) and torch.equal(state[1][:, 1], c[:, 1])
    output[:, 1].sum().backward()
    assert not output[:, 1].any() and not any(leaf.grad.any() for leaf in (input, *lstm.parameters()))


@pytest.mark.parametrize("poison", [NAN, INF, -INF, 3e38])
@pytest.mark.parametrize("where", ["input", "h", "c"])
def test_nothing_leaks_past_a_reset(lstm, device, poison, where):
    values = {name: torch.randn(2, 2, 4, device=device) for name in "hc"}
    values["input"] = input = torch.randn(6, 2, 3, device=device)
    values[where][0, 0] = poison
    reset = torch.zeros(6, 2).bool()
    reset[3, 0] = True
    output, (h, c) = lstm(input.requires_grad_(), (values["h"], values["c"]), reset=reset)
    tail = input[3:, 0].detach().requires_grad_()
    expected = alone(lstm, tail)
    assert_close((output[3:, 0], (h[:, 0], c[:, 0])), expected)
    assert output[:, 1].isfinite().all()
    (output[3:, 0].sum() + expected[0].sum()).backward()
    assert_close(input.grad[3:, 0], tail.grad)


def operators(call):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        call()
    return [event.name for event in recording.events()]


def test_a_false_reset_and_full_lengths_add_no_work():
    lstm, input, reset = tnl.LSTM(3, 4, 2, backend="torch"), torch.randn(5, 2, 3), torch.zeros(5, 2).bool()
    plain, masked = (
        operators(lambda: lstm(input)),
        operators(lambda: lstm(input, reset=reset, lengths=[5, 5])),
    )
    assert masked[masked.index("aten::lstm") :] == plain[plain.index("aten::lstm") :]
    assert masked.count("aten::lstm") == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_ragged_and_reset_input_stays_on_the_dense_kernel():
    lstm, input = tnl.LSTM(3, 4, backend="torch"), torch.randn(5, 2, 3)
    for call in (
        lambda: lstm(input, lengths=[2, 5]),
        lambda: lstm(input, reset=torch.eye(5, 2).bool()),
        lambda: lstm(pack_sequence([input[:, 0], input[:2, 1]])),
    ):
        assert operators(call).count("aten::mkldnn_rnn_layer") == 1


def test_the_number_of_lanes_may_change_between_calls(lstm, device):
    input, state = torch.randn(12, 4, 3, device=device), None
    for start, lanes in (0, 4), (4, 3), (8, 1):
        state = state and tuple(part[:, :lanes] for part in state)
        output, state = lstm(input[start : start + 4, :lanes], state, reset=torch.zeros(4, lanes).bool())
    assert_close(output[:, 0], alone(lstm, input[:, 0])[0][8:])
