"""The contract check for LSTM backends."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ..recurrent.lstm import LSTMBackend, LSTMCall, LSTMResult
from ..recurrent.lstm.selection import named
from .lstm_case import Case, Trial, assert_agree

_TOLERANCE = {torch.float32: 5e-5, torch.float64: 1e-10}
_NAN, _INF = float("nan"), float("inf")


def check_lstm_backend(backend: LSTMBackend | type[LSTMBackend] | str, *, shapes: int = 20) -> None:
    """Check that a backend computes what `nn.LSTM` does, wherever it says that it supports the call.

    Outputs, final states and all gradients are compared on the CPU, and on CUDA if there is one: dense, with
    lengths, packed and with resets; with saturated gates, NaN, strided tensors, dropout, frozen weights, a
    repeated backward pass and two live graphs. Results must repeat bit for bit.

    Args:
        backend: An instance, its class, or the name of an installed backend.
        shapes: How many seeded random shapes to try, beside the fixed cases.

    Raises:
        AssertionError: At the first fault, naming the check, the case and the tensor that is wrong.
    """
    backend = named(backend) if isinstance(backend, str) else backend
    backend = backend() if isinstance(backend, type) else backend
    if not isinstance(backend, LSTMBackend) or not isinstance(getattr(backend, "name", None), str):
        raise AssertionError(f"{backend!r} must subclass LSTMBackend and have a name.")
    ran = False
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for check, case in _plan(shapes):
            case = replace(case, device=device)
            try:
                with _isolated(), contextlib.suppress(_Declined):
                    check(Trial(case, _Watched(backend)))
                    ran = True
            except Exception as error:
                failed = f"The LSTM backend {backend.name!r} fails '{check.__doc__}'"
                raise AssertionError(f"{failed} on {case}.\n{type(error).__name__}: {error}") from error
    if not ran:
        raise AssertionError(f"The LSTM backend {backend.name!r} supports none of the calls that were tried.")


def _plan(shapes: int) -> Iterator[tuple[Callable[[Trial], None], Case]]:
    kinds = [Case(), Case(ragged=True), Case(packed=True), Case(resets=0.3), Case(ragged=True, resets=0.3)]
    kinds += [Case(packed=True, resets=0.3), Case(bidirectional=True), Case(bidirectional=True, ragged=True)]
    for kind in kinds:
        for check in (_agrees, _saturates, _keeps_nan_in_place, _takes_strides, _repeats, _infers, _drops):
            yield check, kind
        for case in (replace(kind, proj_size=4), replace(kind, dtype=torch.float64)):
            yield _agrees, case
    draw = random.Random(0).randint
    for seed in range(shapes):
        case = replace(kinds[seed % len(kinds)], seed=seed, steps=draw(1, 12), lanes=draw(1, 17))
        case = replace(case, input_size=draw(1, 70), hidden_size=draw(1, 70), num_layers=draw(1, 3))
        yield _agrees, replace(case, bias=draw(0, 3) > 0)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Leave the caller's random state alone, and keep cuDNN from rounding float32 to ten bits."""
    devices = range(torch.cuda.device_count())
    with (
        torch.random.fork_rng(devices),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield


class _Declined(Exception):
    """The backend does not support the call, which is no fault."""


class _Watched(LSTMBackend):
    """Passes calls on, and checks what holds for every one of them."""

    def __init__(self, backend: LSTMBackend) -> None:
        self.name, self._backend = backend.name, backend

    def run(self, call: LSTMCall) -> LSTMResult:
        if self._backend.unsupported(call):
            raise _Declined
        arguments = {"input": call.input, "initial h": call.h, "initial c": call.c}
        before = {name: tensor.detach().clone() for name, tensor in arguments.items()}
        results = self._backend.run(call)
        assert_agree(arguments, before, 0)
        if any((result.dtype, result.device) != (call.input.dtype, call.input.device) for result in results):
            raise AssertionError("The results must have the input's dtype and device.")
        return results


def _agrees(trial: Trial) -> None:
    """agreement with nn.LSTM"""
    assert_agree(trial.actual(), trial.expected(), _TOLERANCE[trial.case.dtype])


def _saturates(trial: Trial) -> None:
    """saturated gates"""
    trial.input[::2] *= 1e6
    trial.input[1::2] *= 10
    trial.c[:, ::2] *= 1e4
    expected = trial.expected()
    actual = trial.actual()
    assert_agree({name: actual[name] for name in ("output", "final h", "final c")}, expected, 1e-4)
    # Large values multiply a saturated gate's slope, so it must be zero and not merely small.
    assert_agree(actual, expected, 1e-3)


def _keeps_nan_in_place(trial: Trial) -> None:
    """NaN spreads through its own sequence and no further"""
    trial.input[torch.arange(trial.case.steps)[:, None] >= trial.lengths] = _NAN
    trial.reset[0, 1] = bool(trial.case.resets)
    trial.h[:, trial.reset[0] & (trial.lengths > 0)] = _NAN
    trial.c[:, trial.reset[0] & (trial.lengths > 0)] = _INF
    _agrees(trial)
    with torch.no_grad():
        trial.input[0, ::2, 0] = _NAN
        trial.c[:, 3] = _INF
        results = dict(zip(("output", "final h", "final c"), trial.forward(), strict=True))
    assert_agree(results, trial.expected(), _TOLERANCE[trial.case.dtype])


def _takes_strides(trial: Trial) -> None:
    """tensors that are not contiguous"""
    trial.input = trial.input.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    trial.h = trial.h.repeat_interleave(2, 2)[:, :, ::2]
    trial.c = trial.c[:, :1].expand_as(trial.c)
    trial.seeds = [seed.transpose(1, 2).contiguous().transpose(1, 2) for seed in trial.seeds]
    _agrees(trial)


def _repeats(trial: Trial) -> None:
    """the same bits from a second call, a second backward pass and an older graph"""
    leaves = trial.leaves()
    results = trial.forward()
    first = {name: tensor.clone() for name, tensor in trial.actual().items()}
    trial.input, trial.c = trial.input.detach() + 1, trial.c.detach() + 1
    trial.actual()
    for _ in range(2):
        assert_agree(trial.differentiate(results, leaves), first, 0)


def _infers(trial: Trial) -> None:
    """inference, and gradients for only some arguments"""
    with torch.inference_mode():
        results = dict(zip(("output", "final h", "final c"), trial.forward(), strict=True))
    expected, leaves = trial.expected(), trial.leaves()
    assert_agree(results, expected, _TOLERANCE[trial.case.dtype])
    for wanted in ("input", "initial c", "weight_hh_l0", "bias_hh_l1"):
        for name, leaf in leaves.items():
            leaf.requires_grad_(name == wanted)
        actual = trial.differentiate(trial.forward(), {wanted: leaves[wanted]})
        assert_agree(actual, expected, _TOLERANCE[trial.case.dtype])


def _drops(trial: Trial) -> None:
    """dropout between layers"""
    trial.lstm.dropout = 0.5
    first, second = trial.forward(), trial.forward()
    if torch.equal(first[0], second[0]):
        raise AssertionError("Two calls in training mode gave the same output.")
    expected, rows = trial.expected(), 1 + trial.case.bidirectional
    assert_agree({"first layer's h": first[1][:rows]}, {"first layer's h": expected["final h"][:rows]}, 5e-5)
    if (first[0][expected["output"] != 0] == 0).any():
        raise AssertionError("The last layer's output was dropped.")
    with torch.no_grad():
        trial.lstm.eval()
        output = trial.forward()[0]
    assert_agree({"output": output}, expected, _TOLERANCE[trial.case.dtype])
