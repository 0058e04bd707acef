"""`scan` against a plain loop."""

import pytest
import torch
from torch.testing import assert_close

import tn_lightning as tnl
from tn_lightning.recurrent.layers import selection

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True, params=["with plugins", "without"])
def _backends(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(selection, "preferred", list)


def loop(a, b, state, reset):
    (a, b), lanes = torch.broadcast_tensors(a, b), []
    for lane, h in enumerate(state):
        steps = [
            h := y if fresh else x * h + y
            for x, y, fresh in zip(a[:, lane], b[:, lane], reset[:, lane], strict=True)
        ]
        lanes.append(torch.stack(steps))
    return torch.stack(lanes, 1)


def with_gradients(h, leaves, seed):
    return h, *torch.autograd.grad(h, leaves, seed, materialize_grads=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 3), (18, 2, 3, 2), (19, 1, 1), (131, 3, 2), (20, 2, 1100)])
@pytest.mark.parametrize("shared", [False, True])
def test_results_and_gradients_match_a_loop(device, dtype, shape, shared):
    a, b, state, seed = (
        torch.randn(each, dtype=dtype, device=device)
        for each in (shape[2:] if shared else shape, shape, shape[1:], shape)
    )
    leaves = [each.requires_grad_() for each in (a / (1 + a.abs()), b, state)]
    reset = torch.rand(shape[:2]) < 0.15
    actual = with_gradients(tnl.scan(*leaves, reset=reset), leaves, seed)
    assert_close(actual, with_gradients(loop(*leaves, reset), leaves, seed), atol=1e-4, rtol=1e-4)


def test_a_known_gradient():
    a = torch.tensor(0.5, requires_grad=True)
    h = tnl.scan(a, torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
    assert h.flatten().tolist() == [1, 2.5, 4.25, 6.125]
    assert torch.autograd.grad(h[-1] ** 2 / 2, a)[0] == 35.21875


@pytest.mark.parametrize("poison", [NAN, INF, 3e38])
@pytest.mark.parametrize("where", range(3))
@pytest.mark.parametrize("steps", [7, 50])
def test_nothing_crosses_a_reset_or_comes_back_from_padding(poison, where, steps):
    clean = [torch.rand(steps, 2, 3) + 0.3, torch.randn(steps, 2, 3), torch.randn(2, 3)]
    dirty, reset = [each.clone() for each in clean], torch.zeros(steps, 2).bool()
    dirty[where][(0, 0) if where < 2 else 0] = poison
    dirty[0][3, 0] = dirty[0][-1] = dirty[1][-1] = poison
    reset[3, 0] = True
    results = []
    for function, leaves in (tnl.scan, dirty), (loop, clean):
        h = function(*(each.requires_grad_() for each in leaves), reset=reset)[3:-1]
        results.append(with_gradients(h, leaves, torch.ones_like(h)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_nan_gradient_stays_in_its_own_sequence():
    a, b = (torch.rand(30, 1, requires_grad=True) for _ in range(2))
    reset, seed = torch.arange(30)[:, None] == 20, torch.ones(30, 1)
    seed[25] = NAN
    _, *gradients = with_gradients(tnl.scan(a, b, reset=reset), [a, b], seed)
    assert all(each[:20].isfinite().all() and each[21:26].isnan().all() for each in gradients)


def test_factors_whose_product_overflows():
    b = torch.zeros(200, 1)
    b[-2:] = 1
    assert tnl.scan(torch.full((200, 1), 1e10), b)[-3:].flatten().tolist() == [0, 1, 1e10]


def test_half_precision_is_summed_in_single_precision():
    ones = torch.ones(1024, 1, dtype=torch.bfloat16)
    h = tnl.scan(ones, ones)
    assert (h.dtype, h[-1].item()) == (torch.bfloat16, 1024)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(tnl.scan(ones, ones).flatten(), torch.arange(1.0, 1025))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # Raised inside torch by forward mode.
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_second_and_forward_derivatives(dtype):
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 2), (4, 2), (2,))]
    leaves[0].data[2, 0] = 0

    def function(*leaves):
        return tnl.scan(*leaves, reset=torch.eye(4, 2).bool())

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": torch.ones(3), "b": torch.ones(3)}, ValueError, r"\(T, B, ...\)"),
        ({"a": torch.ones(1), "b": torch.ones(0, 2)}, ValueError, "at least one step"),
        ({"a": torch.tensor(1), "b": torch.ones(3, 2).long()}, TypeError, "real or complex"),
        ({"state": torch.ones(1, 2, 4)}, ValueError, r"state of shape \(2, 4\)"),
        ({"reset": torch.ones(2, 3).bool()}, ValueError, r"needs \(3, 2\)"),
        ({"reset": torch.ones(3, 2)}, TypeError, "bool"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        tnl.scan(**{"a": torch.ones(3, 2, 4), "b": torch.ones(3, 2, 4)} | arguments)
