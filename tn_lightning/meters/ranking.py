"""How well the best-scored candidates of each query are chosen: precision at k, and NDCG."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import as_tensor
from .arrays import Array, count, floating, largest, library, quotient, ratio, stack
from .inputs import LARGEST, Values
from .keyed import KeyedMeter
from .merging import State


class PrecisionAtKMeter(KeyedMeter):
    """The percentage of each query's k best-scored candidates that are relevant, averaged over queries.

    A tie or a NaN never counts in a relevant candidate's favour. A score of -inf marks padding, and ranks
    that a query cannot fill count as misses. With nothing seen, the results are NaN.

    Args:
        topk: The values of k.
        dim: The axis along which a query's candidates lie. All other axes list queries.
        online: Each `add`, on any process, brings more candidates for the same queries.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.PrecisionAtKMeter([1, 2])
        >>> meter.add([[0.9, 0.5, 0.1]], [[1, 0, 1]])
        >>> meter.value()
        {1: 100.0, 2: 50.0}
    """

    settings = ("topk", "online")
    higher_is_better = True
    _label = "precision"

    leaders: Tensor
    """(2, queries, k): each query's best scores among its relevant and among its other candidates."""

    def __init__(
        self, topk: int | Iterable[int] = (10,), dim: int = -1, online: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.topk = self._read_keys("topk", topk, self._inputs.whole)
        self.dim, self.online = dim, online
        if online:
            self._columns = "queries", 1
            self.add_state("leaders", -math.inf, _best_leaders)
        for name in () if online else ("queries", *(f"hits_{k}" for k in self.topk)):
            self.add_state(name, 0, "sum")

    def update(self, output: Values, target: Values) -> None:
        """Take in scores and targets of 0 and 1, of one shape."""
        arrays = self._inputs.matching(output, target)
        shape, most = tuple(arrays[0].shape), self.topk[-1]
        if not -len(shape) <= self.dim < len(shape):
            raise self._inputs.error(
                f"dim={self.dim} but the output has shape {shape}; name one of its axes."
            )
        if 0 in shape:
            return self._accumulate({})
        scores, relevant = (each.swapaxes(self.dim, -1).reshape(-1, shape[self.dim]) for each in arrays)
        relevant = self._inputs.binary(relevant)[0]
        if not isinstance(scores, Tensor) and scores.shape[1] > 32 * most:
            scores, relevant = _shortlist(floating(scores), relevant, most)
        scores, xp = self._inputs.scores(scores, relevant), library(scores)
        leaders = xp.full((2, len(scores), most), -math.inf, dtype=scores.dtype, device=scores.device)
        for best, mask in zip(leaders, (relevant, ~relevant), strict=True):
            best[:, : scores.shape[1]] = largest(xp.where(mask, scores, -math.inf), most)
        return self._accumulate({"leaders": leaders} if self.online else self._hits(leaders))

    def _hits(self, leaders: Array) -> State:
        # The j-th best relevant candidate is among the best k if it beats the (k + 1 - j)-th best other one.
        (relevant, others), flip = leaders, library(leaders).fliplr
        hits = {f"hits_{k}": count(relevant[:, :k] > flip(others[:, :k])) for k in self.topk}
        return {"queries": len(relevant), **hits}

    def _results(self) -> list[Array]:
        state = self._states
        if self.online:
            state = self._hits(self.leaders if self.leaders.ndim else self.leaders.new_zeros(2, 0, 1))
        return [quotient(100 * state[f"hits_{k}"], k * state["queries"]) for k in self.topk]


def _shortlist(scores: np.ndarray, relevant: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Drop the candidates far from the top, unless a NaN or a long tie makes them matter."""
    top, columns = (each.numpy() for each in as_tensor(scores).topk(k + 4))
    if np.isnan(top[:, 0]).any() or (top[:, k - 1] == top[:, -1]).any():
        return scores, relevant
    return top, np.take_along_axis(relevant, columns, 1)


def _best_leaders(stacked: Tensor) -> Tensor:
    if stacked.ndim == 1:  # None of them has seen anything.
        return stacked[0]
    return torch.cat(stacked.unbind(), -1).topk(stacked.shape[-1]).values


class NDCGMeter(KeyedMeter):
    """The mean over queries of normalised discounted cumulative gain, with the relevance as the gain.

    As in scikit-learn, tied candidates share their gains, and a query with nothing relevant scores 0. A NaN
    never counts in a relevant candidate's favour. With nothing seen, the results are NaN.

    Args:
        topk: The values of k.
        discount: `"standard"` divides the gain at a rank by log2(rank + 1), as scikit-learn and
            torchmetrics do, and `"torchnet"` by max(1, log2(rank)).
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.NDCGMeter([1])
        >>> meter.add([[0.9, 0.5, 0.1]], [[1, 4, 0]])
        >>> meter.value()
        {1: 0.25}
    """

    settings = ("topk", "discount")
    higher_is_better = True
    _label = "ndcg"

    def __init__(
        self,
        topk: int | Iterable[int] = (1,),
        *,
        discount: Literal["standard", "torchnet"] = "standard",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.topk = self._read_keys("topk", topk, self._inputs.whole)
        if discount not in ("standard", "torchnet"):
            raise self._inputs.error(f"discount is {discount!r}; use 'standard' or 'torchnet'.")
        self.discount = discount
        self.add_state("queries", 0, "sum")
        for k in self.topk:
            self.add_state(f"total_{k}", 0.0, "sum")

    def update(self, output: Values, target: Values) -> None:
        """Take in scores and relevances of 0 or more, both of shape (..., candidates)."""
        scores, gains = self._inputs.matching(output, target)
        if 0 in scores.shape:
            return self._accumulate({})
        shape, xp = (-1, scores.shape[-1] if scores.ndim else 1), library(scores)
        gains, depth = floating(gains.reshape(shape)), min(self.topk[-1], shape[1])
        self._inputs.require(
            gains, 0, LARGEST, "a relevance is {}; relevances must be finite and not negative."
        )
        ranks = xp.arange(1, depth + 1, dtype=xp.float64, device=gains.device)
        worth = 1 / xp.log2(ranks + 1 if self.discount == "standard" else ranks.clip(2))
        ranked = _ranked_gains(self._inputs.scores(scores.reshape(shape), gains > 0), gains, depth)
        found, ideal = stack([ranked, largest(gains, depth)]) * worth
        part = {f"total_{k}": ratio(found[:, :k].sum(1), ideal[:, :k].sum(1)).sum() for k in self.topk}
        return self._accumulate({"queries": len(gains), **part})

    def _results(self) -> list[Array]:
        return [quotient(self._states[f"total_{k}"], self._states["queries"]) for k in self.topk]


def _ranked_gains(scores: Array, gains: Array, depth: int) -> Array:
    """Return for each of the first ranks the mean gain of the candidates with its score."""
    values, relevances = as_tensor(scores), as_tensor(gains)
    top, order = values.topk(min(depth + 1, values.shape[1]))
    if not isinstance(scores, Tensor) and not (top.numpy()[:, 1:] == top.numpy()[:, :-1]).any():
        return relevances.gather(1, order[:, :depth]).numpy()
    cuts = top[:, :depth].neg().contiguous()
    # A candidate belongs to the first rank with its score, or to a spare rank if it is below them all.
    ranks = torch.searchsorted(cuts, values.neg().contiguous())
    sums = values.new_zeros((len(values), depth + 1), dtype=torch.float64)
    means = sums.scatter_reduce(1, ranks, relevances.double(), "mean", include_self=False)
    return library(scores).asarray(means.gather(1, torch.searchsorted(cuts, cuts)))
