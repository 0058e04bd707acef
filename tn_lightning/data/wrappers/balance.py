"""The wrapper that draws classes in chosen proportions."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..._internal.arrays import as_array
from .base import frozen
from .sampling import Drawn
from .scan import read_values
from .tracing import Order, aligned

# When k-hot labels cannot reach the distribution, fitting would starve some samples. It moves a sample's
# weight no further than this factor from its inverse-frequency weight.
_FIT_LIMIT = 20.0


class BalanceDataset(Drawn):
    """Samples drawn so that the classes come in chosen proportions, by default equal.

    The draw is stratified: each class, and each sample, appears as often as its share says, rounded up or
    down. It stands until `resample()`; a data module draws again for each training epoch. Give exactly one of
    `key`, `labels` and `weights`.

    Args:
        dataset: Any map-style dataset.
        key: The field that holds the label, or a function of the sample. Other fields are not read where
            the stack allows it.
        distribution: Each class's share, in any unit: a mapping from class, or a sequence indexed by class.
        labels: One class, or one k-hot row, per sample. No sample is then read. For k-hot rows the shares
            are those of all labels drawn, met as nearly as their co-occurrence allows, and samples without
            a label keep their proportion.
        weights: One weight per sample, to which its number of draws is proportional.
        size: The number of samples; by default, that of the dataset.
        order: Whether `labels` or `weights` list the samples of the `"source"` or of this `"dataset"`. It
            is needed only when both have the same length and a different order.
        seed: Fixes the draw. By default it is the seed of `seed_everything`, or 0.

    Example:
        >>> skewed = tnl.TensorDataset({"target": [0] * 9 + [1]})
        >>> skewed.balance("target")[:]["target"].bincount()
        tensor([5, 5])
    """

    _in_random_order = True

    def __init__(
        self,
        dataset: Any,
        key: Any = None,
        distribution: Any = None,
        *,
        labels: Any = None,
        weights: Any = None,
        size: int | None = None,
        order: Order | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, size, seed)
        if sum(given is not None for given in (key, labels, weights)) != 1:
            raise TypeError("BalanceDataset: give exactly one of `key`, `labels` and `weights`.")
        if weights is not None and distribution is not None:
            raise TypeError("BalanceDataset: `weights` already fix the distribution; give one or the other.")
        if hasattr(key, "__len__") and not isinstance(key, str):
            key, labels = None, key
        self._request = (key, labels, weights, distribution, order)
        self._build()

    def _build(self) -> None:
        key, labels, weights, distribution, order = self._request
        below = frozen(self.dataset)
        if below.batched or len(below) == 0:
            problem = "is batched; balance first, then batch" if below.batched else "is empty"
            raise ValueError(f"BalanceDataset: the dataset {problem}.")
        self._kinds: np.ndarray | None = None  # each sample's entry in `_weights`, when samples share them
        if weights is not None:
            weights = _shares(aligned(weights, below, order, "BalanceDataset", "weights"), "weights")
            self._weights = weights.astype(np.float32)
        else:
            if key is None:
                labels = aligned(labels, below, order, "BalanceDataset", "labels")
            else:
                labels = read_values(below, key, "Reading labels")
            labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
            kinds, self._weights = (_by_class if labels.ndim == 1 else _by_label_set)(labels, distribution)
            self._kinds = kinds.astype(np.min_scalar_type(len(self._weights)))
        self._below = below
        if not self._switches:
            self._request = (None,) * 5
        self._redraw()

    def _draw(self, count: int, available: int, seed: int) -> np.ndarray:
        # Evenly spaced points on a line where each class lies in one piece, its samples in random order.
        generator = np.random.default_rng(seed)
        order = generator.permutation(available)
        if self._kinds is not None:
            order = order[self._kinds[order].argsort(kind="stable")]
        line = self._weights[order if self._kinds is None else self._kinds[order]].cumsum(dtype=np.float64)
        offset = generator.uniform(1e-6, 1 - 1e-6)
        passed = np.floor(line / line[-1] * count + offset).astype(np.int64)
        drawn = np.repeat(order, np.diff(passed, prepend=0))
        generator.shuffle(drawn)
        return drawn

    def candidates(self) -> np.ndarray:
        """Return the indices in the wrapped dataset of the samples that a draw can pick."""
        self._follow()
        return np.flatnonzero(self._weights if self._kinds is None else self._weights[self._kinds])

    def for_epoch(self, seed: int) -> Self:
        return self._redrawn(lambda below: below, seed)


def _shares(values: Any, name: str) -> np.ndarray:
    shares = as_array(values).astype(np.float64)
    if shares.ndim != 1 or not np.isfinite(shares).all() or (shares < 0).any() or not shares.any():
        raise ValueError(
            f"BalanceDataset: `{name}` must be a row of finite numbers, none negative, not all 0."
        )
    return shares / shares.sum()


def _targets(classes: list[Any], distribution: Any) -> np.ndarray:
    """Return the share of each class that has samples."""
    if distribution is None:
        return np.full(len(classes), 1 / len(classes))
    names: Sequence[Any] = range(len(distribution))
    values = distribution
    if hasattr(distribution, "items"):  # a mapping, or a pandas series
        names, values = zip(*distribution.items(), strict=True)
    shares = dict(zip(names, _shares(values, "distribution"), strict=True))
    if unnamed := [name for name in classes if name not in shares]:
        raise ValueError(
            f"BalanceDataset: `distribution` gives no share to the classes {unnamed[:10]}; a share of 0 "
            "leaves a class out."
        )
    if absent := [name for name in shares.keys() - set(classes) if shares[name]]:
        raise ValueError(
            f"BalanceDataset: `distribution` asks for the classes {absent[:10]}, which no sample has."
        )
    return np.array([shares[name] for name in classes])


def _by_class(labels: np.ndarray, distribution: Any) -> tuple[np.ndarray, np.ndarray]:
    labels = np.array(labels.tolist()) if labels.dtype == object else labels
    if labels.dtype == object or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise ValueError("BalanceDataset: labels must be whole numbers or strings; bin other values first.")
    classes, kinds, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return kinds, _targets(classes.tolist(), distribution) / counts


def _by_label_set(labels: np.ndarray, distribution: Any) -> tuple[np.ndarray, np.ndarray]:
    if labels.ndim != 2 or not labels.any() or ((labels != 0) & (labels != 1)).any():
        raise ValueError(
            f"BalanceDataset: labels of shape {labels.shape} must be k-hot rows of 0 and 1, not all 0."
        )
    packed = np.ascontiguousarray(np.packbits(labels != 0, axis=1))
    rows = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first, kinds, counts = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    in_set, label = labels[first].nonzero()
    classes, label = np.unique(label, return_inverse=True)
    targets = _targets(classes.tolist(), distribution)
    sizes = np.bincount(in_set, minlength=len(first))

    def label_totals(weights: np.ndarray) -> np.ndarray:
        return np.bincount(label, (weights * counts)[in_set])

    def mean_per_set(per_label: np.ndarray) -> np.ndarray:
        return np.bincount(in_set, per_label[label], len(first)) / np.maximum(sizes, 1)

    weights = start = mean_per_set(targets / label_totals(np.ones(len(first))))
    for _ in range(300):  # iterative proportional fitting
        totals = label_totals(weights)
        ratios = np.log((targets + 1e-12) / (totals + 1e-12))
        if np.abs(ratios).max() < 1e-4:
            break
        weights = np.clip(weights * np.exp(mean_per_set(ratios)), start / _FIT_LIMIT, start * _FIT_LIMIT)
    labelled = sizes > 0
    return kinds, np.where(labelled, weights * counts[labelled].sum() / (weights @ counts), 1.0)
