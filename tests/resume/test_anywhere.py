"""A checkpoint holds a state between batches, wherever it is asked for and whatever else runs."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import Callback, callbacks
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import tn_lightning as tnl
from tests.resume.support import ONE_CYCLE, PLATEAU, SaveEverywhere, classifier, jitter, outcome, tagger
from tests.support import points, trainer, weights
from tn_lightning.engine.hooks import EVENTS

pytestmark = pytest.mark.filterwarnings(
    "ignore:You're resuming from a checkpoint that ended before the epoch ended",  # The engine sees to that.
    "ignore:Checkpoint directory .* exists",
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:SWA is currently only supported every epoch",
)
ACCUMULATING = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


def normalised():
    engine, data = classifier(width=6)
    engine.network.insert(1, nn.BatchNorm1d(8))
    return engine, data


def fit(build, *extra, path=None, prepare=None, seed=None, **options):
    lightning.seed_everything(int(path is not None) if seed is None else seed, verbose=False)
    engine, *data = build()
    if prepare is not None:
        prepare(engine)
    checkpointing = any(isinstance(each, callbacks.Checkpoint) for each in extra)
    running = trainer(callbacks=list(extra), enable_checkpointing=checkpointing, **options)
    running.fit(engine, *data, ckpt_path=path, weights_only=True)
    return running


def assert_same(resumed, whole, where):
    torch.testing.assert_close(
        outcome(resumed), outcome(whole), rtol=0, atol=0, msg=lambda m: f"{where}: {m}"
    )


def saving_in_hooks(paths, events=EVENTS, when=lambda state: True):
    def prepare(engine):
        for event in events:

            def save(state, event=event):
                if when(state):
                    paths.append(f"{event}-{state.stage}-{state.epoch}-{state.t}.ckpt")
                    state.trainer.save_checkpoint(paths[-1])

            getattr(engine.hooks, event)(save)

    return prepare


@pytest.mark.parametrize("build", [normalised, tagger])
def test_a_checkpoint_from_any_hook(build):
    paths = []
    prepare = saving_in_hooks(
        paths, EVENTS[:-1], lambda state: state.t in ((0, 1) if state.training else (1,))
    )
    whole = fit(build, prepare=prepare, **ACCUMULATING)
    assert {path.split("-")[0] for path in paths} >= set(EVENTS[:7])
    for path in paths:
        assert_same(fit(build, path=path, **ACCUMULATING), whole, path)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
def test_a_checkpoint_from_a_callback_inside_a_batch(hook):
    def save(trainer, *_):
        if trainer.fit_loop.total_batch_idx == 1:
            trainer.save_checkpoint("inside.ckpt")

    whole = fit(normalised, callbacks.LambdaCallback(**{hook: save}), **ACCUMULATING)
    assert_same(fit(normalised, path="inside.ckpt", **ACCUMULATING), whole, hook)


@pytest.fixture
def _ctrl_c_works_again():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    yield
    signal.signal(signal.SIGINT, handler)


def interrupt(*_):
    raise KeyboardInterrupt


def inside_the_step(action):
    """Runs the action when the second update has changed the weights, and nothing has counted it."""

    def register(state):
        state.optimizer.register_step_post_hook(lambda *_: state.trainer.global_step == 1 and action())

    return lambda engine: engine.hooks.on_start(register)


@pytest.mark.usefixtures("_ctrl_c_works_again")
@pytest.mark.parametrize(
    "prepare",
    [
        lambda engine: engine.hooks.on_forward(lambda state: state.t == 3 and interrupt()),
        lambda engine: engine.hooks.on_backward(lambda state: state.t == 3 and interrupt()),
        inside_the_step(lambda: signal.raise_signal(signal.SIGINT)),
    ],
    ids=["forward", "backward", "step"],
)
def test_ctrl_c_with_save_on_exception(prepare):
    saver = callbacks.ModelCheckpoint(".", "saved", save_on_exception=True, every_n_epochs=0)
    with pytest.raises(SystemExit):
        fit(tagger, saver, prepare=prepare, **ACCUMULATING)
    assert_same(fit(tagger, path="saved.ckpt", **ACCUMULATING), fit(tagger, **ACCUMULATING), "Ctrl-C")


def test_half_an_update_is_not_saved():
    running = []

    def prepare(engine):
        inside_the_step(lambda: running.append(engine.trainer) or 1 / 0)(engine)

    with pytest.raises(ZeroDivisionError):
        fit(tagger, prepare=prepare)
    with pytest.raises(RuntimeError, match="its update has begun; earlier checkpoints are intact"):
        running[0].save_checkpoint("torn.ckpt")
    assert not Path("torn.ckpt").exists()


def test_slurm_s_requeue_signal_in_the_middle_of_an_update(monkeypatch, tmp_path):
    whole = fit(tagger, **ACCUMULATING)
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    slurm = {
        "SLURM_NTASKS": "1",
        "SLURM_JOB_ID": "7",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
    }
    for name, value in {**slurm, "SLURM_JOB_NAME": "job", "PATH": f"{tmp_path}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    fit(tagger, prepare=inside_the_step(lambda: signal.raise_signal(signal.SIGUSR1)), **ACCUMULATING)
    assert Path("requeued").read_text() == "requeue 7\n" and torch.load("hpc_ckpt_1.ckpt")["global_step"] == 2
    assert {number: signal.getsignal(number) for number in handlers} == handlers
    assert_same(fit(tagger, seed=1, **ACCUMULATING), whole, "the requeued job finds its checkpoint")


class Backbone(tnl.OptimEngine):
    backbone = property(lambda self: self.network[0])


class OwnPlateau(Backbone):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return {"optimizer": optimizer, "lr_scheduler": PLATEAU(optimizer), "monitor": "val/loss"}


@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        (Backbone, lambda: callbacks.GradientAccumulationScheduler({1: 2})),
        (Backbone, lambda: callbacks.StochasticWeightAveraging(0.05, 2, annealing_epochs=3)),
        (Backbone, lambda: callbacks.EMAWeightAveraging(decay=0.5)),
        (Backbone, lambda: callbacks.BackboneFinetuning(1)),
        (Backbone, lambda: callbacks.EarlyStopping("val/loss", min_delta=9, patience=1)),
        (OwnPlateau, Callback),
    ],
    ids=["accumulation", "SWA", "EMA", "fine-tuning", "early stopping", "plateau"],
)
def test_lightning_s_callbacks_resume_as_if_unbroken(kind, callback):
    def build():
        engine, data = classifier(width=6)
        return kind(engine.network, cross_entropy, lr=0.05), data

    def result(running):
        rates = [group["lr"] for group in running.optimizers[0].param_groups]
        return weights(running.lightning_module), rates, running.global_step

    paths = []
    events = ["on_start_epoch", "on_forward", "on_update", "on_end_epoch"]
    prepare = saving_in_hooks(paths, events, lambda s: s.t % 3 != 2 if s.training else s.t == 0)
    saver = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = result(fit(build, callback(), saver, prepare=prepare, max_epochs=3))
    for path in [*paths, *Path().glob("epoch=*")]:
        resumed = result(fit(build, callback(), path=path, max_epochs=3))
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0, msg=lambda m, p=path: f"{p}: {m}")


class RandomlySplit(lightning.LightningDataModule):
    def __init__(self, seed=None):
        super().__init__()
        self.seed, self.whole = seed, TensorDataset(torch.arange(160.0).view(40, 4), torch.arange(40) % 3)

    def setup(self, stage):
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        self.parts = random_split(self.whole, [30, 10], generator)

    def train_dataloader(self):
        return DataLoader(self.parts[0], 10)

    def test_dataloader(self):
        return DataLoader(self.parts[1], 10)


def test_plain_loaders_are_not_tested_on_samples_that_were_trained_on():
    engine, running = tnl.SGDEngine(nn.Linear(4, 3), cross_entropy, lr=0), trainer(max_epochs=1)
    running.fit(engine, RandomlySplit(seed=0))
    running.save_checkpoint("split.ckpt")
    elsewhere = DataLoader(tnl.TensorDataset(points(9)).split({"a": 4, "b": 5})["a"])
    assert running.test(engine, elsewhere, verbose=False)
    for path in (None, "split.ckpt"):
        assert trainer().test(engine, RandomlySplit(seed=0), path, verbose=False)
        with pytest.raises(ValueError, match=r"another split.*were in the training part"):
            trainer().test(engine, RandomlySplit(), path)


@pytest.mark.parametrize("steps", [4, 5])
def test_a_resume_from_the_last_step_runs_the_last_validation(steps):
    options, ends = {"max_steps": steps, "val_check_interval": steps, "check_val_every_n_epoch": None}, []
    whole = fit(classifier, callbacks.ModelCheckpoint(".", "last", every_n_train_steps=steps), **options)
    resumed = fit(classifier, path="last.ckpt", prepare=lambda e: e.hooks.on_end(ends.append), **options)
    assert_same(resumed, whole, "last step")
    assert "val/loss" in resumed.callback_metrics and len(ends) == 1 and resumed.max_steps == steps


def stop_at_three(state):
    if state.t == 3:
        state.stop()


def test_a_run_that_a_hook_has_stopped_stays_stopped_while_the_hook_is_there():
    def prepare(engine):
        engine.hooks.on_update(stop_at_three)

    whole = fit(classifier, callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3), prepare=prepare)
    whole.save_checkpoint("ended.ckpt")
    for path in ("step=3.ckpt", "ended.ckpt"):
        assert_same(fit(classifier, path=path, prepare=prepare), whole, path)
        assert fit(classifier, path=path).global_step == 5


def test_a_run_that_ran_out_of_time_goes_on_with_more():
    fit(classifier, SaveEverywhere("."), max_time=timedelta(0), min_steps=2).save_checkpoint("late.ckpt")
    assert fit(classifier, SaveEverywhere("."), path="late.ckpt", max_time="01:00:00:00").global_step == 5


class Shuffled(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(tnl.TensorDataset(points(12)).sample(self.draw(12)))


JITTERED = tnl.TensorDataset(points(12)).transform(jitter, key="input")
PLAIN_LOADERS = {
    "shuffled": lambda: DataLoader(JITTERED, 4, shuffle=True),
    "own generator": lambda: DataLoader(
        JITTERED, 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "workers": lambda: DataLoader(JITTERED, 4, shuffle=True, num_workers=1),
    "stream": lambda: DataLoader(Shuffled(torch.randperm), 4),
}


@pytest.mark.parametrize(
    ("loader", "scheduler"), [*((name, PLATEAU) for name in PLAIN_LOADERS), ("workers", ONE_CYCLE)]
)
def test_a_plain_loader_resumes_inside_its_epoch(loader, scheduler):
    def build():
        return classifier(scheduler)[0], PLAIN_LOADERS[loader](), DataLoader(tnl.TensorDataset(points(4)), 4)

    paths = []
    prepare = saving_in_hooks(
        paths, ["on_forward", "on_update"], lambda s: s.training and s.t in (0, 1, 3, 4)
    )
    whole = fit(build, prepare=prepare, max_epochs=2)
    for path in paths:
        assert_same(fit(build, path=path, max_epochs=2), whole, path)


@pytest.mark.parametrize(
    "loader",
    [
        lambda seed: DataLoader(JITTERED, 4 - seed),
        lambda seed: DataLoader(
            Shuffled(lambda n: torch.randperm(n, generator=torch.Generator().manual_seed(seed))), 4
        ),
    ],
    ids=["another batch size", "an order of its own"],
)
def test_an_epoch_that_does_not_come_out_the_same_is_refused(loader):
    fit(lambda: (classifier(None)[0], loader(0)), max_steps=1).save_checkpoint("saved.ckpt")
    with pytest.raises(ValueError, match="another order or length.*end of an epoch"):  # noqa: RUF043
        fit(lambda: (classifier(None)[0], loader(1)), path="saved.ckpt", max_steps=3)


def test_the_engine_knows_its_split_without_the_data_module():
    def parts(seed):
        return tnl.TensorDataset(points(20)).shuffle(seed).split({"train": 0.8, "test": 0.2})

    def load():
        return tnl.SGDEngine.load_from_checkpoint(
            "weights.ckpt", network=nn.Linear(4, 3), criterion=cross_entropy
        )

    (running := trainer()).fit(
        tnl.SGDEngine(nn.Linear(4, 3), cross_entropy, 0.1), DataLoader(parts(0)["train"], 4)
    )
    running.save_checkpoint("weights.ckpt", weights_only=True)
    running.save_checkpoint("whole.ckpt")
    for free in (parts(0)["test"], tnl.TensorDataset(points(5, seed=1))):
        assert trainer().test(load(), DataLoader(free, 4), verbose=False)[0]["test/loss"] > 0
    with pytest.raises(ValueError, match="another split"):
        trainer().test(load(), tnl.DataModule(test=parts(1)["test"], batch_size=4))
    with pytest.raises(ValueError, match="another split"):
        trainer(max_epochs=2).fit(load(), DataLoader(parts(1)["train"], 4), ckpt_path="whole.ckpt")
    (running := trainer()).fit(load(), DataLoader(parts(1)["train"], 4))
    assert running.global_step == 4
