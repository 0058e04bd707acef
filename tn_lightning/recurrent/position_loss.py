"""An evaluation's loss by position in the sequence, which shows how a network uses its context."""

from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from .._internal import rng
from .._internal.arrays import moved
from .._internal.distributed import all_gather
from .._internal.tree import map_tensors, tensors
from ..engine.criteria import Scorer
from ..engine.loss import Loss, as_number
from ..engine.loss_totals import Entry, LossTotals, means
from .stateful.lanes import Nest


class PositionLoss:
    """The criterion's means over the steps 1, 2, 3 to 4, 5 to 8 and so on of all sequences in one pass.

    A criterion returns only a mean, so it is called again on each such range of a chunk's scored rows.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._totals = LossTotals(must_be_finite=False)
        self._done = np.zeros(0, np.int64)  # How many steps each lane's sequence has had.
        self._ranges = np.zeros(0, np.int64)

    def advance(self, reset: Tensor, rows: Tensor | None) -> None:
        """Move on to a chunk, given its resets (T, B) and which of its flattened positions are scored."""
        starts, lanes = reset.cpu().numpy(), reset.shape[1]
        steps = np.arange(len(starts))[:, None]
        done = np.pad(self._done[:lanes], (0, max(lanes - len(self._done), 0)))
        positions = steps - np.maximum.accumulate(np.where(starts, steps, -done))
        self._done = positions[-1] + 1
        ranges = np.frexp(positions.ravel())[1]  # The number of bits.
        self._ranges = ranges if rows is None else ranges[rows.numpy()]

    def add(self, output: Nest, target: Nest) -> None:
        """Score the chunk's rows."""
        if any(x.ndim and len(x) != len(self._ranges) for x in tensors((output, target))):
            return  # A subclass scores other rows.
        restore_generators = rng.save_point()
        for number in np.unique(self._ranges):
            rows = torch.from_numpy(np.flatnonzero(self._ranges == number))
            own = map_tensors(partial(take_rows, rows=rows), (output, target))
            loss = self._scorer(*own)
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            weight = self._scorer.weight(*own) if loss.weight is None else as_number(loss.weight)
            self._totals.add(Entry(str(2**number), as_number(loss.value), weight, 0))
        restore_generators()

    def curve(self, processes: int) -> dict[int, float]:
        """Return each range's mean by its last step. All processes must call this together."""
        self._totals.settle()
        by_name = means(all_gather(self._totals.epoch, processes))
        return dict(sorted((int(name), mean) for name, mean in by_name.items()))


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return a tensor's rows at indices on the CPU, without waiting for a GPU. A single number stays."""
    if tensor.ndim == 0:
        return tensor
    return tensor.index_select(0, moved(rows, tensor.device))


def curve_figure(curve: dict[int, float]) -> Figure:
    """Draw what `PositionLoss.curve` returns."""
    figure = Figure((5, 3.4), dpi=100)
    ax = figure.add_axes((0.16, 0.24, 0.81, 0.72), xlabel="Up to step", ylabel="Loss")
    ax.plot(np.log2(list(curve)), list(curve.values()), "o-")
    ax.set_xticks(np.log2(list(curve)), [f"{last:,}" for last in curve], rotation=45, fontsize=8)
    return figure
