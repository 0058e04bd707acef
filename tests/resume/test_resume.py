from collections import namedtuple
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tests.resume.support import (
    EXPERIMENTS,
    PLATEAU,
    Diary,
    SaveEverywhere,
    classifier,
    jitter,
    outcome,
    tagger,
)
from tests.support import Tagger, curve, documents, points, trainer, weights

SETTINGS = {
    "plain": ({}, {"max_epochs": 2}),
    "accumulating": (
        {},
        {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 2, "gradient_clip_val": 0.5},
    ),
    "max_steps": ({}, {"max_steps": 12, "val_check_interval": 3, "check_val_every_n_epoch": None}),
    "plateau": ({"scheduler": PLATEAU}, {"max_epochs": 3, "limit_train_batches": 2}),
    "rare validation": (
        {"scheduler": PLATEAU},
        {"max_epochs": 4, "limit_train_batches": 1, "check_val_every_n_epoch": 2},
    ),
}


def run(build, seed, *callbacks, path=None, **options):
    lightning.seed_everything(seed, verbose=False)
    diary = Diary()
    fit = trainer(callbacks=[diary, *callbacks], **options)
    fit.fit(*build(), ckpt_path=path, weights_only=True)
    return fit, diary.entries


def assert_resumes(build, paths, whole, entries, **options):
    assert paths
    for path in paths:
        fit, resumed = run(build, 1, path=path, **options)
        if fit.global_step == options.get("max_steps") == torch.load(path)["global_step"]:
            assert torch.equal(weights(fit.lightning_module), weights(whole.lightning_module))
            continue  # The Trainer has nothing left to do, and runs no hook.
        assert resumed == entries, path
        if resumed != torch.load(path)["callbacks"]["Diary"]["entries"]:
            torch.testing.assert_close(
                outcome(fit), outcome(whole), atol=0, rtol=0, msg=lambda m, p=path: f"{p}: {m}"
            )


@pytest.mark.parametrize(
    ("experiment", "setting"),
    [("classifier", name) for name in SETTINGS]
    + [
        ("tagger", "max_steps"),
        ("tagger", "accumulating"),
        ("plain tagger", "plain"),
        ("labelled", "accumulating"),
        ("horizon", "accumulating"),
    ],
)
def test_every_checkpoint_resumes_to_the_same_bits(experiment, setting, device):
    arguments, options = SETTINGS[setting]
    options = options | {"accelerator": device}

    def build():
        return EXPERIMENTS[experiment](**arguments)

    saver = SaveEverywhere(".")
    whole, entries = run(build, 0, saver, **options)
    assert_resumes(build, saver.paths, whole, entries, **options)


@pytest.mark.parametrize("experiment", [classifier, tagger])
def test_workers_resume_with_one_cycle_after_batch_2(experiment):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    whole, entries = run(experiment, 0, saver, max_epochs=2, enable_checkpointing=True)
    for path in ("step=2.ckpt", "step=8.ckpt"):
        saver = ModelCheckpoint(".", "again", every_n_train_steps=2, save_top_k=-1)
        with pytest.warns(UserWarning, match="exists and is not empty"):
            fit, resumed = run(
                lambda: experiment(workers=2), 1, saver, path=path, max_epochs=2, enable_checkpointing=True
            )
        assert resumed == entries and torch.equal(
            weights(fit.lightning_module), weights(whole.lightning_module)
        )


@pytest.mark.parametrize("experiment", [classifier, tagger])
@pytest.mark.parametrize("stop", [1, 3, 5, 7])
def test_a_run_stopped_by_max_steps_goes_on_inside_its_epoch(experiment, stop):
    def build():
        return experiment(scheduler=PLATEAU)

    whole, entries = run(build, 0, max_epochs=3)
    stopped, _ = run(build, 0, max_steps=stop)
    stopped.save_checkpoint("stopped.ckpt")
    assert_resumes(build, ["stopped.ckpt"], whole, entries, max_epochs=3)


def test_checkpoints_written_by_hooks_resume_too():
    paths = []

    class Saving(tnl.HookCallback):
        def on_update(self, state):
            paths.append(f"{len(paths)}.ckpt")
            state.trainer.save_checkpoint(paths[-1])

        on_start_epoch = on_end_epoch = on_update

    whole, entries = run(tagger, 0, Saving(), max_epochs=2)
    assert_resumes(tagger, paths, whole, entries, max_epochs=2)


def test_early_stopping_finds_its_figure_after_a_resume_behind_the_validation():
    saver = SaveEverywhere(".")
    options = {"max_epochs": 9, "limit_train_batches": 1}

    def stopper():
        return EarlyStopping("val/loss", min_delta=9, patience=2)

    run(classifier, 0, saver, stopper(), **options)
    assert run(classifier, 1, stopper(), path=saver.paths[3], **options)[0].current_epoch == 3


def test_a_plain_loader_resumes_at_the_end_of_its_epoch():
    def build():
        return classifier()[0], DataLoader(tnl.TensorDataset(points(8)), 4, shuffle=True)

    saver = SaveEverywhere(".")
    whole, entries = run(build, 0, saver, max_epochs=2)
    assert_resumes(build, saver.paths[2:4], whole, entries, max_epochs=2)


@pytest.mark.parametrize("keep", [None, lambda sample: sample["target"] > 0], ids=["sized", "filtered"])
def test_an_iterator_is_walked_to_its_place(keep):
    def build():
        engine = classifier(scheduler=PLATEAU)[0]
        iterator = tnl.DatasetIterator(
            tnl.TensorDataset(points(14)).transform(jitter, key="input"), filter=keep
        )
        return engine, tnl.DataModule(iterator, tnl.TensorDataset(points(3)), batch_size=4)

    saver = SaveEverywhere(".")
    whole, entries = run(build, 0, saver, max_epochs=2)
    assert_resumes(build, saver.paths, whole, entries, max_epochs=2)


def test_skipped_samples_are_not_loaded():
    loaded = []

    def build():
        engine, _ = classifier()
        dataset = tnl.ListDataset(range(20), lambda index: loaded.append(index) or (torch.ones(4), 0))
        return engine, tnl.DataModule(dataset, batch_size=4)

    saver = SaveEverywhere(".")
    run(build, 0, saver)
    last = loaded[-8:]
    loaded.clear()
    run(build, 1, path=saver.paths[3])
    assert loaded == last


def test_a_state_of_any_class_is_saved_as_tensors():
    Memory = namedtuple("Memory", "hidden cell")

    class Named(Tagger):
        def forward(self, input, state, reset):
            output, state = super().forward(input, state and (state["m"].hidden, state["m"].cell), reset)
            return output, {"m": Memory(*state)}

    def build():
        return tagger(network=Named)

    saver = SaveEverywhere(".")
    whole, entries = run(build, 0, saver)
    assert_resumes(build, saver.paths[2:3], whole, entries)


@pytest.mark.parametrize("kind", ["TensorBoardLogger", "Log"])
def test_the_tensorboard_curve_continues(kind):
    def options(folder):
        logger = (
            tnl.Log(on_flush=[tnl.TensorBoardView(folder)])
            if kind == "Log"
            else TensorBoardLogger(folder, "", "")
        )
        return {"logger": logger, "max_epochs": 2, "log_every_n_steps": 2}

    run(classifier, 0, **options("whole"))
    saver = SaveEverywhere(".")
    run(classifier, 0, saver, **options("broken"))
    for file in Path("broken").glob("events.*"):  # Files are read by name, whose time is in whole seconds.
        file.rename(file.with_name("events.out.tfevents.0"))
    run(classifier, 1, path=saver.paths[3], **options("broken"))
    for tag in ("train/loss", "val/loss", "train/error", "lr"):
        assert curve("broken", tag) == curve("whole", tag), tag


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: tnl.SequenceDataModule(documents([9, 9]), lanes=1, chunk=3), "total lanes was 2 and is 1"),
        (lambda: tnl.SequenceDataModule(documents([9, 9]), lanes=2, chunk=4), "chunk was 3 and is 4"),
        (lambda: tnl.SequenceDataModule(documents([9, 9, 1]), lanes=2, chunk=3), "data size was 2 and is 3"),
        (lambda: tnl.SequenceDataModule(documents([8, 10]), lanes=2, chunk=3), "checksum of the lengths"),
        (lambda: tnl.SequenceDataModule(documents([9, 9]), lanes=2, chunk=3, seed=5), "seed was 0 and is 5"),
        (
            lambda: tnl.DataModule(tnl.TensorDataset(points(17)), batch_size=5),
            "total batch size was 4 and is 5",
        ),
    ],
)
def test_a_resume_on_other_data_says_what_differs(module, message):
    def build():
        if isinstance(module(), tnl.DataModule):
            return classifier()
        return tagger()[0], tnl.SequenceDataModule(documents([9, 9]), lanes=2, chunk=3)

    run(build, 0, max_steps=2)[0].save_checkpoint("saved.ckpt")
    with pytest.raises(ValueError, match=f"{message}.*load_from_checkpoint"):
        run(lambda: (build()[0], module()), 1, path="saved.ckpt", max_steps=4)
    engine = build()[0]
    engine = type(engine).load_from_checkpoint(
        "saved.ckpt", network=engine.network, criterion=nn.CrossEntropyLoss()
    )
    (fit := trainer(max_steps=1)).fit(engine, module())
    assert fit.global_step == 1


@pytest.mark.parametrize("part", ["tn_lightning", "DataModule"])
def test_a_later_format_is_refused(part):
    run(classifier, 0, max_steps=2)[0].save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt")
    saved[part]["format"] += 1
    torch.save(saved, "saved.ckpt")
    with pytest.raises(ValueError, match=f"has format {saved[part]['format']}.*upgrade"):
        run(classifier, 0, path="saved.ckpt", max_steps=4)
