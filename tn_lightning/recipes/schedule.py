"""The learning-rate schedule of the built-in recipes."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup_cosine(
    optimizer: Optimizer, total_steps: int, warmup: float = 0.1, floor: float = 0.02
) -> LambdaLR:
    """Raise the rate linearly to the optimizer's own, then lower it along a cosine.

    Unlike OneCycleLR it works for any number of steps, and follows a run that is resumed with more of them.

    Args:
        optimizer: Its rate is the peak.
        total_steps: The length of the run.
        warmup: The share of the steps spent rising.
        floor: The last rate, as a share of the peak.

    Returns:
        A scheduler to step after each update.
    """
    if not (0 <= warmup <= 1 and 0 <= floor <= 1):
        raise ValueError(f"warmup is {warmup} and floor is {floor}; both are shares, from 0 to 1.")
    rising = int(warmup * total_steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / (rising + 1)
        done = min((step - rising) / max(total_steps - rising - 1, 1), 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2

    return LambdaLR(optimizer, factor)
