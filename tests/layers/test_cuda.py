"""What matters only on a GPU. Warnings are errors, so cuDNN's about scattered weights would fail these."""

import contextlib
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import tn_lightning as tnl

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def never_waiting():
    """Fail on a synchronisation that torch knows of, or if the host outlasts the work queued before."""
    torch.cuda._sleep(600_000_000)
    busy = torch.cuda.Event()
    busy.record()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["dense", "lengths", "packed", "first step", "reset", "both"])
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_training_call_never_waits_for_the_device(dtype, form, backend):
    lstm, input = tnl.LSTM(8, 16, 2, dropout=0.1, backend=backend).cuda(), torch.randn(6, 4, 8, device="cuda")
    state, lengths = tuple(torch.randn(2, 2, 4, 16, device="cuda")), torch.tensor([3, 6, 1, 2])
    options = {"lengths": lengths - 1} if form in ("lengths", "both") else {}
    if form in ("first step", "reset", "both"):
        options["reset"] = torch.eye(6, 4).bool() & (torch.arange(4) < (1 if form == "first step" else 4))
    if form == "packed":
        input = pack_padded_sequence(input, lengths, enforce_sorted=False)

    def step():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            output, (_, c) = lstm(input, state, **options)
        ((output.data if form == "packed" else output).sum() + c.sum()).backward()

    for _ in range(5):
        step()
    with never_waiting():
        step()
    assert lstm.weight_hh_l0.grad.isfinite().all()


def test_small_gradients_survive_bfloat16_autocast():
    lstm, input = tnl.LSTM(8, 16, backend="torch").cuda(), torch.randn(6, 4, 8, device="cuda")
    gradients = []
    for enabled in True, False:
        with torch.autocast("cuda", torch.bfloat16, enabled=enabled):
            output, _ = lstm(input)
        gradients.append(torch.autograd.grad(output.float().sum() * 1e-10, lstm.weight_hh_l0)[0] * 1e10)
    torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)
