"""Iterators and DataLoaders inside a DataModule, on one process."""

import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tests.loading.streams import Buffered, Continuing, Forgetful, Restarting, Sized, own_generator
from tests.loading.support import Noting, SaveEachBatch, Validating, engine, flat, numbers, sample
from tests.support import trainer, weights
from tn_lightning._internal.checksum import checksum

STREAMS = {
    "shuffle buffer": Buffered,
    "sized": Sized,
    "loader with a generator": own_generator,
    "shuffled loader": lambda count: DataLoader(numbers(count), 4, shuffle=True),
    "loader of a stream": lambda count: DataLoader(Buffered(count), 4),
    "continuing": Continuing,
    "restarting": Restarting,
}
every_stream = pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)


def epochs(seen, batches=3):
    return [
        [value for batch in seen[at : at + batches] for value in batch] for at in range(0, len(seen), batches)
    ]


@every_stream
@pytest.mark.parametrize(("module", "count"), [(engine, 12), (Noting, 11)], ids=["engine", "plain"])
def test_a_resume_from_any_batch_goes_on_as_if_unbroken(stream, module, count):
    trainer(max_epochs=3, callbacks=[SaveEachBatch()]).fit(
        whole := module(), tnl.DataModule(stream(count), batch_size=4)
    )
    assert [sorted(each) for each in epochs(whole.seen)] == [list(range(count))] * 3
    for name, done in [(1, 1), (3, 3), ("end-0", 3), (5, 5)]:
        random.seed(done), torch.manual_seed(done)
        data = tnl.DataModule(stream(count), batch_size=4)
        trainer(max_epochs=3).fit(rest := module(), data, ckpt_path=f"{name}.ckpt", weights_only=True)
        assert rest.seen == whole.seen[done:], name
        assert torch.equal(weights(rest), weights(whole))


@pytest.mark.parametrize("stream", [Buffered, Continuing])
def test_a_checkpoint_from_the_middle_of_a_batch_repeats_that_batch(stream):
    whole, fit = engine(), trainer(max_epochs=2)
    whole.hooks.on_forward(lambda state: fit.save_checkpoint(f"{state.t}.ckpt", weights_only=False))
    fit.fit(whole, tnl.DataModule(stream(12), batch_size=4))
    for done in range(6):
        trainer(max_epochs=2).fit(
            rest := engine(), tnl.DataModule(stream(12), batch_size=4), ckpt_path=f"{done}.ckpt"
        )
        assert rest.seen == whole.seen[done:], done


@every_stream
def test_passes_in_hooks_and_validation_on_the_same_stream_disturb_nothing(stream):
    trainer(max_epochs=2).fit(alone := engine(), tnl.DataModule(stream(10), batch_size=4, seed=0))
    given, busy = stream(10), engine()
    data, fit = (
        tnl.DataModule(given, given, batch_size=4, seed=0),
        trainer(max_epochs=2, val_check_interval=2),
    )

    def look(_):
        assert sorted(flat(data.train_dataloader())) == sorted(flat(data.val_dataloader())) == list(range(10))
        next(iter(fit.train_dataloader))

    for event in (busy.hooks.on_start_epoch, busy.hooks.on_update, busy.hooks.on_end_epoch):
        event(look)
    fit.fit(busy, data)
    assert busy.seen == alone.seen


@pytest.mark.parametrize("module", [engine, Noting])
@pytest.mark.parametrize("stream", [Continuing, Restarting])
def test_a_stream_with_a_state_is_not_walked_to_its_position(stream, module):
    fit = trainer(max_steps=20, callbacks=[SaveEachBatch()])
    fit.fit(module(), tnl.DataModule(stream(90), batch_size=4))
    trainer().fit(module(), tnl.DataModule(given := stream(90), batch_size=4), ckpt_path="20.ckpt")
    assert 10 <= given.reads <= 14, "the rest, and the batch that Lightning fetches before an engine seeks"


@pytest.mark.parametrize("module", [engine, Noting])
def test_a_stream_whose_state_leaves_out_its_buffer_loses_no_sample(module):
    def run(path=None):
        fit = trainer(max_epochs=2, callbacks=[SaveEachBatch()])
        fit.fit(built := module(), tnl.DataModule(Forgetful(22), batch_size=4), ckpt_path=path)
        return built.seen

    whole = run()
    assert [sorted(each) for each in epochs(whole, 6)] == [list(range(22))] * 2
    for done in (1, 3, 4, 5, 8):
        assert run(f"{done}.ckpt") == whole[done:], done


def test_a_stream_with_a_state_and_noise_of_its_own_resumes_by_that_state():
    class Noisy(Restarting):
        def __iter__(self):
            return (each | {"noise": random.SystemRandom().random()} for each in super().__iter__())

    trainer(callbacks=[SaveEachBatch()]).fit(whole := engine(), tnl.DataModule(Noisy(20), batch_size=4))
    trainer().fit(rest := engine(), tnl.DataModule(Noisy(20), batch_size=4), ckpt_path="2.ckpt")
    assert rest.seen == whole.seen[2:]


@pytest.mark.parametrize("module", [engine, Noting])
def test_a_stream_without_a_state_is_walked_to_its_position_once(module):
    reads = []

    class Counted(Buffered):
        def __iter__(self):
            return (reads.append(each) or each for each in super().__iter__())

    trainer(max_steps=20, callbacks=[SaveEachBatch()]).fit(
        module(), tnl.DataModule(Buffered(90), batch_size=4)
    )
    trainer().fit(module(), tnl.DataModule(Counted(90), batch_size=4), ckpt_path="20.ckpt")
    assert 90 <= len(reads) <= 94


def test_a_plain_module_resumes_from_its_last_validation_and_then_again():
    class SaveAfterValidation(SaveEachBatch):
        def on_validation_end(self, trainer, _):
            trainer.save_checkpoint(f"validated-{trainer.current_epoch}.ckpt", weights_only=False)

    def run(path=None):
        fit = trainer(max_epochs=3, num_sanity_val_steps=0, callbacks=[SaveAfterValidation()])
        fit.fit(module := Validating(), tnl.DataModule(own_generator(12), own_generator(4)), ckpt_path=path)
        return module.seen

    whole = run()
    assert run("validated-0.ckpt") == whole[3:] and run("7.ckpt") == whole[7:]


def test_limited_epochs_go_on_through_an_endless_stream_also_after_a_resume():
    options = {"max_epochs": 3, "limit_train_batches": 2}
    trainer(**options, callbacks=[SaveEachBatch()]).fit(
        whole := engine(), tnl.DataModule(Restarting(10**9), batch_size=2)
    )
    assert epochs(whole.seen, 6) == [list(range(12))]
    trainer(**options).fit(
        rest := engine(), tnl.DataModule(Restarting(10**9), batch_size=2), ckpt_path="end-0.ckpt"
    )
    assert rest.seen == whole.seen[2:]


def test_a_stream_that_cannot_be_repeated_resumes_only_between_epochs():
    def data():
        return tnl.DataModule(Buffered(40, random.Random()), batch_size=4)

    trainer(callbacks=[SaveEachBatch()]).fit(engine(), data())
    with pytest.raises(ValueError, match=r"first 7 batches .* not those that were trained on.*state_dict"):
        trainer().fit(engine(), data(), ckpt_path="7.ckpt")
    trainer(max_epochs=2).fit(rest := engine(), data(), ckpt_path="end-0.ckpt")
    assert sorted(epochs(rest.seen, 10)[0]) == list(range(40))


def test_a_loader_with_a_generator_has_the_orders_that_it_has_outside():
    inside, outside = tnl.DataModule(own_generator(10)).train_dataloader(), own_generator(10)
    assert [flat(inside) for _ in range(3)] == [flat(outside) for _ in range(3)]


def test_a_loader_with_persistent_workers_resumes_with_the_same_draws():
    def data():
        noisy = numbers(8).transform(lambda value: value + torch.rand(()), key="input")
        return tnl.DataModule(DataLoader(noisy, 4, shuffle=True, num_workers=1, persistent_workers=True))

    trainer(max_epochs=2, callbacks=[SaveEachBatch()]).fit(whole := engine(), data())
    trainer(max_epochs=2).fit(rest := engine(), data(), ckpt_path="3.ckpt")
    assert rest.seen == whole.seen[3:]


def test_reading_leaves_the_global_generators_alone_and_draws_anew_each_epoch():
    loader, before = tnl.DataModule(Buffered(30), batch_size=4).train_dataloader(), random.getstate()
    assert flat(loader) != flat(loader) and random.getstate() == before


def test_collate_fn_and_drop_last_apply_to_a_stream_of_samples():
    data = tnl.DataModule(Restarting(7), Restarting(7), batch_size=3, collate_fn=len, drop_last=True)
    assert (list(data.train_dataloader()), list(data.val_dataloader())) == ([3, 3], [3, 3, 1])


def test_checksums_go_by_content_and_not_by_grouping():
    class Graph:
        def __init__(self, number):
            self.nodes = sample(number)

    assert checksum(Graph(1)) == checksum(Graph(1)) != checksum(Graph(2))
    one, two = (sum(checksum(batch, batched=True) for batch in own_generator(12, seed)) for seed in (0, 1))
    assert one == two != sum(checksum(batch, batched=True) for batch in islice(own_generator(16), 3))
