"""A checkpoint knows the split that it was trained on."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, random_split

import tn_lightning as tnl
from tests.loading.support import SaveEachBatch, Validating, engine, numbered, numbers
from tests.support import trainer, weights

SHARES = {"train": 0.5, "val": 0.25, "test": 0.25}

WRAPPED = {
    "dataset": lambda parts: tnl.DataModule(*parts, batch_size=4),
    "DataLoader": lambda parts: tnl.DataModule(*(DataLoader(each, 4) for each in parts)),
    "iterator": lambda parts: tnl.DataModule(*map(tnl.DatasetIterator, parts), batch_size=4),
}


def parts(source, seed=None):
    split = source.shuffle(seed=seed).split(SHARES)
    return [split[name] for name in SHARES]


def saved(data, **options):
    (fit := trainer(**options)).fit(Validating(), data)
    fit.save_checkpoint("saved.ckpt", weights_only=False)


def assert_refused(data, message="another split"):
    for task in ("fit", "validate", "test"):
        with pytest.raises(ValueError, match=message):
            getattr(trainer(max_epochs=2), task)(Validating(), datamodule=data, ckpt_path="saved.ckpt")


def assert_accepted(data):
    for task in ("validate", "test"):
        getattr(trainer(), task)(Validating(), datamodule=data, ckpt_path="saved.ckpt", weights_only=True)
    trainer(max_epochs=2).fit(rest := Validating(), data, ckpt_path="saved.ckpt")
    assert rest.seen


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_seedless_split_under_another_global_seed_is_refused(wrap):
    def data(seed):
        lightning.seed_everything(seed, verbose=False)
        return wrap(parts(numbers(40)))

    saved(data(1))
    assert_refused(data(2))
    assert_accepted(data(1))


def test_a_source_that_has_grown_or_been_reordered_is_refused():
    build = WRAPPED["dataset"]
    saved(build(parts(numbers(40), 0)))
    assert_refused(build(parts(numbers(41), 0)), "41 samples, and had 40")
    reordered = tnl.TensorDataset({key: value.flip(0) for key, value in numbers(40)[:].items()})
    assert_refused(build(parts(reordered, 0)), "another order")


def test_sequences_and_torch_s_own_splits_are_covered():
    def sequences(seed):
        return tnl.SequenceDataModule(*parts(tnl.TableDataset(numbered([3] * 20)), seed), lanes=2, chunk=2)

    def subsets(seed):
        return WRAPPED["dataset"](
            random_split(numbers(40), [20, 10, 10], torch.Generator().manual_seed(seed))
        )

    for data in (sequences, subsets):
        saved(data(0))
        assert_refused(data(1))
        assert_accepted(data(0))


def test_split_in_time_names_the_splits_behind_its_loader():
    part = parts(tnl.TableDataset(numbered([3] * 20)), 0)[0]
    assert tnl.SplitInTime(DataLoader(part), 2).split_fingerprints() == part.split_fingerprints() != []


def test_data_that_no_split_touches_is_free_and_the_first_split_is_not_forgotten():
    saved(WRAPPED["dataset"](parts(numbers(40), 0)))
    assert_accepted(whole := WRAPPED["dataset"]([numbers(9)] * 3))
    whole.trainer.save_checkpoint("saved.ckpt", weights_only=False)
    assert_refused(WRAPPED["dataset"](parts(numbers(40), 1)))


@pytest.mark.parametrize("module", [engine, Validating])
@pytest.mark.parametrize(
    ("change", "batches"),
    [
        (lambda train: {"train": train, "batch_size": 2}, 10),
        (lambda train: {"train": train.concat(numbers(8)).shuffle(seed=1), "batch_size": 4}, 7),
    ],
    ids=["batch size", "more data"],
)
def test_the_layout_may_change_at_an_epoch_s_end_only(module, change, batches):
    train, val, _ = parts(numbers(40), 0)
    trainer(callbacks=[SaveEachBatch()]).fit(first := module(), tnl.DataModule(train, val, batch_size=4))
    with pytest.raises(ValueError, match=r"inside an epoch, since .* was \d+ and is \d+"):
        trainer(max_epochs=2).fit(module(), tnl.DataModule(val=val, **change(train)), ckpt_path="3.ckpt")
    fit = trainer(max_epochs=2)
    fit.fit(rest := module(), tnl.DataModule(val=val, **change(train)), ckpt_path="end-0.ckpt")
    assert (len(rest.seen), fit.global_step) == (batches, 5 + batches)
    assert not torch.equal(weights(first), weights(rest))
