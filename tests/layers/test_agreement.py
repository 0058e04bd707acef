"""The "torch" backend against nn.LSTM and against the equations in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import tn_lightning as tnl
from tests.layers import numpy_cell
from tn_lightning.recurrent.layers import GRUCall, LSTMCall, packed, torch_backend
from tn_lightning.testing.backend_case import Case, Trial, assert_agree

on_each_device = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors]
)


@st.composite
def cases(draw):
    hidden, bidirectional = draw(st.integers(1, 9)), draw(st.booleans())
    return Case(
        steps=draw(st.integers(1, 8)),
        lanes=draw(st.integers(1, 5)),
        input_size=draw(st.integers(1, 5)),
        hidden_size=hidden,
        num_layers=draw(st.integers(1, 3)),
        bias=draw(st.booleans()),
        bidirectional=bidirectional,
        proj_size=draw(st.integers(0, hidden - 1)) * draw(st.booleans()),
        ragged=draw(st.booleans()),
        packed=draw(st.booleans()),
        resets=0 if bidirectional else draw(st.sampled_from([0, 0.1, 0.5, 1])),
        seed=draw(st.integers(0, 1000)),
        dtype=draw(st.sampled_from([torch.float32, torch.float64])),
    )


@on_each_device
@given(cases())
def test_results_and_every_gradient_match_the_numpy_cell(device, case):
    case.device = device
    trial = Trial(case, "torch")
    actual = {name: tensor.numpy(force=True) for name, tensor in trial.actual().items()}
    names = {name: name.removeprefix("initial ") for name in trial.leaves()}
    values = {names[name]: leaf.double().numpy(force=True) for name, leaf in trial.leaves().items()}
    seeds = [seed.numpy(force=True) for seed in trial.seeds]

    def run(values):
        directions = 1 + case.bidirectional
        return numpy_cell.run(
            values, case.num_layers, directions, trial.lengths.tolist(), trial.reset.numpy()
        )

    def loss(values):
        return sum((result * seed).sum() for result, seed in zip(run(values), seeds, strict=True))

    tolerance = 1e-4 if case.dtype == torch.float32 else 1e-10
    for name, expected in zip(["output", "final h", "final c"], run(values), strict=True):
        np.testing.assert_allclose(actual[name], expected.real, atol=tolerance)
    for name, key in names.items():
        direction = np.random.default_rng(0).normal(size=values[key].shape)
        expected = numpy_cell.slope(loss, values, key, direction)
        assert (actual[f"gradient of {name}"] * direction).sum() == pytest.approx(
            expected, tolerance, tolerance
        )


@on_each_device
@given(cases(), st.sampled_from(["batch", "unbatched", "packed", "sorted"]), st.booleans(), st.booleans())
def test_every_call_of_nn_lstm_gives_its_types_shapes_and_values(device, case, form, batch_first, with_state):
    case.device, case.packed = device, True
    trial = Trial(case, "torch")
    options = {"bias": case.bias, "bidirectional": case.bidirectional, "proj_size": case.proj_size}
    peer = nn.LSTM(case.input_size, case.hidden_size, case.num_layers, batch_first=batch_first, **options)
    peer.to(device, case.dtype).load_state_dict(trial.layer.state_dict())
    trial.layer.batch_first = batch_first
    trial.leaves()

    def results(lstm):
        input, state = trial.input.transpose(0, 1) if batch_first else trial.input, (trial.h, trial.c)
        if form == "unbatched":
            input, state = trial.input[:, 0], (trial.h[:, 0].contiguous(), trial.c[:, 0].contiguous())
        elif form != "batch":
            lengths = trial.lengths.sort(descending=True).values if form == "sorted" else trial.lengths
            input = pack_padded_sequence(trial.input, lengths, enforce_sorted=form == "sorted")
        output, (h, c) = lstm(input, state if with_state else None)
        assert type(output) is type(input)
        data = output.data if isinstance(output, PackedSequence) else output
        leaves = [trial.input, *lstm.parameters(), *([trial.h, trial.c] if with_state else [])]
        return output, h, c, torch.autograd.grad(data.sin().sum() + h.cos().sum() + c.sin().sum(), leaves)

    assert_close(results(trial.layer), results(peer), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"resets": 0.02}, {"bidirectional": True}, {"packed": True}])
def test_a_large_ragged_batch(device, options):
    case = Case(steps=90, lanes=40, hidden_size=130, ragged=True, device=device, **options)
    trial = Trial(case, "torch")
    assert_agree(trial.actual(), trial.expected(), 5e-5)


def test_the_packed_layout_of_a_gpu_keeps_the_contract_on_a_cpu():
    class Packed(torch_backend.TorchBackend):
        calls = LSTMCall, GRUCall

        def unsupported(self, call):
            return None if (call.positions() >= 0).any() else "there is no position"

        def run(self, call):
            return packed.run_packed(call)

    tnl.testing.check_backend(Packed, shapes=8)


def test_dense_dropout_draws_the_masks_of_nn_lstm():
    ours, peer = tnl.LSTM(3, 4, 3, dropout=0.5, backend="torch"), nn.LSTM(3, 4, 3, dropout=0.5)
    peer.load_state_dict(ours.state_dict())
    input, outputs = torch.randn(5, 2, 3), []
    for lstm in ours, peer:
        torch.manual_seed(1)
        outputs.append(lstm(input)[0])
    assert torch.equal(*outputs)


def test_second_derivatives_with_lengths_and_reset():
    lstm = tnl.LSTM(2, 3, backend="torch").double()
    input, reset = torch.randn(4, 3, 2, dtype=torch.float64, requires_grad=True), torch.eye(4, 3).bool()
    assert torch.autograd.gradgradcheck(lambda x: lstm(x, lengths=[4, 2, 3], reset=reset)[0], [input])
