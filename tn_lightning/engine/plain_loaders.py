"""Making a loader that is not a data module's count each sample once: over a resume, and in evaluation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler

from .._internal import dataloaders, lightning, rng
from .._internal.checksum import checksum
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
    return [each for one in CombinedLoader(loader).flattened for each in dataloaders.generators(one)]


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
    loader: Any = trainer.train_dataloader
    # Workers draw the order when the pass is opened, where more than the saved states may have a say.
    known = dataloaders.has_known_order(loader) and not (start["opened"] and loader.num_workers)
    start["checksum"] = None if known else checksum(tensors(batch))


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
        if not same or (index == 0 and start["checksum"] not in (None, checksum(tensors(batch)))):
            raise cannot_replay("comes out in another order or length than in the saved run")


def cannot_replay(reason: str) -> ValueError:
    """Return the error for a resume inside an epoch that would repeat some samples and miss others."""
    return ValueError(
        f"Cannot resume inside an epoch, since the training loader {reason}. Resume from the end of an "
        "epoch, or start from the weights alone with `load_from_checkpoint`."
    )


@contextmanager
def unpadded(trainer: Trainer, loaders: Iterable[Any]) -> Iterator[None]:
    """For one evaluation, keep DistributedSamplers from repeating samples to even out the processes."""
    samplers = [
        each for loader in loaders if isinstance(each := getattr(loader, "sampler", None), DistributedSampler)
    ]
    padded = {
        sampler: (sampler.total_size, sampler.num_samples)
        for sampler in samplers  # Every process needs one batch.
        if sampler.total_size > len(sampler.dataset) >= sampler.num_replicas  # type: ignore[arg-type]
    }
    try:
        for sampler in padded:
            dataloaders.unpad(sampler)
        if padded:
            with torch.random.fork_rng(devices=[]):
                lightning.reopen_evaluation_pass(trainer)
        yield
    finally:
        for sampler, sizes in padded.items():
            sampler.total_size, sampler.num_samples = sizes
