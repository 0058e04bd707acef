"""What a hook sees."""

from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from .criteria import Scorer
from .loss import Criterion, Loss, Weight, as_number

STAGES = ("train", "val", "test", "predict")


@dataclass(eq=False, repr=False)
class State:
    """The one argument of every hook. Each stage has its own, and a hook may keep attributes on it.

    Attributes:
        stage: "train", "val", "test" or "predict".
        trainer: The Trainer that runs the engine.
        network: The user's module.
        criterion: The loss function, if there is one.
        meters: This stage's meters, reset at the start of each epoch or evaluation.
        val_meters: In training, the meters of the latest validation (of the first set, among several).
        optimizer: The optimizer during `fit`; under manual optimization, the first.
        dataset: The name of the evaluation set, where there are several.
        epoch: Finished epochs.
        t: Finished batches: of the whole training run, or of this evaluation.
        evaluation: How often this batch was evaluated before; above 0 only for optimizers like L-BFGS.
        sample: The batch. `on_sample` may replace it.
        output: The network's output. `on_forward` may replace it.
        scored: The output and the target, as the criterion and the meters get them.
        loss: The batch's mean loss on this process. `on_forward_criterion` may replace it.
        weight: What that mean is over; see `Loss`.
        parts: The named parts of the loss, which are logged beside it.

    Example:
        >>> def stop_when_good(state: tnl.State):
        ...     if state.val_meters["error"].value(1) < 5:
        ...         state.stop()
    """

    stage: str
    trainer: Trainer
    network: nn.Module
    criterion: Criterion | None
    meters: dict[str, Metric]
    val_meters: dict[str, Metric] = field(default_factory=dict)
    optimizer: Optimizer | None = None
    dataset: str = ""
    epoch: int = 0
    t: int = 0
    evaluation: int = 0
    sample: Any = None
    output: Any = None
    scored: tuple[Any, Any] = (None, None)
    loss: Tensor | None = None
    weight: Weight = 0
    parts: dict[str, Weight] = field(default_factory=dict)
    scorer: Scorer = field(init=False)

    def __post_init__(self) -> None:
        self.scorer = Scorer(self.criterion)

    @property
    def training(self) -> bool:
        """Whether this is the training stage."""
        return self.stage == "train"

    def take(self, loss: Tensor | Loss) -> Tensor:
        """Return a loss as a 0-d tensor, and keep the weight and the parts of a `Loss`."""
        if isinstance(loss, Loss):
            self.weight = self.weight if loss.weight is None else as_number(loss.weight)
            self.parts |= {name: as_number(part) for name, part in loss.parts.items()}
            loss = loss.value
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise ValueError(
                f"The loss has {got}; it must be a tensor of one number, the mean over the rows."
            )
        return loss.reshape(()) if loss.ndim else loss

    def stop(self) -> None:
        """End training after this batch. With several processes, call it on all of them."""
        self.trainer.should_stop = True
