"""Find the splits behind a dataset, and fingerprint each. `_internal.splits` compares them."""

import hashlib
from collections.abc import Iterator

import numpy as np
from torch.utils import data as torch_data

from .._internal.splits import Fingerprint, pack
from .content import hash_content
from .dataset import Dataset, as_dataset
from .sources.foreign import ForeignDataset
from .wrappers.base import WrapperDataset, is_traceable
from .wrappers.concat import ConcatDataset
from .wrappers.period import PeriodDataset
from .wrappers.sampling import TorchSubset
from .wrappers.split import Part
from .wrappers.tracing import beneath

Split = Part | PeriodDataset | TorchSubset


class Unchecked(WrapperDataset):
    """The same samples, whose splits no checkpoint compares. `dataset.unchecked()` builds it."""


def of_splits(dataset: Dataset) -> list[Fingerprint]:
    """Return a fingerprint of each split behind a dataset."""
    return [_fingerprint(split, used) for split, used in _splits(dataset, None, ())]


def _splits(
    dataset: Dataset, used: np.ndarray | None, holders: tuple[int, ...]
) -> Iterator[tuple[Split, np.ndarray]]:
    """Yield each split with the indices that are read of it.

    Args:
        dataset: A layer of the stack.
        used: Its samples that are in a part above. Above the first split it is None, since what the layers
            there pick may change from epoch to epoch.
        holders: The ids of the sources above, among whose attributes this layer was found.
    """
    if isinstance(dataset, Unchecked):
        return
    dataset.size()  # It then stands on the part that is selected.
    if isinstance(dataset, Split):
        used = np.arange(len(dataset)) if used is None else used
        yield dataset, used
    if isinstance(dataset, WrapperDataset):
        within = dataset.map_indices(used) if used is not None and is_traceable(dataset) else None
        yield from _splits(dataset._below, within, holders)
    elif isinstance(dataset, ConcatDataset):
        groups = (
            [(child, None, None) for child in dataset.datasets] if used is None else dataset._groups(used)
        )
        for child, _, within in groups:
            yield from _splits(child, within, holders)
    else:
        source = dataset.dataset if isinstance(dataset, ForeignDataset) else dataset
        for held in () if id(source) in holders else _held(source):
            yield from _splits(held, None, (*holders, id(source)))


def _held(source: object) -> list[Dataset]:
    """Return the datasets that a source of the user's keeps, as a wrapper in torch's style does."""
    if isinstance(source, torch_data.Subset):
        return [TorchSubset(source.dataset, source.indices)]
    values = [each for value in getattr(source, "__dict__", {}).values() for each in _listed(value)]
    return [as_dataset(value) for value in values if _is_map_style(value)]


def _listed(value: object) -> list | tuple:
    return value if isinstance(value, list | tuple) and value and _is_map_style(value[0]) else [value]


def _is_map_style(value: object) -> bool:
    sized = isinstance(value, torch_data.Dataset) and hasattr(value, "__len__")
    return sized and not isinstance(value, torch_data.IterableDataset)


def _fingerprint(split: Split, used: np.ndarray) -> Fingerprint:
    source = beneath(split, used[:0])[0]

    def mask(dataset: Dataset, indices: np.ndarray | range) -> np.ndarray:
        """Mark the source's samples that these are made from."""
        listed = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
        marked = np.zeros(len(source), bool)
        marked[beneath(dataset, listed.astype(np.int64, copy=False))[1]] = True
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
