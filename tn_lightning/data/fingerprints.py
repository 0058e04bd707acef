"""Find the splits behind a dataset, and fingerprint each. `_internal.splits` compares them."""

import hashlib
from collections.abc import Iterator

import numpy as np
from torch.utils import data as torch_data

from .._internal.splits import Fingerprint, pack
from .content import hash_content
from .dataset import Dataset, as_dataset
from .sources.adapted import AdaptedDataset
from .wrappers.base import Table, WrapperDataset, is_traceable, layers
from .wrappers.concat import ConcatDataset
from .wrappers.period import PeriodDataset
from .wrappers.sampling import TorchSubset
from .wrappers.split import Part
from .wrappers.tracing import beneath

Split = Part | PeriodDataset | TorchSubset

_BLOCK = 1 << 16  # indices that are traced at a time


class Unchecked(WrapperDataset):
    """The same samples, whose splits no checkpoint compares. `dataset.unchecked()` builds it."""


def of_splits(dataset: Dataset) -> list[Fingerprint]:
    """Return a fingerprint of each split behind a dataset."""
    return [_fingerprint(split, used) for split, used in _splits(dataset, None, ())]


def _splits(dataset: Dataset, used: Table | None, holders: tuple[int, ...]) -> Iterator[tuple[Split, Table]]:
    """Yield each split with the indices that are read of it.

    Args:
        dataset: A layer of the stack.
        used: Its samples that are in a part above. Above the first split it is None, since what the layers
            there pick may change from epoch to epoch.
        holders: The ids of the sources above, among whose attributes this layer was found.
    """
    if isinstance(dataset, Unchecked):
        return
    size = len(dataset)  # This also makes it stand on the part that is selected.
    if isinstance(dataset, Split):
        used = range(size) if used is None else used
        yield dataset, used
    wanted = used is not None and any(isinstance(layer, Split) for layer in list(layers(dataset))[1:])
    indices = _listed(used) if used is not None and wanted else None
    if isinstance(dataset, WrapperDataset):
        within = dataset.map_indices(indices) if indices is not None and is_traceable(dataset) else None
        yield from _splits(dataset._below, within, holders)
    elif isinstance(dataset, ConcatDataset):
        whole = [(child, None, None) for child in dataset.datasets]
        for child, _, within in whole if indices is None else dataset._groups(indices):
            yield from _splits(child, within, holders)
    else:
        source = dataset.dataset if isinstance(dataset, AdaptedDataset) else dataset
        for held in () if id(source) in holders else _held(source):
            yield from _splits(held, None, (*holders, id(source)))


def _held(source: object) -> list[Dataset]:
    """Return the datasets that a source of the user's keeps, as a wrapper in torch's style does."""
    if isinstance(source, torch_data.Subset):
        return [TorchSubset(source.dataset, source.indices)]
    held: list[Dataset] = []
    for value in getattr(source, "__dict__", {}).values():
        several = isinstance(value, list | tuple) and value and _is_map_style(value[0])
        held += map(as_dataset, filter(_is_map_style, value if several else [value]))
    return held


def _is_map_style(value: object) -> bool:
    sized = isinstance(value, torch_data.Dataset) and hasattr(value, "__len__")
    return sized and not isinstance(value, torch_data.IterableDataset)


def _listed(indices: Table) -> np.ndarray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop)
    return indices.astype(np.int64, copy=False)


def _fingerprint(split: Split, used: Table) -> Fingerprint:
    source = beneath(split, _listed(used[:0]))[0]

    def mask(dataset: Dataset, indices: Table) -> np.ndarray:
        """Mark the source's samples that these are made from."""
        marked = np.zeros(len(source), bool)
        for start in range(0, len(indices), _BLOCK):
            marked[beneath(dataset, _listed(indices[start : start + _BLOCK]))[1]] = True
        return marked

    below = split._below
    if isinstance(split, TorchSubset):
        kind, parts = "Subset", f"{len(split):,} samples"
        members = divides = _hash(mask(below, split._table))
    else:
        divides = _hash(mask(below, range(len(below))))
        if isinstance(split, Part):
            kind, parts = "split", str({name: len(table) for name, table in split._members.items()})
            members = _hash(*sorted(f"{name} {_hash(mask(below, t))}" for name, t in split._members.items()))
        else:
            kind, parts = "split_time", str({name: float(share) for name, share in split.partitions.items()})
            members = _hash(parts)
    return Fingerprint(
        kind=kind,
        parts=parts,
        members=members,
        divides=divides,
        size=len(source),
        content=hash_content(source),
        used=pack(mask(split, used)),
    )


def _hash(*values: np.ndarray | str) -> str:
    pieces = [value.encode() if isinstance(value, str) else np.packbits(value).tobytes() for value in values]
    return hashlib.sha256(b"\n".join(pieces)).hexdigest()[:16]
