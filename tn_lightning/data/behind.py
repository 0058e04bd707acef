"""Find the dataset, and the splits, behind whatever a user gives as data."""

from collections.abc import Iterable, Sized

import torch

from .._internal.splits import Fingerprint, HasSplits
from .dataset import Dataset, as_dataset


def dataset_behind(data: object) -> Dataset | None:
    """Return the map-style torch dataset that `data` is, or that it reads as its attribute `dataset`."""
    while is_stream(data):
        data = getattr(data, "dataset", None)
    wrapped = isinstance(data, Sized) and isinstance(data, torch.utils.data.Dataset)
    return as_dataset(data) if wrapped else None


def fingerprints_behind(data: object) -> list[Fingerprint]:
    """Return the fingerprints of the splits behind a dataset, an iterator or a loader."""
    known = data if isinstance(data, HasSplits) else dataset_behind(data)
    return [] if known is None else known.split_fingerprints()


def is_stream(data: object) -> bool:
    """Return whether data is iterated, not indexed."""
    indexed = hasattr(data, "__getitem__") and not isinstance(data, torch.utils.data.IterableDataset)
    return isinstance(data, Iterable) and not indexed
