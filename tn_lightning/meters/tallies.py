"""Count one class's true and false positives at every threshold, from stored scores or from bins."""

from typing import NamedTuple

import numpy as np

NEGATIVE, POSITIVE, IGNORED = range(3)


class Tally(NamedTuple):
    """The weight of the positive and of the negative samples at or above each falling threshold.

    The first threshold is above all scores. Each later one adds some weight.
    """

    thresholds: np.ndarray
    true: np.ndarray
    false: np.ndarray


def from_scores(scores: np.ndarray, kinds: np.ndarray, weights: np.ndarray | None) -> Tally:
    """Return the tally of samples, each `NEGATIVE`, `POSITIVE` or `IGNORED`."""
    if weights is not None:
        thresholds, ranks = np.unique(scores, return_inverse=True)
        sums = np.bincount(ranks + len(thresholds) * kinds.astype(np.int64), weights, 3 * len(thresholds))
        return from_bins(thresholds, sums.reshape(3, -1))
    # Two plain sorts take a fraction of the time of one argsort.
    scored = scores.compress(kinds != IGNORED) if IGNORED in kinds else scores
    thresholds, counts = np.unique(scored, return_counts=True)
    ranks = thresholds.searchsorted(np.sort(scores.compress(kinds == POSITIVE)))
    true = np.bincount(ranks, minlength=len(thresholds))
    return _running(thresholds, true, counts - true)


def from_bins(edges: np.ndarray, weights: np.ndarray) -> Tally:
    """Return the tally of bins with rising lower edges, given the weights of each kind in each bin."""
    used = weights[POSITIVE] + weights[NEGATIVE] > 0
    return _running(edges[used], weights[POSITIVE, used], weights[NEGATIVE, used])


def _running(thresholds: np.ndarray, true: np.ndarray, false: np.ndarray) -> Tally:
    sums = np.zeros((2, len(thresholds) + 1))
    sums[0, 1:], sums[1, 1:] = true[::-1].cumsum(), false[::-1].cumsum()
    return Tally(np.concatenate([np.full(1, np.inf, thresholds.dtype), thresholds[::-1]]), *sums)
