"""Weighing the batches of one update together, over an accumulation window and over processes."""

from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .criteria import Weight


class Window:
    """Keeps the gradient equal to that of the mean loss over everything scored since the last update.

    Lightning and DDP average batches and processes equally. Here each loss is scaled by its share of the
    weight so far, and the earlier gradient by the rest, so that the gradient is a true mean at every moment,
    for clipping, loss scaling and hooks alike.

    Attributes:
        weight: The weight of the window so far, over all processes.
        scored: Whether this process is known to have added to it.
    """

    def __init__(self) -> None:
        self.weight: Weight = 0.0
        self.scored = False
        self._evaluated = (-1, -1)
        self._updated = False
        self._step_hook: RemovableHandle | None = None

    def is_repeat(self, trainer: Trainer, index: int) -> bool:
        """Tell whether the optimizer asks for batch `index` again, as L-BFGS does."""
        before, self._evaluated = self._evaluated, (trainer.global_step, index)
        if before == self._evaluated and trainer.accumulate_grad_batches > 1:
            raise ValueError(
                "This optimizer evaluates its batch several times, which accumulate_grad_batches cannot "
                "repeat; use a larger batch instead."
            )
        return before == self._evaluated

    def add(
        self, trainer: Trainer, index: int, loss: Tensor | None, weight: Weight, unscored: list[Tensor]
    ) -> tuple[Tensor, Weight, Weight]:
        """Add batch `index` of the epoch; `loss` is None if it has nothing to score on this process.

        The backward pass then still goes through the `unscored` outputs, with a gradient of zero.

        Returns:
            What to hand to Lightning, and the batch's mean loss and weight over all processes.
        """
        batches, world = trainer.accumulate_grad_batches, trainer.world_size
        opens = index % batches == 0
        self.scored = loss is not None or (self.scored and not opens)
        if loss is None:
            loss = _zero(trainer, unscored)
        mean: Weight = loss.detach()
        total = weight
        if batches == world == 1:
            self.weight = weight
            return loss, mean, total
        if world > 1:
            mean, total = _over_processes(loss.detach(), weight)
        earlier = 0.0 if opens else self.weight
        self.weight = earlier + total
        divisor = self.weight + (self.weight == 0)
        if not opens:
            _scale_gradients(trainer.lightning_module.parameters(), earlier / divisor)
        share = loss * (weight * world * batches / divisor)
        # The value is the same on every process, so that a line search takes the same path on each.
        return share - share.detach() + mean, mean, total

    def close(self, trainer: Trainer, optimizer: Optimizer) -> bool:
        """Get ready for the optimizer's step, and tell whether it has anything to learn from."""
        # Only a process that has scored nothing itself waits for a GPU here.
        if not self.scored and (trainer.world_size == 1 or float(self.weight) == 0):
            optimizer.zero_grad(set_to_none=True)  # A gradient of zero would still move Adam's weights.
            return False
        if trainer.scaler is None:
            self._updated = True
        elif self._step_hook is None:  # A loss scaler skips the step if the gradient has overflowed.
            self._step_hook = optimizer.register_step_post_hook(lambda *_: setattr(self, "_updated", True))
        return True

    def take_updated(self) -> bool:
        """Tell whether the optimizer has really stepped since the last such call."""
        if self._step_hook is not None:
            self._step_hook.remove()
        updated, self._updated, self._step_hook, self._evaluated = self._updated, False, None, (-1, -1)
        return updated


def _zero(trainer: Trainer, outputs: list[Tensor]) -> Tensor:
    """Give a loss of 0; it reaches every parameter where DDP or a loss scaler expects gradients."""
    module = trainer.lightning_module
    zero = torch.zeros((), device=module.device, requires_grad=True)
    if trainer.world_size == 1 and trainer.scaler is None:
        return zero
    return sum((each.flatten()[:0].sum() for each in (*outputs, *module.parameters())), zero)


def _over_processes(loss: Tensor, weight: Weight) -> tuple[Weight, Weight]:
    loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
    sums = torch.stack([loss, torch.ones_like(loss)]) * weight
    torch.distributed.all_reduce(sums)
    weighted, total = sums.tolist() if sums.is_cpu else sums
    return weighted / (total + (total == 0)), total


def _scale_gradients(parameters: Iterable[nn.Parameter], factor: Weight) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
