"""Turn named counts or fractions into consecutive ranges."""

import itertools
import math
import numbers
from collections.abc import Mapping

import numpy as np


def check_partitions(partitions: Mapping[str, float], owner: str) -> bool:
    """Check what can be checked without a size, and return whether the values are counts."""
    if not isinstance(partitions, Mapping) or not partitions:
        raise TypeError(
            f'{owner}: name the partitions, as in {{"train": 0.9, "val": 0.1}}; got {partitions!r}.'
        )
    for name, value in partitions.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
            raise ValueError(f"{owner}: partition {name!r} is {value!r}; give a count or a fraction.")
    if all(isinstance(value, numbers.Integral) for value in partitions.values()):
        return True
    if (total := math.fsum(partitions.values())) > 1 + 1e-6:
        raise ValueError(
            f"{owner}: the fractions {dict(partitions)} sum to {total:g}, which is more than 1; give either "
            "fractions, or counts as integers."
        )
    return False


def cut(partitions: Mapping[str, float], size: int, owner: str, unit: str, whole: str) -> dict[str, range]:
    """Return each partition's range. Rounding the running total, not each part, loses nothing."""
    counts = check_partitions(partitions, owner)
    ends = list(itertools.accumulate(partitions.values()))
    if not counts:
        ends = [size if end > 1 - 1e-6 else math.floor(end * size + 0.5 + 1e-9) for end in ends]
    elif ends[-1] > size:
        raise ValueError(
            f"{owner}: the partitions need {ends[-1]} {unit} but {whole} has {size}; lower the counts or "
            "use fractions."
        )
    return dict(zip(partitions, itertools.starmap(range, itertools.pairwise([0, *ends])), strict=True))


def cut_by_group(ranges: Mapping[str, range], groups: np.ndarray) -> dict[str, np.ndarray]:
    """Give each part whole groups, in order of first appearance, as near its size as they allow."""
    _, first, group_of, sizes = np.unique(
        groups, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    appearance = first.argsort()
    edges = np.concatenate([[0], sizes[appearance].cumsum()])
    rank = appearance.argsort()[group_of.reshape(-1)]
    waiting = sum(map(bool, ranges.values()))
    if waiting > len(sizes):
        raise ValueError(f"SplitDataset: {waiting} partitions need a group each, but there are {len(sizes)}.")
    members, start = {}, 0
    for name, wanted in ranges.items():
        stop = start
        if wanted:
            waiting -= 1
            stop = int(np.clip(np.abs(edges - wanted.stop).argmin(), start + 1, len(sizes) - waiting))
        members[name] = np.flatnonzero((start <= rank) & (rank < stop))
        start = stop
    return members
