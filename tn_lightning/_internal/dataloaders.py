"""What can be known of a torch DataLoader from outside: its samplers, and what its order follows from."""

from collections.abc import Sized

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def samplers(loader: object) -> list[object]:
    """Return a loader's sampler, its batch sampler and the sampler inside that, as far as it has them."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return [each for each in found if each is not None]


def generators(loader: object) -> list[torch.Generator]:
    """Return the generators that a loader and its samplers were given."""
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def has_known_order(loader: object) -> bool:
    """Return whether a loader's order follows from those and the global generators, whatever samples draw."""
    return (
        isinstance(loader, DataLoader)
        and loader.in_order
        and not isinstance(loader.dataset, IterableDataset)
        and all(type(each).__module__.startswith("torch.utils.data.") for each in samplers(loader))
    )


def unpad(sampler: DistributedSampler) -> None:
    """Keep a sampler from repeating samples to even out the processes."""
    assert isinstance(sampler.dataset, Sized)
    sampler.total_size = min(sampler.total_size, len(sampler.dataset))
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
