"""Read something from every sample, and trace samples to their sources."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..._internal.arrays import as_array
from ..._internal.rng import default_seed, seeded
from ..archive.reader import IndexedDataset
from ..dataset import Dataset
from ..nests import get_field, leaves, own
from ..progress import progress
from ..seeding import LAZY, PLAIN
from ..sources.tensor import TensorDataset
from ..sources.torch_adapter import ForeignDataset
from .base import IndexMap, Wrapper, layers
from .concat import ConcatDataset

Order = Literal["source", "dataset"]


def scan(dataset: Dataset, key: Any, fn: Callable[[Any], Any], *, batched: bool, purpose: str) -> list[Any]:
    """Give `fn` of each sample, or of each batch, or of their field `key`.

    Fields other than `key` are not read where the stack allows it. The global generators are seeded, so
    that all processes of a run find the same.
    """
    dataset = dataset if key is None else dataset._narrowed_to(key)
    size = len(dataset)
    step = 8192 if batched and key is not None and _gathers(dataset) else 256 if batched else 32
    results = []
    with seeded(default_seed()):
        for start in progress(range(0, size, step), purpose, unit_scale=step):
            indices = np.arange(start, min(start + step, size))
            items = [dataset._read_batch(indices, PLAIN)] if batched else dataset._read_samples(indices, LAZY)
            items = items if key is None else [get_field(item, key) for item in items]
            results += PLAIN.each(0, fn, items, None if batched else indices)
    return results


def _gathers(dataset: Dataset) -> bool:
    return all(
        isinstance(layer, IndexMap | ConcatDataset | TensorDataset | IndexedDataset)
        for layer in layers(dataset)
    )


def read_values(dataset: Dataset, key: Any, purpose: str) -> np.ndarray:
    """Give every sample's field `key`, or `key(sample)`, as one array."""
    if len(dataset) == 0:
        return np.empty(0, np.int64)
    if not callable(key) and _gathers(dataset._narrowed_to(key)):
        return np.concatenate(scan(dataset, key, as_array, batched=True, purpose=purpose))
    key, pick = (None, key) if callable(key) else (key, own)

    def value(item: Any) -> Any:
        picked = pick(item)
        return picked.tolist() if isinstance(picked, Tensor) else picked

    values = scan(dataset, key, value, batched=False, purpose=purpose)
    try:
        return np.array(values)
    except ValueError as error:
        raise ValueError(
            f"{purpose}: the values differ in shape; give one value, or k-hot row, each."
        ) from error


def origins(dataset: Dataset, indices: np.ndarray) -> Iterator[tuple[Hashable, np.ndarray]]:
    """Yield a key for each source that the samples at `indices` come from, with their indices in it."""
    if isinstance(dataset, Wrapper):
        yield from origins(dataset._below, dataset._map(indices))
    elif isinstance(dataset, ConcatDataset):
        for part, _, within in dataset._groups(indices):
            yield from origins(part, within)
    elif isinstance(dataset, TensorDataset):
        yield tuple(_memory(field) for _, field in leaves(dataset.fields)), indices
    else:
        yield id(dataset.dataset if isinstance(dataset, ForeignDataset) else dataset), indices


def _memory(field: Any) -> Hashable:
    return (field.data_ptr(), field.stride()) if isinstance(field, Tensor) else id(field)


def aligned(values: Any, dataset: Dataset, order: Order | None, owner: str, name: str) -> np.ndarray:
    """Give values that the user listed per sample in the order of `dataset`.

    They may be listed for the dataset, or for its source: the first layer beneath that does not merely pick
    or transform samples. Where both fit and differ, a guess could put a patient on both sides of a split.
    """
    if order not in (None, "source", "dataset"):
        raise ValueError(f'{owner}: `order` must be "source" or "dataset"; got {order!r}.')
    values = np.atleast_1d(as_array(values))
    source, indices = dataset, np.arange(len(dataset))
    while isinstance(source, Wrapper) and source.batched == source._below.batched:
        indices = source._map(indices)
        source = source._below
    readings = {}
    if order != "dataset" and len(values) == len(source):
        readings["source"] = values[indices]
    if order != "source" and len(values) == len(dataset):
        readings["dataset"] = values
    if not readings:
        beneath = f" and its source has {len(source)}" if len(source) != len(dataset) else ""
        raise ValueError(
            f"{owner}: `{name}` has {len(values)} entries, but the dataset has {len(dataset)}{beneath}."
        )
    first, *others = readings.values()
    if others and first.tobytes() != others[0].tobytes():
        raise ValueError(
            f"{owner}: the dataset is shuffled or resampled, so `{name}` could be listed in two orders. Pass "
            '`order="source"` if it lists the samples as they were before, or `order="dataset"` if as they '
            "are now."
        )
    return first
