"""Fingerprint the splits behind a dataset."""

import hashlib
import pickle

import numpy as np

from .._internal.arrays import ARRAYS, as_array
from .._internal.rng import seeded
from .._internal.splits import Fingerprint, pack
from .dataset import Dataset
from .nests import field_name, leaves
from .seeding import LAZY
from .wrappers.base import Wrapper, layers
from .wrappers.period import PeriodDataset
from .wrappers.split import Part


def fingerprints(dataset: Dataset) -> list[Fingerprint]:
    """Return a fingerprint of each split behind the dataset."""
    return [_describe(layer) for layer in layers(dataset) if isinstance(layer, Part | PeriodDataset)]


def _describe(split: Part | PeriodDataset) -> Fingerprint:
    source, divided = _traced(split._below, np.arange(len(split._below)))
    if isinstance(split, Part):
        parts = str({name: len(members) for name, members in split._members.items()})
        members = _hash([_mask(source, divided[each]) for each in split._members.values()])
    else:
        members = parts = str(split.partitions)
    with seeded(0):
        samples = source._read_samples(np.linspace(0, len(source) - 1, 8).astype(np.int64), LAZY)
    content: dict[str, list] = {}
    for path, value in (leaf for sample in samples for leaf in leaves(sample)):
        if isinstance(value, ARRAYS):
            array = as_array(value)
            value = array.shape, array.flat[:: array.size // 256 + 1].tolist()
        content.setdefault(field_name(path), []).append(value)
    return Fingerprint(
        kind="split" if isinstance(split, Part) else "split_time",
        parts=parts,
        members=members,
        divides=_hash(_mask(source, divided)),
        size=len(source),
        content={name: _hash(values) for name, values in content.items()},
        used=pack(_mask(*_traced(split, np.arange(len(split))))),
    )


def _traced(dataset: Dataset, indices: np.ndarray) -> tuple[Dataset, np.ndarray]:
    while isinstance(dataset, Wrapper):
        indices, dataset = dataset._map(indices), dataset._below
    return dataset, indices


def _mask(source: Dataset, indices: np.ndarray) -> np.ndarray:
    mask = np.zeros(len(source), bool)
    mask[indices] = True
    return mask


def _hash(value: object) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()[:16]
