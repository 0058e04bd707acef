"""Read something from every sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..._internal.arrays import as_array
from ..._internal.rng import default_seed, seeded
from ..archive.reader import IndexedDataset
from ..copying import call_on_copy, copy_objects
from ..dataset import Dataset, narrowed
from ..nests import get_field
from ..progress import progress
from ..request import ReadRequest
from ..sources.tensor import TensorDataset
from .base import layers, only_picks
from .concat import ConcatDataset, OneField


def scan(dataset: Dataset, key: Any, fn: Callable[[Any], Any], *, batched: bool, purpose: str) -> list[Any]:
    """Return `fn` of a copy of each sample, or of each batch, or of their field `key`.

    Fields other than `key` are not read where the stack allows it. The global generators are seeded, so
    that all processes of a run find the same.
    """
    dataset = dataset if key is None else narrowed(dataset, key)
    size = len(dataset)
    step = 8192 if batched and key is not None and _gathers(dataset) else 256 if batched else 32
    results = []
    with seeded(default_seed()):
        for start in progress(range(0, size, step), purpose, unit_scale=step):
            request = ReadRequest(np.arange(start, min(start + step, size)), "batch" if batched else "views")
            items = [request.read(dataset)] if batched else request.read(dataset)
            items = items if key is None else [get_field(item, key) for item in items]
            if batched:
                results.append(fn(copy_objects(items[0])))
            else:
                results += request.map(dataset, partial(call_on_copy, fn), items)
    return results


def _gathers(dataset: Dataset) -> bool:
    """Return whether a batch of the dataset costs a gather, and runs no user's code."""
    gathering = ConcatDataset | OneField | TensorDataset | IndexedDataset
    return all(only_picks(layer) or isinstance(layer, gathering) for layer in layers(dataset))


def read_values(dataset: Dataset, key: Any, purpose: str) -> np.ndarray:
    """Return every sample's field `key`, or `key(sample)`, as one array."""
    if len(dataset) == 0:
        return np.empty(0, np.int64)
    if not callable(key) and _gathers(narrowed(dataset, key)):
        return np.concatenate(scan(dataset, key, as_array, batched=True, purpose=purpose))

    def value(item: Any) -> Any:
        picked = key(item) if callable(key) else item
        return picked.tolist() if isinstance(picked, Tensor) else picked

    values = scan(dataset, None if callable(key) else key, value, batched=False, purpose=purpose)
    try:
        return as_array(values)
    except ValueError as error:
        error.add_note(f"{purpose}: each sample needs one value, or one k-hot row of the same length.")
        raise
