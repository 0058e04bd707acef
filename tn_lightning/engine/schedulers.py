"""Building an engine's learning-rate scheduler, and stepping ReduceLROnPlateau."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._internal.signatures import signature

Interval = Literal["step", "epoch"]

# Their arguments are mostly meant in epochs, and nothing tells when they are not.
_AMBIGUOUS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR,
)


def configure(
    engine: LightningModule,
    make: Callable[..., LRScheduler],
    optimizer: Optimizer,
    interval: Interval | None,
    monitor: str | None,
    resumed: bool,
) -> dict[str, Any]:
    """Make a scheduler, and return what `configure_optimizers` must say of it."""
    parameter = signature(make).parameters.get("total_steps")
    told = parameter is not None and parameter.default in (None, inspect.Parameter.empty)
    scheduler = make(optimizer, **({"total_steps": _total_steps(engine.trainer, interval)} if told else {}))
    name = type(scheduler).__name__
    if not engine.automatic_optimization:  # The user's own step steps it.
        return {"scheduler": scheduler}
    if isinstance(scheduler, ReduceLROnPlateau):
        # Lightning cannot step it after each validation, nor wait for a validation that is rarer than the
        # epochs. So it is not told what kind of scheduler this is, and `step_plateau` does the work.
        settings = {"interval": interval or "epoch", "monitor": monitor or "val/loss"}
        return {"scheduler": scheduler, "reduce_on_plateau": False, **settings}
    if monitor is not None:
        raise ValueError(f"monitor is for ReduceLROnPlateau; a {name} watches nothing.")
    if interval is None and isinstance(scheduler, _AMBIGUOUS) and not told and not resumed:
        raise ValueError(
            f"{name} may count epochs or updates, and its rates differ a thousandfold between the two. Say "
            "which, with scheduler_interval='epoch' or scheduler_interval='step'."
        )
    return {"scheduler": scheduler, "interval": interval or "step"}


def _updates_per_epoch(trainer: Trainer) -> int:
    return math.ceil(min(trainer.num_training_batches, sys.maxsize) / trainer.accumulate_grad_batches)


def _total_steps(trainer: Trainer, interval: Interval | None) -> int:
    steps = trainer.estimated_stepping_batches
    if interval == "epoch" and trainer.max_steps > 0:
        if trainer.train_dataloader is None:
            trainer.fit_loop.setup_data()
        steps = math.ceil(steps / _updates_per_epoch(trainer))
    elif interval == "epoch":
        steps = trainer.max_epochs or -1
    if not 0 < steps < math.inf:
        raise ValueError("The scheduler takes total_steps, but the run's length is unknown; set max_steps.")
    return int(steps)


def step_plateau(
    trainer: Trainer, interval: Interval, validated: bool, *, also_lightnings: bool = False
) -> None:
    """Step the engine's ReduceLROnPlateau, if it has this interval.

    Args:
        trainer: The Trainer.
        interval: "epoch" after an epoch, or "step" after a validation.
        validated: Whether a validation has run since. One that watches validation waits for a new value.
        also_lightnings: Also step those that Lightning would have stepped after it wrote a checkpoint.
    """
    for config in trainer.lr_scheduler_configs:
        if config.interval != interval or config.monitor is None:
            continue
        if config.reduce_on_plateau:
            due = also_lightnings and trainer.current_epoch % config.frequency == 0
        else:
            waits = (
                config.monitor.startswith("val") and not validated and trainer.check_val_every_n_epoch != 1
            )
            due = isinstance(config.scheduler, ReduceLROnPlateau) and not waits
        if due and config.monitor in trainer.callback_metrics:
            trainer.lightning_module.lr_scheduler_step(
                config.scheduler, trainer.callback_metrics[config.monitor]
            )
        elif due and config.strict:
            raise ValueError(
                f"ReduceLROnPlateau watches {config.monitor!r}, but the logged keys are "
                f"{', '.join(trainer.callback_metrics)}; pass one of them as `monitor`."
            )


def refuse_outrun(trainer: Trainer, epochs: int, batches: int) -> None:
    """Refuse to resume a run for longer than its saved scheduler, such as OneCycleLR, was made for.

    Args:
        trainer: The Trainer, with its schedulers restored.
        epochs: Finished epochs.
        batches: Finished batches of the next one.
    """
    epochs_left = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - epochs
    done = math.ceil(batches / trainer.accumulate_grad_batches)
    left = epochs_left * _updates_per_epoch(trainer) - min(done, _updates_per_epoch(trainer))
    if trainer.max_steps != -1:
        left = min(left, trainer.max_steps - trainer.global_step)
    elif trainer.num_training_batches == math.inf:
        return
    for config in trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else ():
        total, scheduler = getattr(config.scheduler, "total_steps", None), config.scheduler
        steps = left if config.interval == "step" else min(epochs_left, left / _updates_per_epoch(trainer))
        if total is not None and scheduler.last_epoch + steps // config.frequency > total:
            end = trainer.global_step + (total - scheduler.last_epoch) * config.frequency
            cure = f"End with it, by max_steps={end}" if config.interval == "step" else "Restore that length"
            raise ValueError(
                f"The saved {type(scheduler).__name__} is made for the old length of {total} steps, and this "
                f"run is longer. {cure}, or start a new run from the weights alone with "
                "`load_from_checkpoint`."
            )
