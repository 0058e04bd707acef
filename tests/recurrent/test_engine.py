import copy
import weakref
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn.functional import cross_entropy

import tn_lightning as tnl
from tests.support import PlainTagger, Tagger, documents, trainer, weights

both_networks = pytest.mark.parametrize("network", [Tagger, PlainTagger])
frozen = partial(torch.optim.SGD, lr=0.0)


class Decay(nn.Module):
    """h = a·h + x"""

    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.tensor(0.5))

    def forward(self, input, state):
        state = torch.zeros_like(input[0]) if state is None else state
        return torch.stack([state := self.a * state + step for step in input]), state


def alone(network, sample):
    """One sequence by itself, through torch's own LSTM."""
    plain = PlainTagger()
    plain.load_state_dict(network.state_dict())
    return plain(sample["input"][:, None])[0][:, 0]


@pytest.mark.parametrize(
    ("chunk", "boundary", "last", "gradient"),
    [(4, "detach", 6.125, 35.21875), (2, "detach", 6.125, 33.6875), (2, "reset", 5.5, 16.5)],
)
def test_the_gradient_stops_where_the_boundary_says(chunk, boundary, last, gradient):
    sample = {"input": torch.tensor([[1.0], [2], [3], [4]]), "label": torch.zeros(1)}
    engine = tnl.TBPTTEngine(
        Decay(), lambda h, _: (h**2).mean() / 2, optimizer=partial(torch.optim.SGD, lr=1.0), boundary=boundary
    )
    seen = []
    engine.hooks.on_forward(lambda state: seen.append(state.output[-1].item()))
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=chunk))
    assert (seen[-1], 0.5 - engine.network.a.item()) == (last, gradient)


@both_networks
@pytest.mark.parametrize("lengths", [[5, 2, 2], [3, 0, 1], [0, 9, 1, 4, 4, 13, 0]])
def test_each_sequence_runs_as_if_alone(network, lengths, device):
    samples, model = documents(lengths), network()
    engine = tnl.TBPTTEngine(model, nn.CrossEntropyLoss(), meters={"error": tnl.ClassErrorMeter()})
    data = tnl.SequenceDataModule(val=samples, predict=samples, lanes=2, chunk=2)
    outputs = trainer(accelerator=device).predict(engine, data)
    assert [len(output) for output in outputs] == lengths
    expected = torch.cat([alone(model, sample) for sample in samples if len(sample["input"])])
    torch.testing.assert_close(
        torch.cat(outputs), expected, atol=1e-3 if device == "cuda" else 1e-6, rtol=1e-4
    )
    targets = torch.cat([sample["target"] for sample in samples])
    (figures,) = trainer(accelerator=device).validate(engine, data, verbose=False)
    assert figures["val/loss"] == pytest.approx(cross_entropy(expected, targets).item(), rel=1e-4)
    assert figures["val/error"] == pytest.approx(100 * (expected.argmax(1) != targets).float().mean().item())


@both_networks
@pytest.mark.parametrize("labelled", [False, True])
def test_no_gradient_crosses_a_reset(network, labelled):
    """With whole sequences in each chunk, an accumulated epoch has the gradient of all of them alone."""
    samples = documents([4, 2, 2, 1, 3, 4], labelled=labelled)
    model = network()
    reference = PlainTagger()
    reference.load_state_dict(model.state_dict())
    outputs = [reference(sample["input"][:, None])[0][-1 if labelled else 0 :, 0] for sample in samples]
    targets = [sample.get("target", sample.get("label")).reshape(-1) for sample in samples]
    cross_entropy(torch.cat(outputs), torch.cat(targets)).backward()
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    engine = tnl.TBPTTEngine(model, nn.CrossEntropyLoss(), optimizer=partial(torch.optim.SGD, lr=1.0))
    data = tnl.SequenceDataModule(samples, lanes=2, chunk=4 if labelled else 8, seed=0)
    trainer(accumulate_grad_batches=100).fit(engine, data)
    torch.testing.assert_close(weights(model), weights(reference))


@both_networks
@pytest.mark.parametrize("labelled", [False, True])
def test_training_scores_every_sequence_as_if_alone_in_every_epoch(network, labelled):
    samples, model, scored = documents([*range(14), *range(9)], labelled=labelled), network(), []
    engine = tnl.TBPTTEngine(model, nn.CrossEntropyLoss(), optimizer=frozen)
    engine.hooks.on_forward_criterion(
        lambda state: scored.extend(
            zip(state.sequence_id[state.mask].tolist(), state.scored[0].detach(), strict=True)
        )
    )
    expected = torch.cat(
        [alone(model, each)[-1 if labelled else 0 :] for each in samples if len(each["input"])]
    )

    @engine.hooks.on_end_epoch
    def compare(state):
        torch.testing.assert_close(
            torch.stack([row for _, row in sorted(scored, key=lambda pair: pair[0])]), expected
        )
        scored.clear()

    trainer(max_epochs=3).fit(engine, tnl.SequenceDataModule(samples, lanes=3, chunk=5))
    assert not scored


def test_200_steps_match_a_plain_loop_with_clipping_accumulation_and_a_schedule():
    lanes, chunk, window = 3, 4, 2
    (sample,) = documents([lanes * 157])
    model = Tagger().double()
    plain = PlainTagger().double()
    plain.load_state_dict(model.state_dict())

    inputs, targets = (sample[key].view(lanes, -1).T for key in ("input", "target"))
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=200)
    for _ in range(10):
        state = None
        for first in range(0, len(inputs), chunk * window):
            optimizer.zero_grad()
            positions = targets[first : first + chunk * window].numel()
            for start in range(first, min(first + chunk * window, len(inputs)), chunk):
                output, state = plain(inputs[start : start + chunk], state)
                state = tuple(part.detach() for part in state)
                loss = cross_entropy(
                    output.flatten(0, 1), targets[start : start + chunk].flatten(), reduction="sum"
                )
                (loss / positions).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step()
            scheduler.step()

    engine = tnl.TBPTTEngine(
        model,
        nn.CrossEntropyLoss(),
        optimizer=partial(torch.optim.Adam, lr=0.01),
        scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.02),
    )
    fit = trainer(max_epochs=10, gradient_clip_val=0.1, accumulate_grad_batches=window, precision="64-true")
    fit.fit(engine, tnl.SequenceDataModule([sample], lanes=lanes, chunk=chunk, stream=True, shuffle=False))
    assert fit.global_step == 200
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-9, rtol=1e-9)


@both_networks
def test_validation_inside_a_sequence_does_not_touch_training(network):
    results = []
    for val in (None, documents([7, 3], seed=1)):
        torch.manual_seed(0)
        engine = tnl.TBPTTEngine(network(dropout=0.3), nn.CrossEntropyLoss())
        data = tnl.SequenceDataModule(documents([11, 9, 6]), val, lanes=2, chunk=3, seed=0)
        trainer(max_epochs=2, val_check_interval=2).fit(engine, data)
        results.append(weights(engine))
    assert torch.equal(*results)


def test_every_position_weighs_the_same_across_accumulated_chunks():
    class Scale(Decay):
        def forward(self, input, state):
            return self.a * input, None

    sample = {
        "input": torch.tensor([4.0, 9, 9, 0, 0, 0]),
        "target": torch.zeros(6),
        "mask": [1, 0, 0, 1, 1, 1],
    }
    engine = tnl.TBPTTEngine(
        Scale(), lambda output, _: output.mean(), optimizer=partial(torch.optim.SGD, lr=1)
    )
    fit = trainer(accumulate_grad_batches=2)
    fit.fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=3))
    assert engine.network.a.item() == 0.5 - 1
    assert fit.callback_metrics["train/loss"] == 0.5


def test_max_steps_and_step_checkpoints_count_chunks():
    engine, updates = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss()), []
    engine.hooks.on_update(updates.append)
    saver = ModelCheckpoint(".", filename="{step}", every_n_train_steps=4, save_top_k=-1)
    fit = trainer(max_steps=10, callbacks=[saver], enable_checkpointing=True)
    fit.fit(engine, tnl.SequenceDataModule(documents([6] * 5), lanes=1, chunk=2))
    assert len(updates) == 10
    assert sorted(path.name for path in Path().glob("*.ckpt")) == ["step=4.ckpt", "step=8.ckpt"]


def test_early_stopping_watches_the_validation_loss():
    fit = trainer(max_epochs=9, callbacks=[EarlyStopping("val/loss", patience=2)])
    data = tnl.SequenceDataModule(documents([5]), documents([5]), lanes=1, chunk=2)
    fit.fit(tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss(), optimizer=frozen), data)
    assert fit.current_epoch == 3


@both_networks
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")  # torch cannot flatten bfloat16 ones.
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.usefixtures("lstm_under_autocast")
def test_reduced_precision_learns(network, precision, device):
    if (precision, device) == ("16-mixed", "cpu"):
        pytest.skip("loss scaling needs a GPU")
    samples = [{"input": each["input"], "target": each["input"]} for each in documents(range(20))]
    engine = tnl.TBPTTEngine(network(), nn.CrossEntropyLoss(), optimizer=partial(torch.optim.Adam, lr=0.05))
    fit = trainer(
        max_epochs=4,
        precision=precision,
        accelerator=device,
        gradient_clip_val=1.0,
        accumulate_grad_batches=2,
    )
    fit.fit(engine, tnl.SequenceDataModule(samples, samples, lanes=3, chunk=4, seed=0))
    assert fit.callback_metrics["val/loss"] < 0.8


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_chunk_of_ignored_targets_moves_no_weight(device, precision):
    if (precision, device) == ("16-mixed", "cpu"):
        pytest.skip("loss scaling needs a GPU")
    (sample,) = documents([9])
    sample["target"][3:6] = -100
    engine = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss(), meters={"error": tnl.ClassErrorMeter()})
    before, updates = [], []
    engine.hooks.on_forward(lambda state: before.append(weights(engine)))
    engine.hooks.on_update(lambda state: updates.append(state.t))
    fit = trainer(accelerator=device, precision=precision)
    fit.fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=3))
    assert not torch.equal(before[0], before[1]) and torch.equal(before[1], before[2])
    assert updates == [1, 3] and fit.callback_metrics["train/loss"].isfinite()


def test_a_broadcast_loss_is_refused():
    data = tnl.SequenceDataModule([{"input": torch.ones(4, 1), "target": torch.ones(4)}], lanes=1, chunk=4)
    with pytest.raises(
        ValueError, match=r"broadcast an output of shape \(4, 1\) against a target of shape \(4,\)"
    ):
        trainer().fit(tnl.TBPTTEngine(Decay(), nn.MSELoss()), data)


def test_lbfgs_starts_every_evaluation_from_the_same_state():
    model = Tagger()
    start = copy.deepcopy(model)
    engine = tnl.TBPTTEngine(model, nn.CrossEntropyLoss(), optimizer=partial(torch.optim.LBFGS, max_iter=3))
    incoming = []
    model.register_forward_pre_hook(lambda _, args: incoming.append(args[1]) if model.training else None)
    (sample,) = documents([6])
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=3))
    assert incoming[:3] == [None] * 3 and len(incoming) == 6
    for state in incoming[3:]:
        torch.testing.assert_close(state, start(sample["input"][:3, None])[1])


def test_hooks_see_the_carry_and_the_chunk():
    engine, seen = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss(), optimizer=frozen), []
    engine.hooks.on_sample(lambda state: seen.append(state.carry))

    @engine.hooks.on_forward
    def look(state):
        assert state.output.shape[:2] == state.mask.shape == state.reset.shape == state.sequence_id.shape
        assert not state.carry[0].requires_grad
        seen.append(state.carry)

    trainer().fit(engine, tnl.SequenceDataModule(documents([4, 2]), lanes=2, chunk=2))
    assert seen[0] is None and seen[1] is seen[2]
    assert [carry[0].shape[-2] for carry in seen[1:]] == [2, 2, 1], "a lane that has run out is not computed"


def test_clearing_a_lane_does_not_write_into_the_previous_state():
    carry = tnl.Carry(nn.GRU(1, 2))
    chunks = tnl.SequenceDataModule(
        val=[{"input": torch.ones(n, 1)} for n in (4, 2, 2)], lanes=2, chunk=2
    ).val_dataloader()
    first, second = chunks
    carry(first)
    earlier, copied = carry.state, carry.state.clone()
    carry(second)
    assert torch.equal(earlier, copied)


def test_a_learned_initial_state_is_used_at_every_start():
    class Learned(Decay):
        def forward(self, input, state, reset):
            state = torch.zeros_like(input[0]) if state is None else state
            outputs = [
                state := torch.where(r[:, None], self.a, state) + x for x, r in zip(input, reset, strict=True)
            ]
            return torch.stack(outputs), state

    data = tnl.SequenceDataModule(predict=[torch.ones(n, 1) for n in (3, 1, 2)], lanes=1, chunk=2)
    outputs = trainer().predict(tnl.TBPTTEngine(Learned()), data)
    assert [output[:, 0].tolist() for output in outputs] == [[1.5, 2.5, 3.5], [1.5], [1.5, 2.5]]


def test_a_loader_passed_without_its_module_is_right_for_a_network_without_reset():
    samples, model = documents([5, 2, 2, 7]), PlainTagger()
    loader = tnl.SequenceDataModule(predict=samples, lanes=2, chunk=4).predict_dataloader()
    for output, sample in zip(trainer().predict(tnl.TBPTTEngine(model), loader), samples, strict=True):
        torch.testing.assert_close(output, alone(model, sample))


def test_a_compiled_network_still_takes_reset():
    results = []
    for wrap in (lambda model: model, partial(torch.compile, backend="eager")):
        torch.manual_seed(0)
        engine = tnl.TBPTTEngine(wrap(Tagger()), nn.CrossEntropyLoss())
        trainer().fit(engine, tnl.SequenceDataModule(documents([3, 5, 4, 4]), lanes=2, chunk=4, seed=0))
        results.append(weights(engine))
    torch.testing.assert_close(*results)


def test_a_loss_weighs_chunks_and_logs_its_parts_and_validation_has_meters_of_its_own():
    def known_only(output, target):
        known = ~target.isnan()
        errors = output[known] - target[known]
        return tnl.Loss(errors.square().mean(), known.sum(), parts={"bias": errors.mean()})

    # h is 1, 2.5, 4.25, 6.125, 8.0625, 10.03125. The chunks have one known target, none and two.
    targets = torch.tensor([0, torch.nan, torch.nan, torch.nan, 6.0625, 7.03125])[:, None]
    samples = [{"input": torch.arange(1.0, 7)[:, None], "target": targets}]
    engine = tnl.TBPTTEngine(Decay(), known_only, frozen, val_meters={"mean": tnl.AverageValueMeter()})
    gradients = []
    engine.hooks.on_backward(lambda state: gradients.append(state.network.a.grad.item()))
    fit = trainer(accumulate_grad_batches=3)
    fit.fit(engine, tnl.SequenceDataModule(samples, samples, lanes=1, chunk=2))
    for key, value in {"loss": 14 / 3, "loss/bias": 2}.items():
        assert fit.callback_metrics[f"val/{key}"] == pytest.approx(value)
        assert fit.callback_metrics[f"train/{key}"] == pytest.approx(value)
    assert list(engine.meters["val"]) == ["mean"] and not engine.meters["train"]
    assert gradients[-1] == pytest.approx(2 * (2 * 6.125 + 3 * (8.0625 + 0.5 * 6.125)) / 3)


def test_a_chunk_whose_loss_is_none_moves_no_weight_but_its_state_goes_on():
    class Skipping(tnl.TBPTTEngine):
        def compute_loss(self, state):
            return None if state.t == 1 else super().compute_loss(state)

    engine, outputs, updates = Skipping(Decay(), nn.MSELoss(), frozen), [], []
    engine.hooks.on_forward(lambda state: outputs.append(state.output.item()))
    engine.hooks.on_update(lambda state: updates.append(state.t))
    sample = {"input": torch.ones(3, 1), "target": torch.zeros(3, 1)}
    trainer().fit(engine, tnl.SequenceDataModule([sample], lanes=1, chunk=1))
    assert outputs == [1, 1.5, 1.75] and updates == [1, 3]


@pytest.mark.parametrize(
    ("criterion", "ignored"),
    [(nn.CrossEntropyLoss(ignore_index=0), 0), (lambda output, target: cross_entropy(output, target), -100)],
)
def test_ignored_targets_reach_neither_the_loss_nor_the_meters(criterion, ignored):
    samples, model = documents([9, 2, 6]), Tagger()
    for sample in samples:
        sample["target"][::2] = ignored
    outputs = torch.cat([alone(model, each) for each in samples])
    targets = torch.cat([each["target"] for each in samples])
    outputs, targets = outputs[targets != ignored], targets[targets != ignored]
    engine = tnl.TBPTTEngine(model, criterion, meters={"error": tnl.ClassErrorMeter()})
    (figures,) = trainer().validate(
        engine, tnl.SequenceDataModule(val=samples, lanes=2, chunk=3), verbose=False
    )
    assert figures["val/loss"] == pytest.approx(cross_entropy(outputs, targets).item())
    assert figures["val/error"] == pytest.approx(100 * (outputs.argmax(1) != targets).float().mean().item())


class Writer(BasePredictionWriter):
    def __init__(self, interval):
        super().__init__(interval)
        self.written, self.references, self.most_alive = defaultdict(list), [], 0

    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        for index in indices:
            self.written[index].append(prediction["output"][prediction["sequence_id"] == index])
        self.references.append(weakref.ref(prediction["output"]))
        self.most_alive = max(self.most_alive, sum(each() is not None for each in self.references))

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        for output, (index,) in zip(predictions, indices[0], strict=True):
            self.written[index].append(output)


@pytest.mark.parametrize("interval", ["batch", "epoch"])
def test_a_writer_gets_every_sequence_with_its_index(interval):
    samples, model, writer = documents([7, 2, 19, 1, 4]), Tagger(), Writer(interval)
    data = tnl.SequenceDataModule(predict=samples, lanes=2, chunk=3)
    assert trainer(callbacks=[writer]).predict(tnl.TBPTTEngine(model), data, return_predictions=False) is None
    written = {index: torch.cat(pieces) for index, pieces in writer.written.items()}
    torch.testing.assert_close(written, {index: alone(model, each) for index, each in enumerate(samples)})
    assert writer.most_alive <= 1, "no chunk's output is kept"


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_stock_lightning_cli_builds_the_engine(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    network = {"class_path": "tn_lightning.MinGRU", "init_args": {"input_size": 2, "hidden_size": 2}}
    model = {"network": network, "criterion": "torch.nn.MSELoss", "horizon": 2}
    arguments = {"model": model | {"check": False}, "trainer": {"max_epochs": 1, "barebones": True}}
    cli = LightningCLI(
        tnl.TBPTTEngine, args=arguments, run=False, seed_everything_default=False, save_config_callback=None
    )
    sample = {"input": torch.ones(5, 2), "target": torch.ones(5, 2)}
    cli.trainer.fit(cli.model, tnl.SequenceDataModule([sample], lanes=1, chunk=2))
    assert (cli.model.horizon, cli.model.check, cli.trainer.global_step) == (2, False, 3)
