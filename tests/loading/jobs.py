"""What two processes do with splits and streams. `python -m` runs it all in one launch."""

import random

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, Subset

import tn_lightning as tnl
from tests.loading.streams import Buffered, Continuing, Sized, distributed, own_generator
from tests.loading.support import Noting, engine, flat, numbered, numbers, sample, values
from tests.support import trainer

COUNT = 41


def rank():
    return torch.distributed.get_rank()


class Noisy(Buffered):
    def __iter__(self):
        return ({**sample(number), "noise": self.generator.random()} for number in range(self.count))


class Late(Buffered):
    """Shards itself, but its shards begin alike."""

    def __iter__(self):
        return map(sample, [0] * 8 + list(range(rank(), self.count, 2)))


class SeededByRank(Buffered):
    def __iter__(self):
        return iter(Buffered(self.count, random.Random(rank())))


class AllOnOne(Buffered):
    def __iter__(self):
        return map(sample, range(self.count * rank()))


RESUMABLE = {
    "distributed sampler": lambda: distributed(COUNT),
    "shuffle buffer": lambda: Buffered(COUNT),
    "by rank": lambda: Buffered(COUNT, by_rank=True),
    "by rank, sized": lambda: Sized(COUNT, by_rank=True),
    "by rank, with a state": lambda: Continuing(COUNT, by_rank=True),
    "with a state": lambda: Continuing(COUNT),
    "loader of a shard": lambda: DataLoader(Subset(numbers(COUNT), range(rank(), COUNT, 2)), 4, shuffle=True),
    "generator seeded by rank": lambda: own_generator(COUNT, rank()),
    "order seeded by rank": lambda: SeededByRank(COUNT),
    "an empty shard": lambda: AllOnOne(COUNT),
    "seedless shuffle": lambda: numbers(COUNT).shuffle(),
}
ONCE = RESUMABLE | {
    "own generator": lambda: Buffered(COUNT, random.Random()),
    "by rank, own generator": lambda: Buffered(COUNT, random.Random(), by_rank=True),
    "said not to shard": lambda: Noisy(COUNT, random.Random()),
}


def split():
    parts = numbers(40).shuffle().split({"train": 0.5, "val": 0.5})
    return parts["train"], parts["val"]


REFUSED = {
    "no telling whether it shards": lambda: [Noisy(COUNT, random.Random())],
    "began alike on all processes": lambda: [Late(COUNT)],
    "every process the same samples": lambda: [SeededByRank(1100)],
    "another split than process 0's": split,
    "Give every process all the data": lambda: [numbers(10 + rank())],
    "or another order": lambda: [numbers(10).shuffle(seed=rank())],
}


class SaveAfterEight(lightning.Callback):
    """That is inside the second epoch."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 8:
            trainer.save_checkpoint("8.ckpt", weights_only=False)


def ddp(**options):
    return trainer(devices=2, strategy=DDPStrategy(process_group_backend="gloo"), **options)


def run(name, path=None):
    lightning.seed_everything(42 + rank() + 2 * bool(path), verbose=False)
    data = tnl.DataModule(ONCE[name](), ONCE[name](), batch_size=4, sharded=False if "said" in name else None)
    module, seen, validated = engine(), [], []
    module.hooks.on_forward(
        lambda state: (seen if state.training else validated).append(
            (state.epoch, state.t, values(state.sample))
        )
    )
    module.hooks.on_update(
        lambda state: rank() or state.t != 2 or flat(data.train_dataloader())
    )  # On one process.
    ddp(max_epochs=2, num_sanity_val_steps=0, callbacks=[] if path else [SaveAfterEight()]).fit(
        module, data, ckpt_path=path
    )
    return {"seen": seen, "validated": validated, "weight": module.network.weight.item()}


def plain(path=None):
    module, data = Noting(), tnl.DataModule(Continuing(COUNT, by_rank=True), batch_size=4)
    ddp(max_epochs=2, callbacks=[] if path else [SaveAfterEight()]).fit(module, data, ckpt_path=path)
    return module.seen


def refusal(build):
    lightning.seed_everything(42 + rank(), verbose=False)
    try:
        ddp().fit(engine(), tnl.DataModule(*build(), batch_size=4))
    except ValueError as error:
        return str(error)


def rebalanced(lanes):
    dataset = tnl.TableDataset(numbered([9, 2, 7, 3, 1, 5, 8, 4])).balance(
        labels=[0, 0, 1, 1, 1, 1, 1, 1], seed=0
    )
    return tnl.SequenceDataModule(dataset, lanes=lanes, chunk=4, seed=0, refill="step")


def sequences():
    ddp(max_epochs=3).fit(module := Noting(), rebalanced(lanes=2))
    return module.seen


if __name__ == "__main__":
    ddp(max_steps=1).fit(Noting(), tnl.DataModule(numbers(4), batch_size=1))  # Starts the second process.
    results = {}
    for name in ONCE:
        results[name] = run(name)
        if name in RESUMABLE:
            results[f"{name}, resumed"] = run(name, "8.ckpt")
    results |= {"plain": plain(), "plain, resumed": plain("8.ckpt"), "sequences": sequences()}
    results |= {message: refusal(build) for message, build in REFUSED.items()}
    torch.save(results, f"rank-{rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
