"""Parameter groups, several optimizers, frozen parameters, schedulers and loss scaling."""

import copy
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import tn_lightning as tnl
from tests.engine.support import classifier, data
from tests.resume.support import SaveEverywhere
from tests.support import points, trainer, weights


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))


def by_shape(parameters):
    return [
        SGD([p for p in parameters if p.ndim == 2], 0.1, 0.9),
        Adam([p for p in parameters if p.ndim == 1], 0.01),
    ]


@pytest.mark.parametrize("factory", [by_shape, [lambda p: by_shape(p)[0], lambda p: by_shape(p)[1]]])
def test_several_optimizers_step_on_one_loss_with_clipping_a_scheduler_and_a_resume(factory):
    halve, plain = partial(lr_scheduler.ExponentialLR, gamma=0.5), two_layers()
    optimizers = by_shape(list(plain.parameters()))
    schedulers = list(map(halve, optimizers))
    for batch in data(12).train_dataloader():
        plain.zero_grad()
        cross_entropy(plain(batch["input"]), batch["target"]).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        for each in (*optimizers, *schedulers):
            each.step()
    saver = SaveEverywhere(".")
    for path in (None, "./1.ckpt", "./2.ckpt"):
        engine = tnl.OptimEngine(
            two_layers(), cross_entropy, factory, scheduler=halve, scheduler_interval="step"
        )
        trainer(gradient_clip_val=0.1, callbacks=[] if path else [saver]).fit(
            engine, data(12), ckpt_path=path
        )
        torch.testing.assert_close(weights(engine), weights(plain))


def test_optimizers_that_share_a_parameter_are_refused():
    with pytest.raises(ValueError, match="no parameter is in two"):
        trainer().fit(tnl.OptimEngine(two_layers(), cross_entropy, [SGD, Adam]), data())


def test_lr_reaches_every_group_without_a_rate_of_its_own():
    def grouped(parameters, first=None):
        groups = [{"params": [each]} for each in parameters]
        groups[1]["weight_decay"], groups[2]["lr"] = 0, 1e-3
        return AdamW(groups[first:][:1] if first else groups)

    (fit := trainer()).fit(tnl.OptimEngine(two_layers(), cross_entropy, grouped, lr=3e-5), data())
    assert [group["lr"] for group in fit.optimizers[0].param_groups] == [3e-5, 3e-5, 1e-3, 3e-5]
    with pytest.raises(ValueError, match="every parameter group has its own rate"):
        trainer().fit(tnl.OptimEngine(two_layers(), cross_entropy, partial(grouped, first=2), lr=1), data())


def unfreezing(optimizer=Adam):
    engine = tnl.OptimEngine(two_layers(), cross_entropy, optimizer)
    engine.network[0].requires_grad_(False)
    engine.hooks.on_sample(lambda state: state.network[0].requires_grad_(state.t >= 2), stage="train")
    return engine


def test_a_layer_that_a_hook_unfreezes_trains_from_then_on_also_over_a_resume():
    plain = two_layers()
    optimizer = Adam(plain.parameters())
    for step, batch in enumerate(data(16).train_dataloader()):
        plain[0].requires_grad_(step >= 2).zero_grad()
        optimizer.zero_grad()
        cross_entropy(plain(batch["input"]), batch["target"]).backward()
        optimizer.step()
    saver = SaveEverywhere(".")
    for path in (None, "./1.ckpt", "./3.ckpt"):
        trainer(callbacks=[] if path else [saver]).fit(engine := unfreezing(), data(16), ckpt_path=path)
        assert torch.equal(weights(engine), weights(plain))
    assert len(torch.load("1.ckpt")["optimizer_states"][0]["param_groups"][0]["params"]) == 2
    with pytest.raises(ValueError, match=r"network\.0\.weight was unfrozen.*add_param_group"):
        trainer().fit(unfreezing(lambda ps: Adam([{"params": [p]} for p in ps])), data(16))


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.MultiStepLR, milestones=[2]),
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
        partial(lr_scheduler.CosineAnnealingLR, T_max=3),
    ],
)
def test_a_scheduler_that_may_mean_epochs_needs_its_interval_said(scheduler):
    with pytest.raises(ValueError, match="scheduler_interval='epoch' or"):
        trainer().fit(classifier(scheduler=scheduler), data())


def test_plateau_watches_a_key_that_the_module_logs_at_the_epoch_s_end():
    class Logging(tnl.SGDEngine):
        def on_train_epoch_end(self):
            self.log("own", 1.0)

    plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0)
    engine, fit = (
        Logging(nn.Linear(4, 3), cross_entropy, 1, scheduler=plateau, monitor="own"),
        trainer(max_epochs=3),
    )
    fit.fit(engine, data())
    assert fit.optimizers[0].param_groups[0]["lr"] == 0.25


def test_a_scheduler_of_numpy_numbers_leaves_a_checkpoint_that_loads():
    def run(path, epochs):
        torch.manual_seed(0)
        engine = classifier(scheduler=partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: np.cos(step / 9)))
        (fit := trainer(max_epochs=epochs)).fit(engine, data(), ckpt_path=path, weights_only=True)
        fit.save_checkpoint(f"{epochs}.ckpt")
        return weights(engine)

    run(None, 1)
    assert torch.equal(run("1.ckpt", 2), run(None, 2))


@pytest.mark.parametrize(
    "limits", [({"max_epochs": 2}, {"max_epochs": 3}), ({"max_steps": 4}, {"max_steps": 5})]
)
def test_a_one_cycle_run_is_not_extended(limits):
    def engine():
        return classifier(scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1))

    (first := trainer(callbacks=[SaveEverywhere(".")], **limits[0])).fit(whole := engine(), data())
    cures = rf"made for the old length.*max_steps={first.global_step},.*load_from_checkpoint"
    with pytest.raises(ValueError, match=cures):
        (fit := trainer(**limits[1])).fit(engine(), data(), ckpt_path="1.ckpt")
    assert fit.global_step == 1
    trainer(**limits[1] | {"max_steps": first.global_step}).fit(cured := engine(), data(), ckpt_path="1.ckpt")
    assert torch.equal(weights(cured), weights(whole))


def test_lr_find_runs_until_it_diverges():
    engine = tnl.SGDEngine(two_layers(), lambda output, target: output.square().mean(), lr=0.1)
    found = Tuner(trainer()).lr_find(engine, data(400), min_lr=1e-4, max_lr=1e6, early_stop_threshold=None)
    assert not np.isfinite(found.results["loss"][-1]) and 1e-4 < found.suggestion() < 10
    assert weights(engine).isfinite().all()


def test_a_fused_optimizer_under_a_loss_scaler_logs_and_fires_as_an_unfused_one():
    results = []
    for fused in (False, True):
        engine, updates = tnl.OptimEngine(two_layers(), cross_entropy, partial(Adam, fused=fused)), []
        engine.hooks.on_backward(lambda state: state.t == 1 and state.network[0].weight.grad.fill_(torch.inf))
        engine.hooks.on_update(lambda state, updates=updates: updates.append(state.t))
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        (fit := trainer(plugins=[precision], logger=CSVLogger("."))).fit(engine, data(12))
        results.append((updates, fit.callback_metrics["train/grad_norm"]))
    assert results[0][0] == [1, 3]
    torch.testing.assert_close(*results, rtol=1e-2, atol=0)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("several", [False, True])
def test_a_fused_optimizer_is_clipped_like_a_plain_one_in_mixed_precision(precision, several):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        make = partial(SGD, lr=1.0, fused=fused)
        factory = (lambda given, make=make: [make(given[:2]), make(given[2:])]) if several else make
        engine = tnl.OptimEngine(two_layers(), cross_entropy, factory)
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0) if precision == "16-mixed" else None
        trainer(plugins=[MixedPrecision(precision, "cpu", scaler)], gradient_clip_val=0.05).fit(
            engine, data(12)
        )
        results.append(weights(engine))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


def test_a_compiled_submodule_s_checkpoint_fits_the_plain_network_and_back():
    def build(*compiled):
        network = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), nn.Linear(5, 3))
        for index in compiled:
            network[index] = torch.compile(network[index], backend="eager")
        return tnl.SGDEngine(torch.compile(network, backend="eager") if 1 in compiled else network, None, 1)

    saved = build(0)
    assert list(saved.state_dict()) == list(build().state_dict())
    for engine in (build(), build(0), build(0, 1)):
        engine.load_state_dict(saved.state_dict())
        assert torch.equal(weights(engine), weights(saved))


class Points(tnl.DataModule):
    def __init__(self):
        super().__init__(*[tnl.TensorDataset(points(8))] * 2, batch_size=4)


@pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter", "ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning"
)
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (tnl.Engine, ""),
        (tnl.SGDEngine, "  lr: 0.1\n"),
        (
            tnl.OptimEngine,
            "  optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.1}}\n"
            "  scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 1}}\n"
            "  scheduler_interval: epoch\n",
        ),
    ],
)
def test_stock_lightning_cli_builds_an_engine(kind, more):
    Path("engine.yaml").write_text(
        "trainer: {max_epochs: 1, accelerator: cpu, logger: false, enable_progress_bar: false}\n"
        "model:\n"
        "  network: {class_path: torch.nn.Linear, init_args: {in_features: 4, out_features: 3}}\n"
        "  criterion: {class_path: torch.nn.CrossEntropyLoss}\n"
        "  meters: {error: {class_path: tn_lightning.ClassErrorMeter}}\n" + more
    )
    cli = LightningCLI(
        kind, Points, args=["--config", "engine.yaml"], run=False, seed_everything_default=False
    )
    before = copy.deepcopy(weights(cli.model))
    run = lightning.Trainer.validate if kind is tnl.Engine else lightning.Trainer.fit
    run(cli.trainer, cli.model, datamodule=cli.datamodule)
    assert "val/error" in cli.trainer.callback_metrics
    assert torch.equal(weights(cli.model), before) == (kind is tnl.Engine)


def test_optimizers_are_made_without_a_trainer():
    halving = partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)
    engine = tnl.OptimEngine(nn.Linear(2, 2), lr=0.3, scheduler=halving, scheduler_interval="epoch")
    assert engine.configure_optimizers()["optimizer"].param_groups[0]["lr"] == 0.3
