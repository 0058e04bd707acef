"""A batch's loss with its weight and parts, and the criterion for models that compute their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Weight = float | Tensor
"""A number, or a 0-d tensor where reading it would wait for a GPU."""

IGNORED = -100
"""The target that torch's criteria leave out by default."""


@dataclass(frozen=True)
class Loss:
    """A batch's mean loss, with what the mean is over. A criterion or `compute_loss` may return it.

    Args:
        value: The mean loss, as a tensor of one number.
        weight: What the mean is over, such as the number of tokens. It weighs the batch in logged means, in
            accumulation and across processes. By default it is the number of rows, less ignored targets. A
            batch of weight 0 is skipped.
        parts: Means to log beside the loss, as `train/loss/NAME`, `val/loss/NAME` and so on.

    Example:
        >>> def masked_mse(output, target):
        ...     known = ~target.isnan()
        ...     errors = output[known] - target[known]
        ...     return tnl.Loss(errors.square().mean(), known.sum(), parts={"bias": errors.mean()})
        >>> masked_mse(torch.ones(3), torch.tensor([3.0, torch.nan, 3.0]))
        Loss(value=tensor(4.), weight=tensor(2), parts={'bias': tensor(-2.)})
    """

    value: Tensor
    weight: Weight | None = None
    parts: Mapping[str, Weight] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, number in {"weight": self.weight, **self.parts}.items():
            if isinstance(number, Tensor) and number.numel() != 1:
                raise ValueError(f"Loss: {name!r} has shape {tuple(number.shape)}; give one number.")
        weight = 0.0 if self.weight is None else as_number(self.weight)
        if isinstance(weight, float) and not 0 <= weight < torch.inf:
            raise ValueError(
                f"Loss: the weight is {weight}; it counts something, so is finite and at least 0."
            )


def as_number(value: Weight) -> Weight:
    """Return a float, or a detached 0-d tensor if the value is on a GPU."""
    if not isinstance(value, Tensor):
        return float(value)
    return float(value.detach()) if value.is_cpu else value.detach().reshape(())


class ModelLoss(nn.Module):
    """The criterion for a network that returns its own loss, as Hugging Face's models do.

    The engine passes each batch, a flat mapping, to the network as keywords. The output's "loss" is trained
    on, and is taken for a mean over the targets that are not -100. Meters get its "logits" and those targets.

    Args:
        target: The batch's field that holds the targets.
        shift: Whether the logits at one position predict the target at the next, as in a causal language
            model. By default it is whichever gives the model's own loss as the cross-entropy.

    Example:
        >>> class Classifier(nn.Linear):
        ...     def forward(self, features, labels):
        ...         logits = super().forward(features)
        ...         return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}
        >>> tnl.ModelLoss()(Classifier(4, 3)(features=torch.ones(2, 4), labels=torch.tensor([0, 2]))).shape
        torch.Size([])
        >>> engine = tnl.OptimEngine(Classifier(4, 3), tnl.ModelLoss())
    """

    ignore_index = IGNORED

    def __init__(self, target: str = "labels", shift: bool | None = None) -> None:
        super().__init__()
        self.target = target
        self.shift = shift

    def forward(self, output: Any) -> Tensor:
        """Return the loss that the network's output holds."""
        loss = _field(output, "loss")
        if loss is None:
            raise ValueError(
                f'ModelLoss found no "loss" in the network\'s output, a {type(output).__name__}. Hugging '
                f"Face's models return one if they have a task's head and the batch has {self.target!r}."
            )
        return loss

    def scored(self, output: Any, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the logits and the targets that they predict, position by position."""
        logits, target = _field(output, "logits"), batch.get(self.target)
        if logits is None or target is None:
            return output if logits is None else logits, target
        if target.is_floating_point():  # A regression head gives (N, 1) for targets (N,).
            return logits.reshape_as(target) if logits.numel() == target.numel() else logits, target
        if target.ndim != 2 or logits.shape[:-1] != target.shape:
            return logits, target
        alignments = {False: (logits, target), True: (logits[:, :-1], target[:, 1:])}
        if self.shift is None:
            loss = self(output).detach()
            fitting = [shift for shift, pair in alignments.items() if _is_cross_entropy(loss, *pair)]
            if not fitting:
                raise ValueError(
                    "The model's loss is not the plain cross-entropy of its logits, so ModelLoss cannot tell "
                    "which targets they predict. Pass shift=True for a causal language model, else False."
                )
            if len(fitting) == 1:
                self.shift = fitting[0]
        return alignments[bool(self.shift)]


Criterion = nn.Module | Callable[..., Tensor | Loss]
"""A function of the output and the target that returns the mean loss, or a `ModelLoss`."""


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_cross_entropy(loss: Tensor, logits: Tensor, target: Tensor) -> bool:
    own = nn.functional.cross_entropy(logits.detach().flatten(0, 1).float(), target.flatten())
    return bool(own.isclose(loss.float(), rtol=max(1e-5, 2 * torch.finfo(loss.dtype).eps), equal_nan=True))
