"""A run with `cuda_graph=True` is the run without it. The fused plugin's tests add tnl.LSTM's resets."""

import copy
import random

import lightning
import pytest
import torch
from torch import nn

import tn_lightning as tnl
from tests.engine.test_cuda import NeverWaits
from tests.resume.support import SaveEverywhere
from tests.support import SYMBOLS, PlainTagger, documents, trainer, weights

GPU = "cuda"
CALLS = []
SAMPLES = documents([*range(3, 40), 70])


class Cell(nn.Module):
    """Follows `reset` with tensor operations alone."""

    def __init__(self, effect=None):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(SYMBOLS, 5), nn.GRUCell(5, 6), nn.Linear(6, SYMBOLS)
        self.unused, self.dropout = nn.Linear(1, 1), nn.Dropout(0.2)
        self.register_buffer("calls", torch.zeros(()))
        self.scale, self.squash, self.effect = 1.0, "tanh", effect

    def forward(self, input, state=None, reset=None):
        CALLS.append(self.training)
        steps, outputs = self.dropout(self.embed(input)), []
        hidden = steps.new_zeros(input.shape[1], 6) if state is None else state["hidden"]
        for step, fresh in zip(steps, reset.to(input.device, non_blocking=True), strict=True):
            hidden = self.cell(step, hidden.masked_fill(fresh[:, None], 0))
            outputs.append(hidden)
        output = self.head(getattr(torch, self.squash)(torch.stack(outputs))) * self.scale
        if self.training:
            self.calls += 1
            output = self.effect(self, output) if self.effect else output
        return output, {"hidden": hidden}


def count(network, output):
    network.scale += 0.01
    return output


class Plain(PlainTagger):
    def forward(self, input, state=None):
        CALLS.append(self.training)
        return super().forward(input, state)


def run(network, cuda_graph, prepare=None, path=None, engine=(), **options):
    """Give the weights, and how often the network's Python code has run in training."""
    lightning.seed_everything(0, verbose=False)
    settings = {"optimizer": torch.optim.SGD, "lr": 0.3, "cuda_graph": cuda_graph, **dict(engine)}
    model = tnl.TBPTTEngine(copy.deepcopy(network), nn.CrossEntropyLoss(), **settings)
    if prepare:
        prepare(model)
    CALLS.clear()
    fit = trainer(**{"accelerator": GPU, "max_epochs": 2, "gradient_clip_val": 1.0} | options)
    fit.fit(model, tnl.SequenceDataModule(SAMPLES, SAMPLES[:5], lanes=4, chunk=6), ckpt_path=path)
    return weights(model), sum(CALLS), model


def assert_replayed_alike(network, tolerance=1e-4, **options):
    (expected, plain, eager), (actual, calls, graphed) = (run(network, on, **options) for on in (False, True))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert calls < plain / 2
    return eager, graphed


def test_the_option_changes_nothing_on_a_cpu():
    network = Cell()
    plain, graphed = (run(network, on, accelerator="cpu", max_epochs=1) for on in (False, True))
    assert plain[0].equal(graphed[0]) and plain[1] == graphed[1] > 0


def test_a_function_is_refused():
    with pytest.raises(TypeError, match=r"needs an nn\.Module"):
        tnl.Carry(lambda input, state: (input, state), cuda_graph=True)


@pytest.mark.cuda
@pytest.mark.parametrize("network", [Cell, Plain])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_weights_dropout_and_buffers_are_those_of_an_ordinary_run(network, accumulate):
    eager, graphed = assert_replayed_alike(network(), accumulate_grad_batches=accumulate)
    torch.testing.assert_close(dict(graphed.named_buffers()), dict(eager.named_buffers()))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision):
    assert_replayed_alike(Plain(), 2e-2, precision=precision)


@pytest.mark.cuda
def test_a_dropped_state():
    assert_replayed_alike(Cell(), engine={"boundary": "reset"})


@pytest.mark.cuda
def test_a_resumed_run_ends_alike():
    network, saver = Cell(), SaveEverywhere("saved")
    whole = run(network, True, callbacks=[saver])[0]
    torch.testing.assert_close(run(network, True, path=saver.paths[12])[0], whole, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_changed_settings_are_followed():
    def change(state):
        if state.t == 12:
            state.network.scale = 2.0
        elif state.t == 24:
            state.network.embed.requires_grad_(False)
        elif state.t == 40:
            state.network.squash = "sin"
        elif state.t == 62:
            state.network.head.weight.data = state.network.head.weight.data * 0.5

    assert_replayed_alike(Cell(), prepare=lambda engine: engine.hooks.on_update(change), max_epochs=3)


@pytest.mark.cuda
def test_what_a_hook_keeps_is_not_overwritten_and_it_may_differentiate_too():
    def prepare(engine):
        kept = engine.kept = []

        def differentiate(state):
            if state.training:
                kept.append(torch.autograd.grad(state.loss, state.network.head.bias, retain_graph=True))

        engine.hooks.on_forward_criterion(differentiate)
        engine.hooks.on_backward(
            lambda state: kept.append((state.output, state.carry, state.network.head.bias.grad))
        )

    eager, graphed = assert_replayed_alike(Cell(), prepare=prepare, gradient_clip_val=None, max_epochs=1)
    torch.testing.assert_close(graphed.kept, eager.kept, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("effect", "prepare"),
    [
        (None, lambda engine: engine.network.head.register_forward_hook(lambda *_: None)),
        (count, None),
    ],
    ids=["a hook on a layer", "a counter"],
)
def test_python_with_effects_runs_at_every_step(effect, prepare):
    plain, graphed = (run(Cell(effect), on, prepare, max_epochs=1)[1] for on in (False, True))
    assert graphed == plain


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_replay_never_waits_for_the_device():
    class AfterRecording(NeverWaits):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step > 4:
                super().on_train_batch_end(trainer)

    guard = AfterRecording()
    calls = run(Cell(), True, callbacks=[guard], max_steps=15, log_every_n_steps=0, limit_val_batches=0)[1]
    assert guard.guarded == 10 and calls == 4


def cudnn_dropout():
    network = Plain()
    network.lstm = nn.LSTM(5, 6, 2, dropout=0.5)
    return network


def outside_parameter():
    factor = torch.ones(SYMBOLS, device=GPU, requires_grad=True)
    return Cell(lambda _, output: output * factor)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("network", "complaint"),
    [
        (lambda: Cell(lambda _, output: output * random.random()), "random numbers on the CPU"),
        (outside_parameter, r"lose the gradient of a tensor of shape \(7,\)"),
        (cudnn_dropout, "Dropout between cuDNN's"),
    ],
)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_would_get_wrong_is_refused(network, complaint):
    with pytest.raises(ValueError, match=complaint):
        run(network(), True)


@pytest.mark.cuda
def test_second_derivatives_are_refused():
    def prepare(engine):
        engine.hooks.on_forward_criterion(
            lambda state: (
                state.t == 9 and torch.autograd.grad(state.loss, state.network.head.bias, create_graph=True)
            )
        )

    with pytest.raises(RuntimeError, match="first derivatives"):
        run(Cell(), True, prepare)
