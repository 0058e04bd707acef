"""What an engine needs of a run on several processes."""

from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from .._internal.distributed import in_process_group

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Give every process's value, by rank. All processes must call this together."""
    # The process that spawned a run has no process group.
    if trainer.world_size == 1 or not in_process_group():
        return [value]
    values: list[Any] = [None] * trainer.world_size
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(values, value)
    return values


def unpad_evaluation(trainer: Trainer) -> None:
    """Keep Lightning's sharding of a plain DataLoader from repeating samples to even out an evaluation."""
    strategy = trainer.strategy

    def process_dataloader(loader: Any) -> Any:
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and not trainer.training:
            size = len(sampler.dataset)  # type: ignore[arg-type]
            if sampler.total_size > size >= sampler.num_replicas:  # Every process needs one batch.
                sampler.total_size = size
                sampler.num_samples = len(range(sampler.rank, size, sampler.num_replicas))
        return type(strategy).process_dataloader(strategy, loader)

    vars(strategy)["process_dataloader"] = process_dataloader


def pad_evaluation(trainer: Trainer) -> None:
    """Undo `unpad_evaluation`."""
    vars(trainer.strategy).pop("process_dataloader", None)
