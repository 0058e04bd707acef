"""Perplexity and bits per symbol."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from .._internal.arrays import as_tensor
from .arrays import blocks, count, floating, library
from .classes import ClassMeter
from .inputs import Values


class PerplexityMeter(ClassMeter):
    """The exponential of the mean cross-entropy, with every position weighing the same.

    With nothing seen, the value is NaN.

    Args:
        bits: Return bits per symbol, the perplexity's logarithm to base 2, as the value.
        ignore_index: A target that marks positions to leave out, as in torch's criteria.
        class_dim: The output's axis of classes, as in `ClassErrorMeter`.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.PerplexityMeter()
        >>> meter.add(torch.zeros(5, 8), torch.arange(5))
        >>> round(meter.value(), 3), round(meter.bits_per_symbol(), 3)
        (8.0, 3.0)
    """

    higher_is_better = False
    nats: Tensor
    count: Tensor

    def __init__(
        self,
        *,
        bits: bool = False,
        ignore_index: int | None = -100,
        class_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, class_dim, logits=True, **kwargs)
        self.bits = bits
        self.add_state("nats", 0.0, "sum")
        self.add_state("count", 0, "sum")

    def update(self, output: Values, target: Values) -> None:
        """Take in logits or log-probabilities, and symbols, in the shapes that `ClassErrorMeter` takes."""
        logits, labels, _ = self._rows(*self._inputs.read(output, target))
        labels, scored = self._labels(labels, logits.shape[1])
        xp, nats = library(logits), 0.0
        if scored is not None:
            labels = xp.where(scored, labels, -100)  # cross_entropy leaves these out, even if they are NaN.
        for block in blocks(logits):
            losses = cross_entropy(
                as_tensor(floating(logits[block])), as_tensor(labels[block]), reduction="none"
            )
            nats += xp.asarray(losses).sum(dtype=xp.float64)
        self._accumulate({"nats": nats, "count": len(labels) if scored is None else count(scored)})

    def compute(self) -> Tensor:
        """Return the value as a tensor."""
        mean = self.nats / self.count
        return mean / math.log(2) if self.bits else mean.exp()

    def bits_per_symbol(self) -> float:
        """Return the mean cross-entropy in bits."""
        return float(self._read(lambda: self.nats / self.count)) / math.log(2)
