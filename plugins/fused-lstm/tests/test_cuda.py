"""The GPU kernels, at sizes that take many programs. The contract check covers the small ones."""

import pytest
import torch
from tnl_fused_lstm import FusedBackend

import tn_lightning as tnl
from tn_lightning.testing.backend_case import Case, Trial, assert_agree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = [
    Case(40, 33, 20, 200, resets=0.05, device="cuda"),
    Case(20, 70, 9, 500, 1, packed=True, resets=0.1, device="cuda"),
    Case(30, 17, 12, 144, ragged=True, bidirectional=True, bias=False, device="cuda"),
    Case(32, 5, 8, 1024, 1, device="cuda"),
]


@pytest.mark.parametrize("case", CASES)
def test_agreement_in_each_precision(case):
    trial = Trial(case, FusedBackend())
    expected = trial.expected()
    for tf32, tolerance in (False, 5e-5), (True, 5e-3):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            assert_agree(trial.actual(), expected, tolerance)
    for dtype, tolerance in (torch.float16, 5e-3), (torch.bfloat16, 4e-2):
        with torch.autocast("cuda", dtype):
            results = trial.forward()
        assert {result.dtype for result in results} == {dtype}
        assert_agree(trial.differentiate(results, trial.leaves()), expected, tolerance)


def test_bits_repeat_while_another_stream_is_busy():
    trial, other = Trial(CASES[0], FusedBackend()), torch.cuda.Stream()
    first, square = trial.actual(), torch.randn(2048, 2048, device="cuda")
    for _ in range(30):
        with torch.cuda.stream(other):
            for _ in range(10):
                square @ square
        assert_agree(trial.actual(), first, 0)
    torch.cuda.synchronize()


def test_a_state_too_large_is_refused():
    with pytest.raises(ValueError, match="too large"):
        tnl.LSTM(3, 256, backend=FusedBackend()).cuda()(torch.zeros(20, 5000, 3, device="cuda"))


@pytest.mark.parametrize(("wanted", "ran"), [("auto", "torch"), ("fused", "fused")])
def test_short_dense_input_is_left_to_cudnn_unless_fused_is_asked_for(wanted, ran):
    lstm = tnl.LSTM(3, 256, backend=wanted).cuda()
    lstm(torch.zeros(1, 2, 3, device="cuda"))
    assert lstm.last_backend == ran
