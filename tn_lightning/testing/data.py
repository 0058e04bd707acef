"""The contract checks for datasets, transforms and data modules."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, seed_everything

from .._internal.rng import seed
from .._internal.tree import tensors
from ..data.collate import collate
from ..data.dataset import as_dataset
from ..data.nests import rows
from ..engine import SGDEngine, State
from .promises import pickled, promise, require, same, sandbox
from .resume import check_resume

_BATCHES = 3


def check_dataset(dataset: Any, *, samples: int = 16, batches: bool = True) -> None:
    """Check that a map-style dataset reads alike by sample and by batch, again, and in another process.

    Args:
        dataset: The dataset, without random transforms.
        samples: How many samples to read, the first and the last among them.
        batches: False if the samples differ in shape, as whole sequences do, and so make no batch.

    Example:
        >>> check_dataset(tnl.TensorDataset({"input": torch.randn(6, 2)}))
    """
    with sandbox():
        with promise("A dataset must have a size, and a sample at each index below it"):
            dataset = as_dataset(dataset)
            size = len(dataset)
            require(size > 0, "it is empty")
            indices = [size - 1, 0, *np.random.default_rng(0).integers(size, size=samples).tolist(), 0]
            read = [copy.deepcopy(dataset[index]) for index in indices]
        with promise("A sample must not depend on what was read before, or on the random generators"):
            held = [dataset[index] for index in reversed(indices)]
            same(held[::-1], read, where="samples")
        if batches and not dataset.batched:
            for count in (len(indices), 1):
                with promise(f"get_batch({indices[:count]}) must equal those samples, collated"):
                    batch = dataset.get_batch(np.array(indices[:count]))
                    same(collate(rows(batch, count)), collate(read[:count]), exact=False, where="batch")
            with promise("Changing a batch in place must not change the dataset"):
                for tensor in tensors(dataset.get_batch(np.arange(min(size, 2)))):
                    tensor.copy_(tensor == 0)
                same(dataset[0], read[1], where="sample 0")
        with promise("A dataset must survive pickling, which is how it reaches a spawned worker"):
            same(pickled(dataset)[size - 1], read[0], where="the last sample")


def check_transform(
    transform: Callable[[Any], Any], input: object, *, batched: bool = False, random: bool = False
) -> None:
    """Check that a transform follows from its input and the global generators, and from nothing else.

    Args:
        transform: The function.
        input: What it takes: a sample or a field, or a batch of them.
        batched: Whether it takes batches. Each row's result must then not depend on the other rows.
        random: Whether it draws from torch's, NumPy's or Python's global generator.

    Example:
        >>> check_transform(torch.tanh, torch.randn(6, 2), batched=True)
    """

    def apply(function: Callable[[Any], Any], value: object, number: int = 0) -> object:
        seed(number)
        return copy.deepcopy(function(copy.deepcopy(value)))

    with sandbox():
        with promise("A transform must take its example"):
            result = apply(transform, input)
        with promise("A transform must give the same result for the same input and seed"):
            same(apply(transform, input), result, where="the result")
        with promise("A transform must survive pickling, which is how it reaches a spawned worker"):
            same(apply(pickled(transform), input), result, where="the result")
        if not random:
            with promise("A transform that is not declared random must not depend on the seed"):
                for number in range(1, 5):
                    same(apply(transform, input, number), result, where="the result")
        if batched:
            with promise("A batched transform must give each row what it gives that row alone"):
                count = len(tensors(input)[0])
                require(len(tensors(result)[0]) == count, "it changes the number of rows")
                for row, wanted in (
                    [] if random else zip(rows(input, count), rows(result, count), strict=True)
                ):
                    same(apply(transform, collate([row])), collate([wanted]), exact=False, where="a row")


def check_datamodule(make: Callable[[], LightningDataModule]) -> None:
    """Check that a data module's loaders have true lengths, repeat for a seed, and resume from every step.

    Args:
        make: Builds the data module, anew on each call. Its training loader is read to the end, so keep it
            small.

    Example:
        >>> check_datamodule(lambda: tnl.DataModule(torch.arange(4.0), batch_size=2))
    """

    def prepared() -> LightningDataModule:
        seed_everything(0, verbose=False)
        data = make()
        data.prepare_data()
        data.setup("fit")
        return data

    def head(loader: Iterable[object]) -> list[list[torch.Tensor]]:
        return [tensors(copy.deepcopy(batch)) for batch in itertools.islice(loader, _BATCHES)]

    with sandbox():
        with promise("The training loader must give as many batches as its length says"):
            loader = prepared().train_dataloader()
            count = sum(1 for _ in loader)
            require(count == len(loader), f"it gives {count} and says {len(loader)}")
        with promise("The same seed must give the same batches"):
            same(head(prepared().train_dataloader()), head(prepared().train_dataloader()), where="batches")
        data = prepared()
        if getattr(data, "val", None) is not None:
            loaders = data.val_dataloader()
            with promise("Validation must read the same batches every time"):
                for each in loaders.values() if isinstance(loaders, Mapping) else [loaders]:
                    same(head(each), head(each), where="batches")
    check_resume(lambda: (_checksum_engine(), make()), limit_train_batches=_BATCHES, limit_val_batches=0)


def _checksum_engine() -> SGDEngine:
    """Return an engine that takes any batch, and moves its weights by a checksum of it."""

    def digest(state: State) -> None:
        parts = [each.flatten().contiguous().view(torch.uint8).numpy() for each in tensors(state.sample)]
        checksum = zlib.crc32(b"".join(map(bytes, parts))) / 2**32
        state.sample = {"input": torch.ones(1, 1), "target": torch.full((1, 1), checksum)}

    engine = SGDEngine(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0.05)
    engine.hooks.on_sample(digest)
    return engine
