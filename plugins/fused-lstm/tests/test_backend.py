"""Which calls the backend takes, and how it behaves inside torch."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tnl_fused_lstm import FusedBackend, release_memory
from tnl_fused_lstm.cpu import layer, memory, speed
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tn_lightning.recurrent.layers import ScanCall, selection
from tn_lightning.recurrent.lstm import LSTMCall, LSTMWeights
from tn_lightning.testing.backend_case import Case, Trial, assert_agree

X = torch.ones(5, 2, 3)
OPTIONS = {"lengths": [5, 3], "reset": torch.eye(5, 2).bool()}
LARGE = Case(40, 16, 32, 64, ragged=True, resets=0.1)


def test_auto_finds_the_plugin():
    lstm = tnl.LSTM(3, 4)
    lstm(X)
    assert lstm.last_backend == "fused"


@pytest.mark.parametrize(("steps", "ran"), [(1, "torch"), (20, "fused")])
def test_auto_leaves_a_single_step_of_a_gru_or_a_scan_to_torch(steps, ran):
    gru, input = tnl.GRU(3, 4), torch.ones(steps, 1, 3)
    gru(input)
    assert gru.last_backend == selection.choose("auto", ScanCall(input, input, input[0])).name == ran


@pytest.mark.parametrize(
    ("threads", "options", "ran"), [(1, {}, "torch"), (2, {}, "fused"), (1, OPTIONS, "fused")]
)
def test_auto_leaves_small_dense_inference_on_one_thread_to_torch(threads, options, ran):
    torch.set_num_threads(threads)
    lstm = tnl.LSTM(3, 4)
    with torch.no_grad():
        lstm(X, **options)
    assert lstm.last_backend == ran


@pytest.mark.parametrize("kind", [tnl.LSTM, tnl.GRU])
@pytest.mark.parametrize("amx", [False, True])
def test_autocast_gives_the_types_of_the_torch_backend(monkeypatch, kind, amx):
    monkeypatch.setattr(speed, "AMX", amx)
    module, input, results = kind(3, 4), torch.randn(20, 2, 3).bfloat16(), []
    with torch.autocast("cpu", torch.bfloat16):
        for module.backend in "torch", "auto":
            results.append(module(input, module(input)[1]))
    assert module.last_backend == ("fused" if layer.BFLOAT16 and not amx else "torch")
    assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("options", "call", "reason"),
    [
        ({"proj_size": 2}, lambda lstm: lstm(X), "no projections"),
        ({"dtype": torch.float64}, lambda lstm: lstm(X.double()), "float32"),
        ({"device": "meta"}, lambda lstm: lstm(X.to("meta")), "not on meta"),
        ({}, torch.autocast("cpu", torch.float16)(lambda lstm: lstm(X)), "only bfloat16 autocast"),
        ({}, lambda lstm: lstm(X, lengths=[0, 0]), "empty"),
        ({}, lambda lstm: lstm(X.as_subclass(type("Tagged", (torch.Tensor,), {}))), "plain tensors"),
    ],
)
def test_what_is_unsupported_goes_to_torch_or_gets_its_reason(options, call, reason):
    lstm = tnl.LSTM(3, 4, **options)
    call(lstm)
    assert lstm.last_backend == "torch"
    with pytest.raises(ValueError, match=reason):
        call(tnl.LSTM(3, 4, backend="fused", **options))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_traces_transforms_and_tangents_see_every_operator(backend):
    lstm, peer = tnl.LSTM(3, 4, backend=backend).requires_grad_(False), nn.LSTM(3, 4).double()
    peer.load_state_dict(lstm.state_dict())
    input, tangent = torch.randn(2, 5, 2, 3)
    expected = torch.autograd.functional.jvp(lambda x: peer(x)[0], input.double(), tangent.double())
    assert_close(torch.jit.trace(lstm, X)(input)[0], expected[0].float())
    assert_close(
        (torch.func.grad(lambda x: lstm(x)[0].sum())(input) * tangent).sum(), expected[1].sum().float()
    )
    with forward_ad.dual_level():
        output = lstm(forward_ad.make_dual(input, tangent))[0]
        assert_close(forward_ad.unpack_dual(output).tangent, expected[1].float())
    assert lstm.last_backend == "torch"


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "weight_ih_l1", "bias_hh_l1"])
def test_a_parameter_of_the_wrong_shape_is_refused(name):
    lstm = tnl.LSTM(3, 4, 2, backend="fused")
    setattr(lstm, name, nn.Parameter(getattr(lstm, name)[1:]))
    with pytest.raises(ValueError, match=name[:-3]):
        lstm(X)


def test_a_parameter_that_shrinks_before_backward_is_refused():
    lstm = tnl.LSTM(3, 4, backend="fused")
    output, _ = lstm(X)
    lstm.weight_hh_l0.data = torch.zeros(1)
    with pytest.raises(ValueError, match="shape"):
        output.sum().backward()


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": np.array([6, 1])},
        {"lengths": np.array([5, -1])},
        {"lengths": np.array([5])},
        {"lengths": np.array([0, 0])},
        {"input": X[:, 0]},
        {"input": X[:, 0], "lengths": np.array([5, 1])},
        {"input": X[:, 0], "lengths": np.array([1, 4])},
        {"input": X[:, :1]},
        {"input": X.half()},
        {"reset": np.ones((4, 2), bool)},
        {"c": torch.zeros(1, 1, 4)},
        {"bidirectional": True},
    ],
)
def test_a_call_made_by_hand_is_checked(changes):
    state, weights = torch.zeros(1, 2, 4), LSTMWeights(*nn.LSTM(3, 4).parameters())
    with pytest.raises(ValueError, match="The fused"):
        FusedBackend().run(dataclasses.replace(LSTMCall(X, state, state, [weights]), **changes))


@pytest.mark.parametrize(
    "changes", [{"a": X[1:]}, {"a": X.half()}, {"h": X[0, 1:]}, {"reset": np.ones((4, 2), bool)}]
)
def test_a_scan_made_by_hand_is_checked(changes):
    with pytest.raises(ValueError, match="The fused"):
        FusedBackend().run(dataclasses.replace(ScanCall(X, X, X[0]), **changes))


def test_second_derivatives_of_a_scan():
    leaves, results = [torch.rand_like(each).requires_grad_() for each in (X, X, X[0])], []
    for backend in "fused", "torch":
        h = tnl.scan(*leaves, reset=OPTIONS["reset"], backend=backend)
        slopes = torch.autograd.grad(h.square().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves))
    assert_close(*results)


def penalty(lstm, input):
    state = torch.ones(2, 2, 4, requires_grad=True)
    output, _ = lstm(input, (state, state) if isinstance(lstm, nn.LSTM) else state, **OPTIONS)
    slopes = torch.autograd.grad(output.square().sum(), [input, state], create_graph=True)
    return sum(slope.square().sum() for slope in slopes)


def compiled(lstm, input):
    def head(output):
        return output.sin().sum()

    return torch.compile(lambda x: head(lstm(x.tanh(), **OPTIONS)[0]), backend="aot_eager")(input)


def checkpointed(lstm, input):
    return checkpoint(lambda x: lstm(x, **OPTIONS)[0].sum(), input, use_reentrant=False)


def batched(lstm, input):
    return (
        torch.autograd.functional.jacobian(lambda x: lstm(x)[1][1], input, vectorize=True).sum()
        * lstm(input)[0].sum()
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Raised inside the compiler at any graph break.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")  # And when it is imported.
@pytest.mark.parametrize("loss", [penalty, compiled, checkpointed, batched])
@pytest.mark.parametrize("kind", [tnl.LSTM, tnl.GRU])
def test_other_uses_of_autograd_agree_with_the_torch_backend(loss, kind):
    lstm, input, results = kind(3, 4, 2), torch.randn(5, 2, 3, requires_grad=True), []
    for lstm.backend in "fused", "torch":
        results.append(torch.autograd.grad(loss(lstm, input), [input, *lstm.parameters()]))
    assert_close(*results)


def test_dropout_follows_the_seed_and_backward_uses_its_mask():
    lstm, input = tnl.LSTM(3, 8, 3, dropout=0.4, backend="fused"), torch.randn(5, 2, 3, requires_grad=True)

    def loss(x):
        torch.manual_seed(1)
        return lstm(x, **OPTIONS)[0].sum()

    slope = torch.autograd.grad(loss(input), input)[0]
    step = 0.02 * slope / slope.norm()
    assert_close((loss(input + step) - loss(input - step)) / 0.04, slope.norm(), rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [tnl.LSTM, tnl.GRU])
def test_a_reentrant_checkpoint_repeats_the_dropout_of_its_first_call(kind):
    torch.set_num_threads(1)
    module, calls = kind(3, 8, 2, dropout=0.4), []

    def run(input):
        output = module(input)[0]
        calls.append((module.last_backend, output.detach()))
        return output

    checkpoint(run, X.clone().requires_grad_(), use_reentrant=True).sum().backward()
    assert calls[0][0] == calls[1][0] and torch.equal(calls[0][1], calls[1][1])


def test_results_and_gradients_may_be_changed_in_place():
    trial = Trial(Case(1100, 16, 64, 64, 1), "fused")
    leaves = trial.leaves()
    output = trial.forward()[0]
    expected = torch.autograd.grad(output.relu().sum(), list(leaves.values()), retain_graph=True)
    output.relu_().sum().backward()
    assert_close([leaf.grad for leaf in leaves.values()], list(expected), rtol=0, atol=0)
    assert trial.layer.bias_ih_l0.grad.data_ptr() != trial.layer.bias_hh_l0.grad.data_ptr()


@pytest.mark.parametrize("threads", [1, 2])
def test_set_num_threads_is_obeyed(monkeypatch, threads):
    asked, launch = set(), layer.launch
    monkeypatch.setattr(layer, "launch", lambda job, count: asked.add(count) or launch(job, count))
    torch.set_num_threads(threads)
    Trial(LARGE, "fused").actual()
    assert asked == {threads}


def test_calls_from_several_python_threads():
    trials = [Trial(dataclasses.replace(LARGE, seed=seed), "fused") for seed in range(12)]
    with ThreadPoolExecutor(3) as pool:
        for trial, actual in zip(trials, list(pool.map(Trial.actual, trials)), strict=True):
            assert_agree(actual, trial.actual(), 1e-6)


def test_forked_workers_run_it_after_the_parent_has():
    trial = Trial(LARGE, "fused")
    expected = trial.actual()["output"]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    outputs = list(DataLoader(range(4), collate_fn=lambda _: trial.forward()[0].detach(), **options))
    assert_close(outputs, [expected] * 4)
    assert_close(trial.forward()[0], expected)


def test_buffers_are_reused_and_do_not_pile_up():
    release_memory()
    for steps in [*range(40, 400, 30), 50, 300]:
        Trial(dataclasses.replace(LARGE, steps=steps), "fused").actual()
    assert 0 < len(memory._free) + len(memory._returned) <= 4
    release_memory()
    first = memory.borrow(10**6).data_ptr()
    held = memory.borrow(10**6)
    assert held.data_ptr() == first != memory.borrow(10**6).data_ptr()
    release_memory()
    assert not memory._free and not memory._returned
