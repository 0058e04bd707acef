"""An exported file gives each stream the outputs that the network gives it alone."""

import copy
import logging
import random
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tn_lightning as tnl
from tests.recurrent import zoo
from tests.recurrent.zoo import D, alone
from tn_lightning.recipes.char_lstm.network import LanguageModel

ROOT = Path(__file__).parents[2]
EXAMPLE = torch.linspace(-2, 2, 4 * 2 * D).view(4, 2, D)
DTYPES = {"float": torch.float32, "int64": torch.int64, "int16": torch.int16, "bool": torch.bool}


class Served:
    """A file, with the shape and the dtype of each input. A free size is a string."""

    def __init__(self, path):
        if Path(path).suffix == ".onnx":
            onnx.checker.check_model(path)
            session = onnxruntime.InferenceSession(path)
            self.inputs = {x.name: (x.shape, DTYPES[x.type[7:-1]]) for x in session.get_inputs()}
            self.outputs = [x.name for x in session.get_outputs()]
            self.operators = {node.op_type for node in onnx.load(path).graph.node}
            self.run = lambda *flat: map(
                torch.tensor, session.run(None, dict(zip(self.inputs, map(np.asarray, flat), strict=True)))
            )
        else:
            program = torch.export.load(path)
            values = {node.name: node.meta.get("val") for node in program.graph.nodes}
            self.inputs = {
                name: ([n if isinstance(n, int) else str(n) for n in values[name].shape], values[name].dtype)
                for name in program.graph_signature.user_inputs
            }
            self.run = program.module()
        self.lanes = self.inputs["start"][0][0]

    def rubbish(self, lanes):
        return [
            torch.full(
                [lanes if n == self.lanes else 2 if isinstance(n, str) else n for n in shape], 3, dtype=dtype
            )
            * (torch.nan if dtype.is_floating_point else True)
            for name, (shape, dtype) in self.inputs.items()
            if name.startswith("state_")
        ]


def assert_serves(served, network, draw=lambda *grid: torch.randn(*grid, D), chunks=(1, 7, 2, 1), atol=1e-5):
    """The last lane takes a new stream at the third call."""
    for lanes in 1, 6:
        input, state, outputs = draw(sum(chunks), lanes), served.rubbish(lanes), []
        for number, part in enumerate(input.split(chunks)):
            start = torch.tensor([number == 0] * (lanes - 1) + [number in (0, 2)])
            output, *state = served.run(part, start, *state)
            outputs.append(output)
        with torch.no_grad():
            streams = [*input.unbind(1)[:-1], *input[:, -1].split([sum(chunks[:2]), sum(chunks[2:])])]
            expected = torch.cat([alone(network.eval(), each)[0] for each in streams])
        assert_close(torch.cat(outputs).transpose(0, 1).flatten(0, 1), expected, atol=atol, rtol=1e-4)


class OwnLSTM(nn.LSTM):
    def forward(self, input, state=None):
        return super().forward(2 * input, state)


class Counting(nn.Module):
    """Integers and booleans in a state, a learned start, and lanes on the first and the last axis."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(D, 1))

    def initial_state(self, lanes):
        return {
            "sum": self.first.expand(D, lanes),
            "age": torch.full((lanes,), 5),
            "seen": torch.zeros(lanes) > 0,
        }

    def forward(self, input, state):
        sums = state["sum"].T + input.cumsum(0)
        ages = state["age"] + torch.arange(1, input.shape[0] + 1)[:, None]
        seen = state["seen"] | ((input[..., 0] > 0.5).cumsum(0) > 0)
        return (sums / ages[..., None]) + seen[..., None], {
            "age": ages[-1],
            "seen": seen[-1],
            "sum": sums[-1].T,
        }


def everything():
    mamba = runpy.run_path(str(ROOT / "examples/mamba.py"))["Mamba"]
    return tnl.Recurrent(
        tnl.Recurrent(nn.RMSNorm(D), mamba(D), residual=True),
        zoo.Convolution(),
        Counting(),
        OwnLSTM(D, D, 2, dropout=0.5),
        zoo.DeclaredStart(),
    )


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_a_stack_of_every_kind_of_layer_and_state_takes_any_steps_and_lanes(name, capfd, caplog, tmp_path):
    network = everything()
    network[1].eval()
    before = copy.deepcopy(network)

    def process():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, list(warnings.filters), logging.root.level, logging.root.manager.disable

    found = process()
    tnl.export(network, EXAMPLE[:1, :1], name)
    assert process() == found
    assert re.fullmatch("(Compiling the fused .*\n)?", "".join(capfd.readouterr()))
    assert [each for each in caplog.records if each.levelno > logging.DEBUG] == []
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [(type(m), m.training) for m in network.modules()] == [
        (type(m), m.training) for m in before.modules()
    ]
    assert all(each.requires_grad for each in network.parameters())

    served = Served(name)
    assert list(served.inputs) == ["input", "start", *(f"state_{number}" for number in range(9))]
    assert_serves(served, network)
    if name == "model.onnx":
        assert served.outputs == ["output", *(f"next_state_{number}" for number in range(9))]
        assert served.inputs["input"][0] == ["steps", "lanes", D]
        assert served.inputs["state_5"][0] == [D, "lanes"]
        assert served.operators >= {"LSTM", "GRU", "Scan"}
        assert b"test_export.py" not in Path(name).read_bytes()


def test_the_language_model_of_an_engine_on_tokens():
    network = LanguageModel(11, 4, 8, layers=2, dropout=0.5)
    tnl.export(tnl.TBPTTEngine(network), np.zeros((3, 1), np.int64), "new/model.onnx")
    served = Served("new/model.onnx")
    assert served.operators & {"LSTM", "Scan"} == {"LSTM"}
    assert_serves(served, network, lambda *grid: torch.randint(11, grid))


class Window(nn.Module):
    """Attention on a memory that grows up to `size` steps, and that it masks at a reset."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, input, state, reset):
        memory, earlier = state or (input[:0], reset[:0].long())
        own = reset.cumsum(0) + (earlier[-1] if state else 0)
        seen, documents = torch.cat([memory, input]), torch.cat([earlier, own])
        distance = memory.shape[0] + torch.arange(input.shape[0])[:, None] - torch.arange(seen.shape[0])
        mask = (
            (distance >= 0)
            & (distance <= (self.size or torch.inf))
            & (own.T[:, :, None] == documents.T[:, None])
        )
        query, key = input.transpose(0, 1), seen.transpose(0, 1)
        output = nn.functional.scaled_dot_product_attention(query, key, key, mask).transpose(0, 1)
        return output, (seen[-self.size :], documents[-self.size :])


@pytest.mark.parametrize(("size", "axis"), [(5, 5), (0, "memory_0")])
def test_a_growing_memory(size, axis):
    tnl.export(Window(size), EXAMPLE, "model.onnx")
    assert Served("model.onnx").inputs["state_0"][0] == [axis, "lanes", D]
    assert_serves(Served("model.onnx"), Window(size))


def test_a_network_that_needs_its_reset_and_loses_digits():
    network = zoo.LogSpace()
    tnl.export(network, EXAMPLE, "model.onnx")
    assert_serves(Served("model.onnx"), network, atol=3e-3)


def branches_late(layer, input, state):
    return layer(input) + (1 if input.shape[0] > 40 else 0), None


@pytest.mark.parametrize(
    ("build", "name", "steps"),
    [
        (zoo.StateSpace, "model.onnx", 1),
        (zoo.Rotating, "model.pt2", 3),
        (lambda: zoo.Wrapped(nn.Linear(D, D), branches_late), "model.onnx", 2),
    ],
)
def test_code_that_depends_on_the_steps_fixes_them_at_the_examples(build, name, steps):
    network = build()
    tnl.export(network, EXAMPLE[:steps], name)
    assert Served(name).inputs["input"][0][0] == steps
    assert_serves(Served(name), network, chunks=[steps] * 4)


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(5, D), nn.GRU(D, D, bias=False)
        self.within = nn.LSTM(1, 2, 2, batch_first=True, bidirectional=True)

    def forward(self, input, state):
        values = self.within(input["unit price"].reshape(-1, D, 1))[0][:, 1].view_as(input["unit price"])
        hidden, state = self.gru(values + self.embed(input["id"]), state)
        return {"mean": hidden, "heads": (hidden, hidden > 0), "penalty": hidden.square().mean()}, state


def test_several_inputs_and_outputs_are_named_by_their_keys():
    network, input = Fields(), {"unit price": torch.randn(6, 5, D), "id": torch.randint(5, (6, 5))}
    tnl.export(network, {key: each[:2, :2] for key, each in input.items()}, "model.onnx")
    served = Served("model.onnx")
    assert list(served.inputs) == ["input_unit_price", "input_id", "start", "state_0"]
    assert served.outputs == [
        "output_mean",
        "output_heads_0",
        "output_heads_1",
        "output_penalty",
        "next_state_0",
    ]
    output, state = network(input, None)
    found = list(served.run(*input.values(), torch.ones(5) > 0, *served.rubbish(5)))
    assert_close(found, [output["mean"], *output["heads"], output["penalty"], state])


def test_a_network_that_is_random_or_has_kept_a_tensor_of_its_last_pass():
    network = zoo.Wrapped(nn.Linear(D, D), lambda f, x, _: (f(x) + 0.01 * torch.randn_like(x), None))
    network.last = network(EXAMPLE, None)[0]
    tnl.export(network, EXAMPLE, "model.pt2")
    assert_serves(Served("model.pt2"), network, atol=0.1)


def other_when_exported(layer, input, state):
    return layer(input) + 0.01 * torch.compiler.is_exporting(), None


def branches_on_values(layer, input, state):
    return layer(input) if input.abs().max() < 100 else input, None


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (lambda: zoo.Wrapped(nn.Linear(D, D), other_when_exported), "model.onnx", "differ .* by 0.01"),
        (lambda: zoo.Wrapped(nn.Linear(D, D), other_when_exported), "model.pt2", "differ .* by 0.01"),
        (lambda: zoo.Wrapped(nn.Linear(D, D), branches_on_values), "model.pt2", "model.pt2 was not written"),
        (zoo.same_padded, "model.onnx", "looks ahead.*check=False"),
        (zoo.WRONG["ignored state"][0], "model.pt2", "forgets its state"),
        (zoo.LearnedStart, "model.onnx", "define initial_state"),
        (lambda: nn.GRU(D, D, batch_first=True), "model.onnx", "without batch_first"),
        (lambda: nn.GRU(D, D), "model.pt", r"\.onnx, or in \.pt2"),
    ],
)
def test_a_refusal_leaves_an_earlier_file_and_nothing_else(build, name, message, tmp_path, capfd):
    Path(name).write_text("earlier")
    with pytest.raises(Exception, match=message):
        tnl.export(build(), EXAMPLE, name)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {name: "earlier"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("example", [EXAMPLE[0, 0], EXAMPLE[:0], (EXAMPLE, EXAMPLE[:1]), {}])
def test_an_example_without_steps_and_lanes_is_refused(example):
    with pytest.raises(ValueError, match=r"input alone, \(T, B, \.\.\.\)"):
        tnl.export(nn.GRU(D, D), example, "model.pt2")


def test_fields_whose_names_would_clash_are_refused():
    network = zoo.Wrapped(nn.Identity(), lambda _, x, state: ({"a b": x, "a_b": x}, None))
    with pytest.raises(ValueError, match="both be named output_a_b"):
        tnl.export(network, EXAMPLE, "model.pt2")


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_a_missing_package_names_the_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {package};.*tn-lightning\[onnx\]"):
        tnl.export(nn.GRU(D, D), EXAMPLE, "model.onnx")


def test_the_manual_serves_in_a_process_without_torch():
    writing, serving, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    exec(writing, names := {})
    before = "import sys, numpy\nnumpy.random.seed(0)\n"
    after = "assert 'torch' not in sys.modules\nnp.save('output.npy', output)"
    subprocess.run([sys.executable, "-c", before + serving + after], check=True)
    input = torch.tensor(np.random.RandomState(0).rand(10, 4, 3), dtype=torch.float32)
    assert_close(torch.tensor(np.load("output.npy")), names["network"](input)[0][-1:])


def test_the_program_s_own_log_and_output_go_on_during_an_export(caplog, capsys):
    plain = nn.GRU(D, D)

    class Talking(nn.GRU):
        def __deepcopy__(self, memo):
            logging.getLogger("server").warning("still here"), print("still here")
            return copy.deepcopy(plain)

    tnl.export(Talking(D, D), EXAMPLE, "model.pt2", check=False)
    assert "still here" in caplog.text and "still here" in capsys.readouterr().out
