"""The contract check for the backends of `LSTM`, `GRU` and `scan`."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..recurrent.layers import Backend, GRUCall, LSTMCall, ScanCall
from ..recurrent.layers.calls import Call
from ..recurrent.layers.selection import named
from .backend_case import Case, Trial, assert_agree

_TOLERANCE = {torch.float32: 5e-5, torch.complex64: 5e-5, torch.float64: 1e-10}
_NAN, _INF = float("nan"), float("inf")
_PLAIN = {LSTMCall: Case(), GRUCall: Case(layer="gru"), ScanCall: Case(layer="scan")}


def check_backend(backend: Backend | type[Backend] | str, *, shapes: int = 20) -> None:
    """Check that a backend computes what `nn.LSTM`, `nn.GRU` or a plain loop does, on each call it supports.

    Outputs, final states and all gradients are compared on the CPU, and on CUDA if there is one: dense, with
    lengths, packed and with resets; with saturated gates, NaN, strided tensors, dropout, frozen weights, a
    repeated backward pass and two live graphs. Results must repeat bit for bit.

    Args:
        backend: An instance, its class, or the name of an installed backend.
        shapes: How many seeded random shapes to try for each kind of call, beside the fixed cases.

    Raises:
        AssertionError: At the first fault, naming the check, the case and the tensor that is wrong.
    """
    backend = named(backend) if isinstance(backend, str) else backend
    backend = backend() if isinstance(backend, type) else backend
    if not isinstance(backend, Backend) or not isinstance(getattr(backend, "name", None), str):
        raise AssertionError(f"{backend!r} must subclass LSTMBackend and have a name.")
    for kind in backend.calls:
        if not sum(_passes(backend, check, case) for check, case in _plan(_PLAIN[kind], shapes)):
            raise AssertionError(f"The backend {backend.name!r} supports none of the {kind.__name__}s tried.")


def _passes(backend: Backend, check: Callable[[Trial], None], case: Case) -> bool:
    """Run one check, and return False if the backend declines its call."""
    try:
        with _isolated():
            check(Trial(case, _Watched(backend)))
    except _Declined:
        return False
    except Exception as error:
        failed = f"The backend {backend.name!r} fails '{check.__doc__}'"
        raise AssertionError(f"{failed} on {case}.\n{type(error).__name__}: {error}") from error
    return True


def _plan(plain: Case, shapes: int) -> Iterator[tuple[Callable[[Trial], None], Case]]:
    checks = [_agrees, _saturates, _keeps_nan_in_place, _takes_strides, _repeats, _infers]
    forms: list[dict] = [{}, {"resets": 0.3}]
    variants: list[dict] = [{"dtype": torch.float64}]
    if plain.layer == "scan":
        variants += [{"dtype": torch.complex64}, {"steps": 203}]
    else:
        checks += [_drops]
        forms += [form | {way: True} for way in ("ragged", "packed") for form in forms]
        forms += [{"bidirectional": True}, {"bidirectional": True, "ragged": True}]
        variants += [{"proj_size": 4}] if plain.layer == "lstm" else []
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        cases, draw = [replace(plain, device=device, **form) for form in forms], random.Random(0).randint
        for case in cases:
            yield from ((check, case) for check in checks)
            yield from ((_agrees, replace(case, **variant)) for variant in variants)
        for seed in range(shapes):
            case = replace(cases[seed % len(cases)], seed=seed, steps=draw(1, 12), lanes=draw(1, 17))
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


class _Watched(Backend[Call]):
    """Passes calls on, and checks what holds for every one of them."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.calls, self._backend = backend.name, backend.calls, backend

    def run(self, call: Call) -> tuple[Tensor, ...] | Tensor:
        if self._backend.unsupported(call):
            raise _Declined
        labels = {"h": "initial h", "c": "initial c"}
        arguments = {labels.get(name, name): x for name, x in vars(call).items() if isinstance(x, Tensor)}
        before = {name: tensor.detach().clone() for name, tensor in arguments.items()}
        result = self._backend.run(call)
        assert_agree(arguments, before, 0)
        for each in [result] if isinstance(result, Tensor) else result:
            if (each.dtype, each.device) != (call.h.dtype, call.h.device):
                raise AssertionError("The results must have the input's dtype and device.")
        return result


def _agrees(trial: Trial) -> None:
    """agreement with the reference"""
    assert_agree(trial.actual(), trial.expected(), _TOLERANCE[trial.case.dtype])


def _saturates(trial: Trial) -> None:
    """saturated gates"""
    trial.input[::2] *= 1e6
    trial.input[1::2] *= 10
    trial.c[:, ::2] *= 1e4
    expected = trial.expected()
    assert_agree(trial.named(trial.forward()), expected, 1e-4)
    # Large values multiply a saturated gate's slope, so it must be zero and not merely small.
    assert_agree(trial.actual(), expected, 1e-3)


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
        results = trial.named(trial.forward())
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
    trial.input, trial.h, trial.c = (each.detach() + 1 for each in (trial.input, trial.h, trial.c))
    trial.actual()
    for _ in range(2):
        assert_agree(trial.differentiate(results, leaves), first, 0)


def _infers(trial: Trial) -> None:
    """inference, and gradients for only some arguments"""
    with torch.inference_mode():
        results = trial.named(trial.forward())
    expected, leaves = trial.expected(), trial.leaves()
    assert_agree(results, expected, _TOLERANCE[trial.case.dtype])
    for wanted in sorted(leaves.keys() & {"input", "initial h", "initial c", "weight_hh_l0", "bias_hh_l1"}):
        for name, leaf in leaves.items():
            leaf.requires_grad_(name == wanted)
        actual = trial.differentiate(trial.forward(), {wanted: leaves[wanted]})
        assert_agree(actual, expected, _TOLERANCE[trial.case.dtype])


def _drops(trial: Trial) -> None:
    """dropout between layers"""
    trial.layer.dropout = 0.5  # type: ignore[assignment]
    first, second = trial.forward(), trial.forward()
    if torch.equal(first[0], second[0]):
        raise AssertionError("Two calls in training mode gave the same output.")
    expected, rows = trial.expected(), 1 + trial.case.bidirectional
    assert_agree({"first layer's h": first[1][:rows]}, {"first layer's h": expected["final h"][:rows]}, 5e-5)
    if (first[0][expected["output"] != 0] == 0).any():
        raise AssertionError("The last layer's output was dropped.")
    with torch.no_grad():
        trial.layer.eval()
        output = trial.forward()[0]
    assert_agree({"output": output}, expected, _TOLERANCE[trial.case.dtype])
