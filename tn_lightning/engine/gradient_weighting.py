"""Weighing the batches of one update together, over an accumulation window and over processes."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from .loss import Weight


class GradientWeighting:
    """Keeps the gradient equal to that of the mean loss over everything scored since the last update.

    Lightning and DDP average batches and processes equally. Here each loss is scaled by its share of the
    weight so far, and the earlier gradient by the rest, so that the gradient is a true mean at every moment,
    for clipping, loss scaling and hooks alike.

    Attributes:
        weight: The weight of the window so far, over all processes.
        scored: Whether this process is known to have added to it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.weight: Weight = 0.0
        self.scored = False

    def add(
        self, index: int, loss: Tensor | None, weight: Weight, unscored: list[Tensor]
    ) -> tuple[Tensor, Weight, Weight]:
        """Add batch `index` of the epoch; `loss` is None if it has nothing to score on this process.

        The backward pass then still goes through the `unscored` outputs, with a gradient of zero.

        Returns:
            What to hand to Lightning, and the batch's mean loss and weight over all processes.
        """
        batches, world = self.trainer.accumulate_grad_batches, self.trainer.world_size
        opens = index % batches == 0
        self.scored = loss is not None or (self.scored and not opens)
        if loss is None:
            loss, weight = self._zero(unscored), 0
        mean, total = over_processes(loss.detach(), weight, world)
        if batches == world == 1:
            self.weight = weight
            return loss, mean, total
        earlier = 0.0 if opens else self.weight
        self.weight = earlier + total
        divisor = self.weight + (self.weight == 0)
        for parameter in () if opens else self.trainer.lightning_module.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(earlier / divisor)
        share = loss * (weight * world * batches / divisor)
        # The value is the same on every process, so that a line search takes the same path on each.
        return share - share.detach() + mean, mean, total

    @property
    def is_empty(self) -> bool:
        """Whether no process has scored anything. Only one that has not itself waits for a GPU here."""
        return not self.scored and (self.trainer.world_size == 1 or float(self.weight) == 0)

    def _zero(self, outputs: list[Tensor]) -> Tensor:
        """Return a loss of 0; it reaches every parameter where DDP or a loss scaler expects gradients."""
        module = self.trainer.lightning_module
        zero = torch.zeros((), device=module.device, requires_grad=True)
        if self.trainer.world_size == 1 and self.trainer.scaler is None:
            return zero
        return sum((each.flatten()[:0].sum() for each in (*outputs, *module.parameters())), zero)


def over_processes(loss: Tensor, weight: Weight, processes: int) -> tuple[Weight, Weight]:
    """Return the weighted mean of the processes' losses, and the sum of their weights."""
    if processes == 1:
        return loss, weight
    loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
    sums = torch.stack([loss, torch.ones_like(loss)]) * weight
    torch.distributed.all_reduce(sums)
    weighted, total = sums.tolist() if sums.is_cpu else sums
    return weighted / (total + (total == 0)), total
