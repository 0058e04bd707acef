"""The CPU kernels against torch's, however threads share them."""

import math
import random

import pytest
import torch
from tnl_fused_lstm import FusedBackend
from tnl_fused_lstm.cpu import layer, scan, teams
from tnl_fused_lstm.cpu.kernels.machine import BFLOAT16

import tn_lightning as tnl
from tn_lightning.testing import check_backend
from tn_lightning.testing.backend_case import Case, Trial, assert_agree

needs_bfloat16 = pytest.mark.skipif(not BFLOAT16, reason="needs AVX-512 BF16")


def use_team(monkeypatch, threads, groups):
    torch.set_num_threads(threads)
    monkeypatch.setattr(layer, "share_out", lambda _, steps, lanes, *sizes: (threads, min(groups, lanes)))
    monkeypatch.setattr(scan, "_VALUES_PER_THREAD", 1)


@pytest.fixture
def guarded(monkeypatch):
    """Fill every buffer with NaN, so that a read of what was never written shows, and fence it."""
    buffers = []

    def borrow(size):
        buffers.append(torch.full([size + 2048], math.nan))
        return torch.from_numpy(buffers[-1].numpy()[1024:-1024])

    monkeypatch.setattr(layer, "borrow", borrow)
    for module in layer, scan:
        monkeypatch.setattr(
            module, "fresh", lambda like, shape: borrow(math.prod(shape)).view(shape).detach()
        )
    yield
    assert buffers and all(buffer[:1024].isnan().all() and buffer[-1024:].isnan().all() for buffer in buffers)


def test_the_contract():
    check_backend(FusedBackend, shapes=24)


def test_the_contract_with_threads_in_groups_of_two_and_one(monkeypatch, guarded):
    use_team(monkeypatch, 3, 2)
    check_backend(FusedBackend, shapes=8)


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=needs_bfloat16)])
@pytest.mark.parametrize("seed", range(24))
def test_shapes_of_several_blocks_slabs_and_panels(monkeypatch, guarded, seed, autocast):
    draw, cell = random.Random(seed + 100 * autocast), ["lstm", "gru"][seed // 6 % 2]
    use_team(monkeypatch, *[(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (1, 3)][seed % 6])
    steps, lanes = draw.choice([(1, 400), (2, 550), (200, 3), (40, 31), (1, 1), (9, 70)])
    inputs, hidden = draw.choice([(1, 1), (531, 17), (5, 67), (33, 130), (64, 32), (7, 271)])
    options = draw.choice([{}, {"resets": 0.05}, {"bidirectional": True}, {"bias": False}])
    options |= draw.choice([{}, {"ragged": lanes > 1}, {"packed": True}])
    case = Case(steps, lanes, inputs, hidden, draw.randint(1, 2), seed=seed, layer=cell, **options)
    trial = Trial(case, FusedBackend())
    trial.input[torch.arange(steps)[:, None] >= trial.lengths] = math.nan
    leaves = trial.leaves()
    with torch.autocast("cpu", enabled=autocast):
        results = trial.forward()
        with torch.no_grad():
            assert_agree(trial.named(trial.forward()), trial.named(results), 0)
    actual, trial.layer.backend = trial.differentiate(results, leaves), "torch"
    assert_agree(actual, trial.actual(), 2e-2 if autocast else 5e-5)


@pytest.mark.parametrize("cell", ["lstm", "gru", "scan"])
def test_bits_do_not_depend_on_the_threads_in_a_group(monkeypatch, cell):
    results = []
    for threads in 1, 2, 3:
        use_team(monkeypatch, threads, 1)
        case = Case(60, 13, 40, 100, ragged=cell != "scan", resets=0.1, layer=cell)
        results.append(Trial(case, FusedBackend()).actual())
        assert_agree(results[-1], results[0], 0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("resets", [0, 0.2])
@pytest.mark.parametrize(
    ("factors", "terms"),
    [
        ((9, 2, 70), (9, 2, 70)),
        ((9, 40), (9, 40)),
        ((37,), (9, 5, 37)),
        ((), (9, 1, 50)),
        ((9, 4, 3, 1), (9, 4, 1, 7)),
        ((9, 1, 20), (1, 6, 20)),
    ],
)
def test_a_scan_of_broadcast_tensors(monkeypatch, guarded, threads, resets, factors, terms):
    use_team(monkeypatch, threads, 1)
    shape = torch.broadcast_shapes(factors, terms)
    leaves = [torch.randn(each).tanh().requires_grad_() for each in (factors, terms, shape[1:])]
    reset, results = torch.rand(shape[:2]) < resets, []
    for backend in "fused", "torch":
        h = tnl.scan(*leaves, reset=reset, backend=backend)
        results.append([h, *torch.autograd.grad(h.sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@needs_bfloat16
def test_bfloat16_rounds_the_factors_and_not_the_sums_or_the_state():
    lstm = tnl.LSTM(1, 1, backend="fused").requires_grad_(False)
    lstm.weight_hh_l0.zero_(), lstm.bias_hh_l0.zero_()
    lstm.weight_ih_l0.copy_(torch.tensor([[0], [0], [1], [0]]))
    lstm.bias_ih_l0.copy_(torch.tensor([50, 50, -1 + 2**-12, 50]))
    # The input rounds to 1, so each step adds 2^-12 to c. In bfloat16 that would stop at 1/16.
    with torch.autocast("cpu", torch.bfloat16):
        output, (h, c) = lstm(torch.full([2048, 1, 1], 1 + 2**-10))
    assert output.dtype == h.dtype == c.dtype == torch.bfloat16
    assert c.item() == 0.5


@needs_bfloat16
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_nan_does_not_cross_a_reset_in_bfloat16(cell):
    trial = Trial(Case(resets=0.3, layer=cell), "fused")
    trial.input[0, ::2], trial.h[:, 1] = math.nan, math.nan
    with torch.autocast("cpu", torch.bfloat16):
        results = trial.named(trial.forward())
    assert results["output"].isfinite().any()
    assert_agree(results, trial.expected(), 2e-2)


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
