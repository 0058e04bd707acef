"""Stepping ReduceLROnPlateau.

Lightning cannot step it after each validation, nor wait for a validation that is rarer than the epochs. So it
is not told what kind of scheduler this is, and the engine steps it.
"""

from typing import Any

from lightning.pytorch import Trainer


def settings(interval: str | None, monitor: str | None) -> dict[str, Any]:
    """Give what `configure_optimizers` must say of such a scheduler."""
    return {"interval": interval or "epoch", "monitor": monitor or "val/loss", "reduce_on_plateau": False}


def step(trainer: Trainer, interval: str, validated: bool) -> None:
    """Step the schedulers of this interval; one that watches validation waits for a new figure."""
    for config in trainer.lr_scheduler_configs:
        if config.interval != interval or config.reduce_on_plateau or config.monitor is None:
            continue
        if config.monitor.startswith("val") and not validated and trainer.check_val_every_n_epoch != 1:
            continue
        if config.monitor not in trainer.callback_metrics:
            raise ValueError(
                f"ReduceLROnPlateau watches {config.monitor!r}, but the logged keys are "
                f"{', '.join(trainer.callback_metrics)}; pass one of them as `monitor`."
            )
        config.scheduler.step(trainer.callback_metrics[config.monitor])  # type: ignore[arg-type]
