"""Trace samples to their sources."""

from collections.abc import Hashable, Iterator
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..._internal.arrays import as_array
from ..archive.reader import IndexedDataset, IndexedDatasetReader
from ..dataset import Dataset
from ..nests import named_fields
from ..sources.adapted import AdaptedDataset
from ..sources.table import TableDataset
from ..sources.tensor import TensorDataset
from .base import is_traceable, layers, maps_indices, only_picks
from .concat import ConcatDataset

Order = Literal["source", "dataset"]


def beneath(dataset: Dataset, indices: np.ndarray, *, unbatch: bool = True) -> tuple[Dataset, np.ndarray]:
    """Return the first source or concatenation under a chain of wrappers, and the samples' indices in it.

    Without `unbatch`, a wrapper that makes batches ends the chain too.
    """
    while is_traceable(dataset) and (unbatch or dataset.batched == dataset._below.batched):
        indices = dataset.map_indices(indices)
        dataset = dataset._below
    return dataset, indices


def by_source(dataset: Dataset, indices: np.ndarray) -> Iterator[tuple[Dataset, np.ndarray]]:
    """Yield each source that the samples at `indices` come from, with their indices in it."""
    dataset, indices = beneath(dataset, indices)
    if isinstance(dataset, ConcatDataset):
        for child, _, within in dataset._groups(indices):
            yield from by_source(child, within)
    else:
        yield dataset, indices


def sample_ids(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Return a number for each sample, which is the same wherever a draw has put that sample."""
    if isinstance(dataset, ConcatDataset):
        numbers = dataset._ends.searchsorted(indices, side="right")
        within = np.empty_like(indices)
        for child, rows, child_indices in dataset._groups(indices):
            within[rows] = sample_ids(child, child_indices)
        return within * len(dataset.datasets) + numbers
    # A wrapper that both picks and changes samples may make several different ones from one.
    if is_traceable(dataset) and (only_picks(dataset) or not maps_indices(dataset)):
        return sample_ids(dataset._below, dataset.map_indices(indices))
    return indices


def is_stored(dataset: Dataset) -> bool:
    """Return whether a stack only picks samples that lie ready, in a list or an archive."""
    stored = ConcatDataset | TableDataset | IndexedDataset | IndexedDatasetReader
    return all(only_picks(layer) or isinstance(layer, stored) for layer in layers(dataset))


def is_gathered(dataset: Dataset) -> bool:
    """Return whether a stack only picks rows of one TensorDataset."""
    return all(only_picks(layer) or type(layer) is TensorDataset for layer in layers(dataset))


def identity(source: Dataset) -> Hashable:
    """Return a key that is equal for two sources over the same data."""
    if not isinstance(source, TensorDataset):
        return id(source.dataset if isinstance(source, AdaptedDataset) else source)
    return tuple(
        (field.data_ptr(), field.stride()) if isinstance(field, Tensor) else id(field)
        for _, field in named_fields(source.fields)
    )


def aligned(values: Any, dataset: Dataset, order: Order | None, owner: str, name: str) -> np.ndarray:
    """Return values that the user listed per sample in the order of `dataset`.

    They may be listed for the dataset, or for its source: the first layer beneath that does not merely pick
    or transform samples. Where both fit and differ, a guess could put a patient on both sides of a split.
    """
    if order not in (None, "source", "dataset"):
        raise ValueError(f'{owner}: `order` must be "source" or "dataset"; got {order!r}.')
    values = np.atleast_1d(as_array(values))
    source, indices = beneath(dataset, np.arange(len(dataset)), unbatch=False)
    readings = {}
    if order != "dataset" and len(values) == len(source):
        readings["source"] = values[indices]
    if order != "source" and len(values) == len(dataset):
        readings["dataset"] = values
    if not readings:
        also = f" and its source has {len(source)}" if len(source) != len(dataset) else ""
        raise ValueError(
            f"{owner}: `{name}` has {len(values)} entries, but the dataset has {len(dataset)}{also}."
        )
    first, *others = readings.values()
    if others and first.tobytes() != others[0].tobytes():
        raise ValueError(
            f"{owner}: the dataset is shuffled or resampled, so `{name}` could be listed in two orders. Pass "
            '`order="source"` if it lists the samples as they were before, or `order="dataset"` if as they '
            "are now."
        )
    return first
