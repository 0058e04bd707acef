import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import tn_lightning as tnl
from tests.engine.support import classifier, data
from tests.support import points, trainer, weights

sgd = partial(torch.optim.SGD, lr=1.0)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.1),
        torch.optim.Adam,
        torch.optim.Adagrad,
        partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"),
    ],
)
def test_any_optimizer_matches_a_plain_loop_bit_for_bit(optimizer):
    network = nn.Linear(4, 3)
    plain, loader = copy.deepcopy(network), DataLoader(TensorDataset(*points(10).values()), 4)
    stepper, first_losses = optimizer(plain.parameters()), []
    for input, target in [*loader, *loader]:

        def closure(input=input, target=target):
            stepper.zero_grad()
            loss = cross_entropy(plain(input), target)
            loss.backward()
            return loss

        first_losses.append(stepper.step(closure).item() * len(target))
    engine = tnl.OptimEngine(
        network, nn.CrossEntropyLoss(), optimizer, meters={"counts": tnl.ConfusionMeter(3)}
    )
    samples, fit = [], trainer(max_epochs=2)
    engine.hooks.on_sample(samples.append)
    fit.fit(engine, loader)
    assert torch.equal(weights(network), weights(plain))
    assert len(samples) == 6 and engine.meters["train"]["counts"].value().sum() == 10
    assert fit.callback_metrics["train/loss"].item() == pytest.approx(sum(first_losses[3:]) / 10)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2]), ignore_index=1, label_smoothing=0.1),
        partial(cross_entropy, weight=torch.tensor([1.0, 5, 0.2]), ignore_index=0),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_batches_weigh_together_as_one_large_batch(criterion, batch_size, device):
    if device == "cuda" and isinstance(criterion, partial):
        pytest.skip("a partial's weights do not follow the engine to a device")
    network, whole = nn.Linear(4, 3), points(10)
    plain = copy.deepcopy(network)
    loss = criterion(plain(whole["input"]), whole["target"])
    loss.backward()
    sgd(plain.parameters()).step()
    engine = tnl.OptimEngine(network, criterion, sgd)
    module = data(batch_size=batch_size, val=tnl.TensorDataset(whole), on_device=batch_size == 1)
    assert trainer(accelerator=device).validate(engine, module, verbose=False) == [
        {"val/loss": pytest.approx(loss.item())}
    ]
    trainer(accumulate_grad_batches=10, accelerator=device).fit(engine, module)
    torch.testing.assert_close(weights(network), weights(plain))


def rates(engine, **options):
    seen = []
    engine.hooks.on_backward(lambda state: seen.append(state.optimizer.param_groups[0]["lr"]))
    trainer(**options).fit(engine, data(8))
    return seen


@pytest.mark.parametrize(
    ("interval", "expected"), [("step", [1, 0.5, 0.25, 0.125]), ("epoch", [1, 1, 0.5, 0.5])]
)
def test_schedulers_step_per_update_or_per_epoch(interval, expected):
    halve = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    assert rates(classifier(lr=1, scheduler=halve, scheduler_interval=interval), max_epochs=2) == expected


@pytest.mark.parametrize(
    ("interval", "options", "total"),
    [("step", {"max_epochs": 3}, 6), ("epoch", {"max_epochs": 3}, 3), ("epoch", {"max_steps": 7}, 4)],
)
def test_a_scheduler_is_told_its_total_steps(interval, options, total):
    told = []

    def scheduler(optimizer, total_steps):
        told.append(total_steps)
        return lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    rates(classifier(scheduler=scheduler, scheduler_interval=interval), **options)
    assert told == [total]


@pytest.mark.parametrize(
    ("options", "schedule", "expected"),
    [
        ({}, {}, [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({}, {"check_val_every_n_epoch": 2}, [1] * 8),
        ({"monitor": "train/loss"}, {"limit_val_batches": 0}, [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"scheduler_interval": "step"}, {"val_check_interval": 1}, [1, 1, *(0.5**n for n in range(1, 7))]),
    ],
)
def test_reduce_on_plateau(options, schedule, expected):
    never_better = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.999)
    assert rates(classifier(lr=1, scheduler=never_better, **options), max_epochs=4, **schedule) == expected


def test_a_criterion_s_parameters_have_their_own_rate():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(()))

        def forward(self, output, target):
            return cross_entropy(output, target) + self.offset

    engine = tnl.SGDEngine(nn.Linear(4, 3), Tempered(), lr=0.1, criterion_lr=0.25)
    trainer().fit(engine, data(4))
    assert engine.criterion.offset == -0.25


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, left, right):
        both = self.layer(left + right)
        return {"class": both[:, :3], "size": both[:, 3]}


@pytest.mark.parametrize("join", [lambda a, b: (a, b), lambda a, b: {"right": b, "left": a}])
def test_several_inputs_and_outputs_with_an_auxiliary_loss(join):
    class Penalised(tnl.SGDEngine):
        def compute_loss(self, state):
            return super().compute_loss(state) + state.output["size"].square().mean()

    whole, network = points(10), TwoHeads()
    target = {"class": whole["target"], "size": whole["input"][:, 3]}
    engine = Penalised(
        network,
        lambda output, target: cross_entropy(output["class"], target["class"]),
        lr=0,
        meters={
            "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
            "mse": tnl.MSEMeter(),
            "mean": tnl.AverageValueMeter(),
        },
        meter_inputs={
            "accuracy": "class",
            "mse": lambda state: (state.output["size"], state.sample["target"]["size"]),
        },
    )
    fit = trainer()
    fit.fit(
        engine,
        tnl.DataModule(
            tnl.TensorDataset({"input": join(whole["input"], whole["input"]), "target": target}), batch_size=4
        ),
    )
    output = network(whole["input"], whole["input"])
    loss = cross_entropy(output["class"], target["class"]) + output["size"].square().mean()
    expected = {
        "train/loss": loss,
        "train/mean": loss,
        "train/accuracy": (output["class"].argmax(1) == target["class"]).float().mean(),
        "train/mse": mse_loss(output["size"], target["size"]),
    }
    torch.testing.assert_close({key: fit.callback_metrics[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("criterion", "refused"),
    [
        (nn.MSELoss(), True),
        (nn.BCEWithLogitsLoss(), True),
        (nn.functional.l1_loss, True),
        (lambda output, target: (output - target).square().mean(), True),
        (lambda output, target: mse_loss(output.squeeze(1), target), False),
    ],
)
def test_broadcasting_is_an_error_and_reshaping_is_not(criterion, refused):
    engine, batches = (
        tnl.Engine(nn.Linear(4, 1), criterion),
        DataLoader([(torch.ones(4), torch.ones(()))] * 5, 5),
    )
    if refused:
        with pytest.raises(ValueError, match=r"shape \(5, 1\) against a target of shape \(5,\)"):
            trainer().test(engine, batches)
    else:
        assert trainer().test(engine, batches, verbose=False)[0]["test/loss"] > 0


@pytest.mark.parametrize("poison", ["loss", "gradient", "validation"])
def test_nan_stops_the_run_before_it_replaces_a_checkpoint(poison, device):
    engine = classifier()

    @engine.hooks.on_forward_criterion
    def spoil(state):
        if state.epoch == 1 and state.training == (poison != "validation") and state.t in (1, 5):
            state.loss = state.loss + ((state.loss * 0).sqrt() if poison == "gradient" else torch.nan)

    saver = ModelCheckpoint(".", "good", enable_version_counter=False)
    with pytest.raises(FloatingPointError, match="step 6"):
        trainer(
            max_epochs=3,
            callbacks=[saver],
            enable_checkpointing=True,
            accelerator=device,
            log_every_n_steps=50,
        ).fit(engine, data())
    saved = torch.load("good.ckpt", weights_only=True)
    assert saved["global_step"] == 3 and saved["state_dict"]["network.weight"].isfinite().all()


def test_load_from_checkpoint_under_weights_only():
    engine, fit = classifier(lr=0.3, meters={"auc": tnl.ConfusionMeter(3)}), trainer()
    engine.hparams["note"] = "the user's own"
    fit.fit(engine, data())
    fit.save_checkpoint("run.ckpt")
    loaded = tnl.SGDEngine.load_from_checkpoint(
        "run.ckpt", network=nn.Linear(4, 3), criterion=nn.CrossEntropyLoss(), weights_only=True
    )
    assert loaded.lr == 0.3 and torch.equal(weights(loaded), weights(engine))
    fresh = trainer().test(classifier(), data(batch_size=2), ckpt_path="run.ckpt", verbose=False)
    assert fresh[0] == pytest.approx(fit.test(loaded, data(), verbose=False)[0])


def test_validate_fit_test_and_predict_in_any_order():
    engine, module, fit = classifier(meters={"error": tnl.ClassErrorMeter(topk=[1, 2])}), data(), trainer()
    (before,) = fit.validate(engine, module, verbose=False)
    assert set(before) == {"val/loss", "val/error@1", "val/error@2"}
    fit.fit(engine, module)
    (after,) = fit.test(engine, module, verbose=False)
    assert (
        after["test/loss"] == fit.validate(engine, module, verbose=False)[0]["val/loss"] < before["val/loss"]
    )
    torch.testing.assert_close(torch.cat(fit.predict(engine, module)), engine(points(6, seed=1)["input"]))


def test_meters_need_no_criterion():
    engine = tnl.Engine(nn.Identity(), meters={"mse": tnl.MSEMeter()})
    assert trainer().test(engine, DataLoader([(1.0, 3.0)]), verbose=False) == [{"test/mse": 4}]


def test_a_dataset_given_to_the_trainer_must_be_batched():
    dataset, fit = tnl.TensorDataset(points(8)), trainer()
    with pytest.raises(TypeError, match="single samples"):
        trainer().fit(classifier(), dataset)
    fit.fit(classifier(), dataset.batch(4))
    assert fit.global_step == 2


def test_lr_replaces_the_optimizer_s_rate():
    assert rates(tnl.OptimEngine(nn.Linear(4, 3), cross_entropy, torch.optim.Adam, lr=0.3)) == [0.3, 0.3]


def test_fast_dev_run_makes_one_update():
    engine, seen = classifier(), []
    engine.hooks.on_update(seen.append)
    trainer(fast_dev_run=True).fit(engine, data())
    assert len(seen) == 1


@pytest.mark.parametrize(
    "build", [classifier, lambda: tnl.OptimEngine(nn.Linear(4, 3), nn.CrossEntropyLoss())]
)
def test_lr_find_sets_the_rate_and_leaves_no_other_trace(build):
    engine, fit = build(), trainer(max_epochs=2)
    reference = copy.deepcopy(engine)
    found = Tuner(fit).lr_find(engine, data(80), num_training=30, early_stop_threshold=None)
    assert engine.lr == found.suggestion()
    fit.fit(engine, data(80))
    reference.lr = engine.lr
    trainer(max_epochs=2).fit(reference, data(80))
    assert torch.equal(weights(engine), weights(reference))


def test_model_checkpoint_keeps_the_best_by_a_meter():
    engine, errors = classifier(lr=3.0, meters={"error": tnl.ClassErrorMeter()}), []
    engine.hooks.on_end_epoch(lambda state: errors.append(state.val_meters["error"].value(1)))
    saver = ModelCheckpoint(".", "{epoch}", monitor="val/error")
    trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True).fit(engine, data())
    assert Path(saver.best_model_path).name == f"epoch={errors.index(min(errors))}.ckpt"


def test_a_compiled_network_trains_alike_and_its_checkpoint_fits_the_plain_one():
    plain = classifier()
    compiled = tnl.SGDEngine(
        torch.compile(copy.deepcopy(plain.network), backend="aot_eager"), plain.criterion, lr=0.1
    )
    for engine in (plain, compiled):
        (fit := trainer()).fit(engine, data())
    torch.testing.assert_close(weights(compiled), weights(plain))
    fit.save_checkpoint("compiled.ckpt")
    for network in (nn.Linear(4, 3), torch.compile(nn.Linear(4, 3), backend="eager")):
        loaded = tnl.SGDEngine.load_from_checkpoint("compiled.ckpt", network=network, criterion=None)
        assert torch.equal(weights(loaded), weights(compiled))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: tnl.SGDEngine(nn.Linear(4, 3), nn.NLLLoss(reduction="sum"), 1), {}, "use reduction='mean'"),
        (lambda: tnl.SGDEngine(nn.Linear(4, 3), nn.NLLLoss, 1), {}, r"as in NLLLoss\(\)"),
        (lambda: classifier(meters=[tnl.MSEMeter()]), {}, "needs a name for each"),
        (lambda: tnl.SGDEngine(nn.Linear(4, 3), None, 1), {}, "give it a criterion"),
        (lambda: tnl.SGDEngine(nn.Linear(4, 3), lambda o, t: o, 1), {}, r"loss has shape \(4, 3\)"),
        (lambda: tnl.OptimEngine(nn.Linear(4, 3), None, sgd([torch.ones(1)])), {}, "must make the optimizer"),
        (lambda: classifier(meters={"error": tnl.ClassErrorMeter}), {}, "give an instance"),
        (lambda: classifier(meters={"e": tnl.MSEMeter()}, meter_inputs={"e": 1}), {}, "has a single output"),
        (
            lambda: classifier(scheduler=lr_scheduler.ReduceLROnPlateau, monitor="val/los"),
            {},
            "keys are .*val/loss",
        ),
        (
            lambda: tnl.OptimEngine(nn.Linear(4, 3), cross_entropy, torch.optim.LBFGS),
            {"accumulate_grad_batches": 2},
            "larger batch",
        ),
    ],
)
def test_mistakes_are_named(build, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(**options).fit(build(), data())
