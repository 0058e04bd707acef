"""Making a loader that is not a data module's count each sample once: over a resume, and in evaluation."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .._internal import lightning, rng
from .._internal.arrays import raw_bytes
from .._internal.tree import tensors


class EpochStart(TypedDict):
    """What the order of one process's epoch follows from.

    Attributes:
        opened: The global generators before Lightning opened the pass, if it did so before the epoch began.
        random: The global generators when the epoch began.
        generators: The loader's own generators then.
        length: The epoch's number of batches.
        checksum: That of the first batch, where torch's samplers do not vouch for the order.
    """

    opened: dict[str, Any] | None
    random: dict[str, Any]
    generators: list[torch.Tensor]
    length: float
    checksum: int | None


def own_generators(loader: Any) -> list[torch.Generator]:
    """Return the generators that a loader, or each of several, and its samplers draw from."""
    owners = [
        owner
        for each in CombinedLoader(loader).flattened
        for owner in (
            each,
            getattr(each, "sampler", None),
            getattr(getattr(each, "batch_sampler", None), "sampler", None),
        )
    ]
    return [
        each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)
    ]


def restore_generators(loader: Any, states: list[torch.Tensor]) -> None:
    """Put back the states of `own_generators`."""
    for generator, state in zip(own_generators(loader), states, strict=False):
        generator.set_state(state)


def note_start(trainer: Trainer, opened: dict[str, Any] | None) -> EpochStart:
    """Describe the epoch that is about to read its first batch."""
    return {
        "opened": opened,
        "random": rng.capture(torch.device("cpu")),
        "generators": [each.get_state() for each in own_generators(trainer.train_dataloader)],
        "length": trainer.num_training_batches,
        "checksum": None,
    }


def note_first_batch(trainer: Trainer, start: EpochStart, batch: Any) -> None:
    """Keep what shows on a resume whether the epoch has come out the same again."""
    loader = trainer.train_dataloader
    follows_generators = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and all(type(each).__module__.startswith("torch.") for each in (loader.sampler, loader.batch_sampler))
        and not (start["opened"] and loader.num_workers)
    )
    start["checksum"] = None if follows_generators else _checksum(batch)


def replay(trainer: Trainer, start: EpochStart, epoch: int, batches: int) -> None:
    """Draw an epoch's order again, and read past its first batches."""
    same, loader = start["length"] == trainer.num_training_batches, trainer.train_dataloader
    lightning.set_sampler_epoch(trainer, epoch)
    rng.restore(start["random"], torch.device("cpu"))
    restore_generators(loader, start["generators"])
    if start["opened"] is None:
        lightning.reopen_training_pass(trainer)
    for index in range(batches):
        batch = lightning.skip_training_batch(trainer) if same else None
        if not same or (index == 0 and start["checksum"] not in (None, _checksum(batch))):
            raise cannot_replay("comes out in another order or length than in the saved run")


def cannot_replay(reason: str) -> ValueError:
    """Return the error for a resume inside an epoch that would repeat some samples and miss others."""
    return ValueError(
        f"Cannot resume inside an epoch, since the training loader {reason}. Resume from the end of an "
        "epoch, or start from the weights alone with `load_from_checkpoint`."
    )


def _checksum(batch: Any) -> int:
    return zlib.crc32(b"".join(raw_bytes(each.to_dense()).tobytes() for each in tensors(batch)))


@contextmanager
def unpadded(trainer: Trainer, loaders: Iterable[Any]) -> Iterator[None]:
    """For one evaluation, keep DistributedSamplers from repeating samples to even out the processes."""
    samplers = [
        each for loader in loaders if isinstance(each := getattr(loader, "sampler", None), DistributedSampler)
    ]
    # Every process needs one batch.
    padded = {
        sampler: (sampler.total_size, sampler.num_samples, size)
        for sampler in samplers
        if sampler.total_size > (size := len(sampler.dataset)) >= sampler.num_replicas  # type: ignore[arg-type]
    }
    try:
        for sampler, (*_, size) in padded.items():
            sampler.total_size, sampler.num_samples = (
                size,
                len(range(sampler.rank, size, sampler.num_replicas)),
            )
        if padded:
            with torch.random.fork_rng(devices=[]):
                lightning.reopen_evaluation_pass(trainer)
        yield
    finally:
        for sampler, (total_size, num_samples, _) in padded.items():
            sampler.total_size, sampler.num_samples = total_size, num_samples
