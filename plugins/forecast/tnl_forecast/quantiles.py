"""The quantiles that are forecast, and their loss."""

import torch
from torch import Tensor, nn

import tn_lightning as tnl

QUANTILES = (0.025, 0.1, 0.5, 0.9, 0.975)
MEDIAN = 2

INTERVALS = {80: (1, 3), 95: (0, 4)}
"""For each interval's level, the positions of its ends among the quantiles."""

COLUMNS = {"forecast": MEDIAN} | {
    f"forecast-{side}-{level}": position
    for level, ends in INTERVALS.items()
    for side, position in zip(("lo", "hi"), ends, strict=True)
}


class QuantileLoss(nn.Module):
    """Twice the mean pinball loss, which at the median is the absolute error.

    Example:
        >>> QuantileLoss()(torch.zeros(1, 5, 2), torch.tensor([[3.0, torch.nan]])).value
        tensor(3.)
    """

    def forward(self, output: Tensor, target: Tensor) -> tnl.Loss:
        """Score quantiles (N, 5, horizon) against targets (N, horizon), of which NaN are left out."""
        known = ~target.isnan()
        errors = target.nan_to_num()[:, None] - output
        slopes = (errors.new_tensor(QUANTILES)[:, None] - 0.5 + 0.5 * errors.detach().sign()) * known[:, None]
        count = known.sum()
        return tnl.Loss(2 * torch.sum(errors * slopes) / (len(QUANTILES) * count.clamp(min=1)), count)
