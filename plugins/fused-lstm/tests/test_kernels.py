"""The CPU kernels against nn.LSTM, however threads share them."""

import math
import random

import pytest
import torch
from tnl_fused_lstm import FusedBackend
from tnl_fused_lstm.cpu import layer, teams

import tn_lightning as tnl
from tn_lightning.testing.backend_case import Case, Trial, assert_agree
from tn_lightning.testing.lstm_backend import check_lstm_backend


def use_team(monkeypatch, threads, groups):
    torch.set_num_threads(threads)
    monkeypatch.setattr(layer, "share_out", lambda _, steps, lanes, *sizes: (threads, min(groups, lanes)))


@pytest.fixture
def guarded(monkeypatch):
    """Fill every buffer with NaN, so that a read of what was never written shows, and fence it."""
    buffers = []

    def borrow(size):
        buffers.append(torch.full([size + 2048], math.nan))
        return torch.from_numpy(buffers[-1].numpy()[1024:-1024])

    monkeypatch.setattr(layer, "borrow", borrow)
    monkeypatch.setattr(layer, "fresh", lambda like, shape: borrow(math.prod(shape)).view(shape).detach())
    yield
    assert buffers and all(buffer[:1024].isnan().all() and buffer[-1024:].isnan().all() for buffer in buffers)


def test_the_contract():
    check_lstm_backend(FusedBackend, shapes=40)


def test_the_contract_with_threads_in_groups_of_two_and_one(monkeypatch, guarded):
    use_team(monkeypatch, 3, 2)
    check_lstm_backend(FusedBackend)


@pytest.mark.parametrize("seed", range(24))
def test_shapes_of_several_blocks_slabs_and_panels(monkeypatch, guarded, seed):
    draw = random.Random(seed)
    use_team(monkeypatch, *[(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (1, 3)][seed % 6])
    steps, lanes = draw.choice([(1, 400), (2, 450), (500, 2), (40, 31), (1, 1), (9, 70)])
    inputs, hidden = draw.choice([(1, 1), (300, 17), (5, 67), (33, 130), (64, 32), (7, 270)])
    options = draw.choice([{}, {"resets": 0.05}, {"bidirectional": True}])
    options |= draw.choice([{}, {"ragged": lanes > 1}, {"packed": True}])
    trial = Trial(
        Case(steps, lanes, inputs, hidden, draw.randint(1, 2), seed=seed, **options), FusedBackend()
    )
    with torch.no_grad():
        inferred = dict(zip(["output", "final h", "final c"], trial.forward(), strict=True))
    actual, trial.layer.backend = trial.actual(), "torch"
    assert_agree(inferred, actual, 0)
    assert_agree(actual, trial.actual(), 5e-5)


def test_bits_do_not_depend_on_the_threads_in_a_group(monkeypatch):
    results = []
    for threads in 1, 2, 3:
        use_team(monkeypatch, threads, 1)
        results.append(Trial(Case(60, 13, 40, 100, ragged=True, resets=0.1), FusedBackend()).actual())
        assert_agree(results[-1], results[0], 0)


def test_gates_are_accurate_to_float32_relative_to_their_own_size():
    lstm = tnl.LSTM(4, 1, bias=False, backend=FusedBackend()).requires_grad_(False)
    lstm.weight_ih_l0.copy_(torch.eye(4))
    sums = torch.logspace(-20, 1.5, 5000)
    sums = torch.cat([sums, -sums])
    for gate, function in (0, torch.sigmoid), (2, torch.tanh):
        input = torch.full([1, len(sums), 4], 100.0)
        input[0, :, gate] = sums
        c = lstm(input)[1][1].flatten()
        torch.testing.assert_close(c.double(), function(sums.double()), rtol=5e-7, atol=0)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_a_team_never_outgrows_the_threads_or_the_lanes(threads):
    for lanes, hidden in (1, 2000), (3, 64), (500, 64), (20, 650):
        used, groups = teams.share_out(threads, 50, lanes, 50 * lanes, hidden, hidden)
        assert 1 <= groups <= min(used, lanes) and used <= threads
        assert used > 1 or threads == 1
