"""LSTM as a module: its arguments, its errors, and the tools of torch that work on nn.LSTM."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tn_lightning as tnl
from tn_lightning.testing.backend_case import Case, Trial, assert_agree

X, H = torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
RESET = torch.eye(5, 2).bool()


def test_the_same_seed_gives_the_parameters_of_nn_lstm():
    modules = []
    for kind in tnl.LSTM, nn.LSTM:
        torch.manual_seed(0)
        modules.append(kind(3, 4, 2, True, True, 0.1, True, 2))
    assert isinstance(modules[0], nn.LSTM) and repr(modules[0]) == repr(modules[1])
    assert list(modules[0].state_dict()) == list(modules[1].state_dict())
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": X[0, 0]}, ValueError, "2D or 3D"),
        ({"input": X[:0]}, RuntimeError, "at least one step"),
        ({"input": X[..., :2]}, RuntimeError, "input_size = 3 .* 2 features"),
        ({"input": X.double()}, ValueError, "input is torch.float64"),
        ({"input": X.to("meta")}, RuntimeError, "input is on meta"),
        ({"hx": H}, TypeError, r"pair \(h, c\)"),
        ({"hx": (H, H[:, :1])}, RuntimeError, r"\(1, 2, 4\).*\(1, 1, 4\)"),
        ({"hx": (H, H.double())}, ValueError, "state c is torch.float64"),
        ({"input": X[:, 0], "hx": (H, H)}, RuntimeError, r"\(1, 4\)"),
        ({"lengths": [5]}, ValueError, "one length for each row"),
        ({"lengths": [5, 6]}, ValueError, "from 5 to 6"),
        ({"lengths": [-1, 2]}, ValueError, "from -1 to 2"),
        ({"lengths": torch.tensor([1.5, 2])}, TypeError, "integers"),
        ({"reset": RESET.T}, ValueError, r"\(2, 5\) but this input needs \(5, 2\)"),
        ({"reset": RESET.long()}, TypeError, "bool"),
        ({"input": pack_sequence([X[0]]), "lengths": [2]}, ValueError, "own lengths"),
        ({"input": pack_sequence([X[0]]), "hx": (H, H)}, RuntimeError, r"\(1, 1, 4\)"),
        ({"input": PackedSequence(X[0], torch.tensor([2, 2]))}, ValueError, "2 rows of data"),
        ({"input": PackedSequence(X[:3, 0], torch.tensor([1, 2]))}, ValueError, "batch_sizes"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        tnl.LSTM(3, 4)(**{"input": X} | arguments)


def test_a_bidirectional_layer_refuses_any_reset():
    with pytest.raises(ValueError, match=r"cannot be truncated.*future"):
        tnl.LSTM(3, 4, bidirectional=True)(X, reset=torch.zeros(5, 2).bool())


def test_lengths_and_reset_with_batch_first_and_with_one_sequence():
    lstm, input = tnl.LSTM(3, 4, backend="torch"), torch.randn(5, 2, 3)
    output, (h, c) = lstm(input, lengths=[5, 3], reset=RESET)
    assert_close(lstm(input[:, 1], lengths=3, reset=RESET[:, 1]), (output[:, 1], (h[:, 1], c[:, 1])))
    lstm.batch_first = True
    assert_close(lstm(input.transpose(0, 1), lengths=[5, 3], reset=RESET), (output.transpose(0, 1), (h, c)))


def test_a_batch_without_rows():
    output, (h, _) = tnl.LSTM(3, 4)(X[:, :0], lengths=[], reset=RESET[:, :0])
    assert (output.shape, h.shape) == ((5, 0, 4), (1, 0, 4))


def test_masks_may_be_overwritten_before_backward():
    trial = Trial(Case(ragged=True, resets=0.3), "torch")
    expected, leaves = trial.expected(), trial.leaves()
    results = trial.forward()
    trial.reset.fill_(False)
    trial.lengths.fill_(1)
    assert_agree(trial.differentiate(results, leaves), expected, 5e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_works_on_its_own_weights(device, clone):
    lstm, input = tnl.LSTM(3, 4, 2, backend="torch").to(device), torch.randn(5, 2, 3, device=device)
    assert lstm.last_backend is None
    expected, twin = lstm(input, reset=RESET), clone(lstm)
    nn.init.zeros_(lstm.weight_hh_l0)
    assert_close(twin(input, reset=RESET), expected)
    assert (twin.backend, twin.last_backend) == ("torch", "torch")


def test_replaced_and_parametrized_weights_are_followed():
    lstm, other, input = tnl.LSTM(3, 4, backend="torch"), nn.LSTM(3, 4), torch.randn(5, 2, 3)
    assert_close(torch.func.functional_call(lstm, dict(other.named_parameters()), input), other(input))
    lstm.load_state_dict(other.state_dict())
    for module in lstm, other:
        weight_norm(module, "weight_hh_l0").parametrizations.weight_hh_l0.original0.detach().mul_(3)
    assert_close(lstm(input), other(input))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Raised inside the compiler at any graph break.
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_gradients_under_compile_and_activation_checkpointing(wrapper):
    lstm, input = tnl.LSTM(3, 4, 2, backend="torch"), torch.randn(5, 2, 3, requires_grad=True)

    def head(output):
        return output.square().sum()

    def loss(x):
        return head(lstm(x.tanh(), lengths=[5, 3], reset=RESET)[0])

    if wrapper == "compile":
        graphs = []
        actual = torch.compile(loss, backend=lambda graph, _: graphs.append(graph) or graph)(input)
        calls = {node.target for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")}
        assert {"square", "sum"} <= calls <= {"tanh", "square", "sum"}
    else:
        actual = checkpoint(loss, input, use_reentrant=False)
    assert_close(torch.autograd.grad(actual, input), torch.autograd.grad(loss(input), input))


@pytest.mark.filterwarnings("ignore:The tensor attributes self._flat_weights")  # As from nn.LSTM.
def test_export_of_a_dense_call():
    lstm, input = tnl.LSTM(3, 4, 2).eval(), torch.randn(5, 2, 3)
    assert_close(torch.export.export(lstm, (X,)).module()(input), lstm(input))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"ragged": True, "resets": 0.3}, {"packed": True, "bidirectional": True}]
)
def test_mixed_precision_with_a_carried_state(device, dtype, options):
    trial = Trial(Case(device=device, **options), "torch")
    for _ in range(2):
        leaves = trial.leaves()
        with torch.autocast(device, dtype):
            output, h, c = trial.forward()
        assert output.dtype == h.dtype == c.dtype == dtype
        assert_agree(trial.differentiate((output, h, c), leaves), trial.expected(), 0.06)
        trial.h, trial.c = h.detach(), c.detach()


def test_a_call_imports_neither_lightning_nor_a_compiler():
    script = """
import sys, torch
from tn_lightning.recurrent.lstm import LSTM
LSTM(2, 3, backend="torch")(torch.ones(4, 2), lengths=2)
print(sorted({"lightning", "numba", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
