"""What both data modules do alike."""

import os
import pickle
import random

import lightning
import numpy as np
import psutil
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn

import tn_lightning as tnl
from tests.loading.streams import Continuing, own_generator
from tests.loading.support import Noting, SaveEachBatch, Validating, engine, flat, numbered, numbers
from tests.support import points, trainer

MODULES = {
    "samples": lambda **options: tnl.DataModule(numbers(10), batch_size=4, **options),
    "sequences": lambda **options: tnl.SequenceDataModule(
        numbered([4, 3, 2, 1]), lanes=2, chunk=2, **options
    ),
}
both = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


@pytest.mark.parametrize("kind", ["engine", Noting, Validating])
def test_a_fit_without_validation_data_warns_of_nothing(kind):
    data = tnl.DataModule(tnl.TensorDataset(points(8)), batch_size=4)
    module = tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.1) if kind == "engine" else kind()
    (fit := trainer(max_epochs=2)).fit(module, data)
    assert fit.global_step == 4 and data.val is None
    with pytest.raises(ValueError, match="has no val data"):
        trainer().validate(Validating(), data)


@both
@pytest.mark.parametrize("estimates", [False, True])
def test_a_plain_module_resumes_at_its_position_whatever_passes_its_hooks_make(build, estimates):
    class Peeking(Noting):
        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches == 6
            return super().configure_optimizers()

        def on_train_start(self, *_):
            for loader in (self.trainer.train_dataloader, self.trainer.datamodule.train_dataloader()):
                assert len(set(flat(loader))) == 10

        on_train_epoch_start = on_train_batch_start = on_train_start

    trainer(max_epochs=2, callbacks=[SaveEachBatch()]).fit(whole := Noting(), build())
    for name, done in [*((step, step) for step in range(1, 6)), ("end-0", 3)]:
        lightning.seed_everything(done, verbose=False)
        trainer(max_epochs=2).fit(rest := Peeking(), build(), ckpt_path=f"{name}.ckpt")
        assert rest.seen == whole.seen[done:], name


class Corpus(torch.utils.data.Dataset):
    def __init__(self, count: int):
        self.samples = numbered([3] * count)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (tnl.DataModule, {"batch_size": 2}),
        (tnl.SequenceDataModule, {"lanes": 2, "chunk": 3, "stream": False}),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Lightning's own use of jsonargparse.
def test_lightning_s_own_command_line_builds_it(module, settings, monkeypatch):
    monkeypatch.setattr("sys.argv", ["program"])
    train = {"class_path": f"{__name__}.Corpus", "init_args": {"count": 4}}
    with open("config.yaml", "w") as file:
        yaml.safe_dump({"seed_everything": 1, "data": {"train": train, **settings}}, file)
    cli = LightningCLI(Noting, module, args=["--config", "config.yaml"], run=False, save_config_callback=None)
    trainer().fit(cli.model, cli.datamodule)
    assert len(cli.model.seen) == 2


@pytest.mark.parametrize("build", [*MODULES.values(), lambda: tnl.DataModule(Continuing(10), batch_size=4)])
def test_a_loader_that_has_run_can_be_sent_to_a_spawned_process(build):
    loader = build().train_dataloader()
    flat(loader)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader)


def test_seed_everything_may_come_after_the_module_is_built():
    one, two = MODULES["samples"](), MODULES["samples"]()
    lightning.seed_everything(5, verbose=False)
    assert one.seed == two.seed == 5


def test_a_loader_without_a_trainer_goes_on_from_its_state():
    loader = MODULES["samples"]().train_dataloader()
    flat(loader)
    next(walk := iter(loader))
    (other := MODULES["samples"]().train_dataloader()).load_state_dict(loader.state_dict())
    assert flat(other) == flat(walk) and flat(other) == flat(loader)


@pytest.mark.parametrize("kind", [tnl.DataModule, tnl.SequenceDataModule])
def test_data_may_be_built_in_prepare_data_and_setup(kind):
    class Late(kind):
        def prepare_data(self):
            torch.save(torch.arange(12), "values.pt")

        def setup(self, stage):
            values = torch.load("values.pt")
            samples = [
                {"input": each, "target": each}
                for each in (values if kind is tnl.DataModule else values.view(6, 2))
            ]
            if stage == "fit":
                self.train, self.val = samples, samples[:2]
            else:
                self.test = self.predict = samples[:1]

    class Counting(Validating):
        def validation_step(self, batch):
            self.log("validated", 1.0, batch_size=1)

    def data():
        return Late(batch_size=4) if kind is tnl.DataModule else Late(lanes=2, chunk=2)

    (fit := trainer(callbacks=[SaveEachBatch()])).fit(whole := Counting(), data())
    assert sorted(np.ravel(whole.seen)) == list(range(12)) and "validated" in fit.callback_metrics
    trainer().fit(rest := Counting(), data(), ckpt_path="1.ckpt")
    assert rest.seen == whole.seen[1:]
    assert trainer().predict(rest, data(), ckpt_path="1.ckpt")[0][0] == 0


@pytest.mark.parametrize(
    "data",
    [
        MODULES["samples"],
        MODULES["sequences"],
        lambda: tnl.DataModule(numbers(20).balance("target"), batch_size=4),
        lambda: tnl.DataModule(numbers(20).shuffle().batch(4)),
        lambda: tnl.DataModule(own_generator(20)),
        lambda: tnl.DataModule(Continuing(20), batch_size=4),
        lambda: tnl.SequenceDataModule(numbered([80]), lanes=2, chunk=4, stream=True),
    ],
    ids=["samples", "sequences", "balanced", "batched", "DataLoader", "stateful", "stream"],
)
def test_overfit_batches_repeats_the_same_batches(data):
    trainer(max_epochs=3, overfit_batches=2).fit(module := Noting(), data())
    assert module.seen == module.seen[:2] * 3 and module.seen[0] != module.seen[1]


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("event", ["on_train_epoch_start", "on_train_batch_start"])
def test_a_dataset_that_a_hook_resamples_resumes_as_unbroken(sequences, event):
    def run(path=None):
        lightning.seed_everything(1 if path else 0, verbose=False)
        dataset = (tnl.TableDataset(numbered([1, 2] * 6)) if sequences else numbers(12)).shuffle()
        options = {"lanes": 2, "chunk": 3, "refill": "step"} if sequences else {"batch_size": 4}
        data, module = (tnl.SequenceDataModule if sequences else tnl.DataModule)(dataset, **options), Noting()
        setattr(module, event, lambda *_: dataset.resample() and None)
        trainer(max_epochs=3, callbacks=[] if path else [SaveEachBatch()]).fit(module, data, ckpt_path=path)
        return module.seen

    whole = run()
    assert len({value for batch in whole[3:6] for value in batch}) == (18 if sequences else 12)
    assert run("4.ckpt") == whole[4:] and run("end-0.ckpt") == whole[3:]


def test_an_engine_resumes_a_dataset_that_on_start_epoch_resamples():
    def run(path=None):
        dataset, module = numbers(12).shuffle(seed=0), engine()
        module.hooks.on_start_epoch(lambda _: dataset.resample())
        fit = trainer(max_epochs=3, callbacks=[] if path else [SaveEachBatch()])
        fit.fit(module, tnl.DataModule(dataset, batch_size=4), ckpt_path=path)
        return module.seen

    whole = run()
    assert run("4.ckpt") == whole[4:] and run("end-1.ckpt") == whole[6:]


def test_sampling_with_replacement_draws_anew_each_epoch():
    loader = tnl.DataModule(numbers(100).shuffle(replacement=True), batch_size=50, seed=0).train_dataloader()
    assert len({value for _ in range(20) for value in flat(loader)}) == 100


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("sequences", [False, True])
def test_workers_draw_anew_each_epoch_and_stay_only_if_asked(sequences, persistent):
    own, before = np.random.default_rng(), set(psutil.Process().children())

    def mark(_):
        return {
            "input": torch.tensor([os.getpid() + own.random()], dtype=torch.float64),
            "target": torch.zeros(1),
        }

    dataset, options = numbers(2).transform(mark), {"num_workers": 1, "persistent_workers": persistent}
    kind, size = (
        (tnl.SequenceDataModule, {"lanes": 2, "chunk": 1})
        if sequences
        else (tnl.DataModule, {"batch_size": 2})
    )
    trainer(max_epochs=3).fit(module := Noting(), data := kind(dataset, **size, **options))
    marks = np.ravel(module.seen[1:])  # The first sequence is read by the loader itself.
    assert len(set(marks % 1)) == 4 and len(set(marks // 1)) == (1 if persistent else 2)
    assert all(
        "resource_tracker" in str(each.cmdline()) for each in set(psutil.Process().children()) - before
    )
    assert data.train is dataset


def test_persistent_workers_follow_a_resample():
    epochs = {}
    for workers in (0, 1):
        dataset = numbers(8).shuffle(seed=0)
        data = tnl.DataModule(
            dataset, batch_size=4, shuffle=False, num_workers=workers, persistent_workers=True
        )
        loader, epochs[workers] = data.train_dataloader(), []
        for _ in range(2):
            epochs[workers].append(flat(loader))
            dataset.resample()
        data.teardown("fit")
    assert epochs[0] == epochs[1] and epochs[0][0] != epochs[0][1]


def test_collate_fn_gets_a_list_of_samples_and_its_draws_follow_the_seed():
    def pad(samples):
        width = max(len(each["ids"]) for each in samples)
        return [each["ids"] + [0] * (width - len(each["ids"])) for each in samples], random.random()

    samples = [{"ids": [1] * length} for length in (1, 3, 2)]
    alone, helped = (
        tnl.DataModule(samples, batch_size=2, collate_fn=pad, shuffle=False, seed=0, num_workers=n)
        for n in (0, 1)
    )
    loader = pickle.loads(pickle.dumps(alone)).train_dataloader()
    first, second = list(loader), list(loader)
    assert [rows for rows, _ in first] == [[[1, 0, 0], [1, 1, 1]], [[1, 1]]]
    assert first == list(helped.train_dataloader()) != second


def test_drop_last_is_for_training_and_eval_batch_size_for_the_rest():
    data = tnl.DataModule(*[numbers(10)] * 4, batch_size=4, eval_batch_size=6, drop_last=True, seed=0)
    loaders = (
        data.train_dataloader(),
        data.val_dataloader(),
        data.test_dataloader(),
        data.predict_dataloader(),
    )
    assert [[len(batch["input"]) for batch in each] for each in loaders] == [[4, 4], [6, 4], [6, 4], [6, 4]]
    assert len(loaders[0]) == 2 and len({value for _ in range(5) for value in flat(loaders[0])}) == 10
    with pytest.raises(ValueError, match="drop_last leaves nothing"):
        len(tnl.DataModule(numbers(3), batch_size=4, drop_last=True).train_dataloader())
    with pytest.raises(ValueError, match="batches that it makes itself"):
        tnl.DataModule(numbers(3).batch(2), drop_last=True)


@both
def test_pin_memory_changes_no_value(build, device):
    batches = list(build(pin_memory=True, seed=0).train_dataloader())
    assert flat(batches) == flat(build(seed=0).train_dataloader())
    assert device == "cpu" or all(batch["input"].is_pinned() for batch in batches)


@pytest.mark.parametrize(
    ("data", "indices"),
    [
        (lambda: tnl.DataModule(predict=numbers(5), batch_size=2), [[0, 1], [2, 3], [4]]),
        (
            lambda: tnl.SequenceDataModule(predict=numbered([1, 4, 2]), lanes=2, chunk=2, refill="step"),
            [[0, 1, 2], [1, 2]],
        ),
    ],
    ids=MODULES,
)
def test_a_prediction_writer_gets_indices(data, indices):
    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            written.append(batch_indices)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            written.append(batch_indices)

    trainer(callbacks=[Writer("batch_and_epoch")]).predict(Noting(), data(), return_predictions=False)
    assert written == [*indices, [indices]]


@pytest.mark.parametrize(("reload", "sizes"), [(0, [4, 4, 4]), (1, [4, 2, 1])])
@pytest.mark.parametrize("setting", ["chunk", "batch_size"])
def test_a_changed_size_takes_effect_at_a_reload_and_no_position_is_lost(setting, reload, sizes):
    class Halving(Noting):
        def on_train_epoch_end(self):
            setattr(data, setting, getattr(data, setting) // 2 or 1)

    data = (
        tnl.SequenceDataModule(numbered([16]), lanes=1, chunk=4)
        if setting == "chunk"
        else tnl.DataModule(numbers(16), batch_size=4)
    )
    trainer(max_epochs=3, reload_dataloaders_every_n_epochs=reload).fit(module := Halving(), data)
    assert [len(batch) for batch in module.seen] == [size for size in sizes for _ in range(16 // size)]


def test_a_dataset_that_grows_needs_a_reload_and_resumes_with_one():
    def run(reload, path=None):
        split, module = numbers(12).split({"small": 4, "large": 8}), Noting()
        split.select("small")
        module.on_train_epoch_end = lambda: split.select("large")
        fit = trainer(max_epochs=3, reload_dataloaders_every_n_epochs=reload, callbacks=[SaveEachBatch()])
        fit.fit(module, tnl.DataModule(split, batch_size=4), ckpt_path=path)
        return module.seen

    whole = run(reload=1)
    assert len(whole) == 5 and run(1, "2.ckpt") == whole[2:] and run(1, "end-1.ckpt") == whole[3:]
    with pytest.raises(ValueError, match="reload_dataloaders_every_n_epochs"):
        run(reload=0)


def test_the_tuner_scales_the_batch_size_and_training_then_starts_at_the_start():
    data, fit = tnl.DataModule(numbers(64), batch_size=1), trainer()
    size = Tuner(fit).scale_batch_size(module := Noting(), datamodule=data, steps_per_trial=2, max_trials=2)
    module.seen.clear()
    fit.fit(module, data)
    assert size == data.batch_size == len(module.seen[0]) > 1
    assert sorted(value for batch in module.seen for value in batch) == list(range(64))
