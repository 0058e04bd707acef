"""What an engine must know of the Trainer's other callbacks, to save and resume beside them."""

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning_utilities.core.overrides import is_overridden

from .hooks import Hooks

_FROM_BACKWARD = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def _users(trainer: Trainer) -> list[Callback]:
    """Return the callbacks that may run the user's code."""
    return [
        each
        for each in trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(each, callbacks.LambdaCallback)
        or not type(each).__module__.startswith(("lightning.", "tn_lightning."))
    ]


def may_save_in_batch(trainer: Trainer) -> tuple[bool, bool]:
    """Return whether a callback or subclass may save inside a batch, and also after its backward pass."""
    module, users = trainer.lightning_module, _users(trainer)
    late = (
        any(
            is_overridden(name, each, Callback)
            for name in (*_FROM_BACKWARD, "on_exception")
            for each in users
        )
        or any(is_overridden(name, module, LightningModule) for name in _FROM_BACKWARD)
        or any(
            isinstance(each, callbacks.OnExceptionCheckpoint) or getattr(each, "save_on_exception", False)
            for each in trainer.checkpoint_callbacks
        )
    )
    return late or bool(users) or not type(module).__module__.startswith("tn_lightning."), late


def stopped_by(trainer: Trainer, hooks: Hooks) -> list[str]:
    """Name what has told the run to stop, or all that may have. A Timer keeps its own account."""
    if not trainer.should_stop:
        return []
    early = [
        c.state_key
        for c in trainer.early_stopping_callbacks
        if c.stopping_reason != EarlyStoppingReason.NOT_STOPPED
    ]
    if known := early or [event.stopper.name for event in hooks if event.stopper is not None]:
        return known
    timers = [each for each in trainer.callbacks if isinstance(each, callbacks.Timer)]  # type: ignore[attr-defined]
    if any((timer.time_remaining() or 0) < 0 for timer in timers):
        return []
    return [each.state_key for each in _users(trainer)]


def still_stopped(trainer: Trainer, hooks: Hooks, names: list[str]) -> bool:
    """Return whether what stopped the saved run is a part of this one too."""
    present = {each.state_key for each in trainer.callbacks}  # type: ignore[attr-defined]
    return bool(names) and set(names) <= present | {hook.name for event in hooks for hook in event.hooks}


def catch_up(trainer: Trainer, in_epoch: bool, batches: int) -> None:
    """Give those of Lightning's callbacks that need it the calls which a resumed run leaves out.

    Each of these calls changes nothing if the saved run has made it.
    """
    module, groups = trainer.lightning_module, trainer.optimizers[0].param_groups
    rates = [group.get("lr") for group in groups]
    for each in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(each, callbacks.StochasticWeightAveraging):
            if each.swa_start + (not in_epoch) <= trainer.current_epoch <= each.swa_end:
                each.on_train_epoch_start(trainer, module)  # It builds its scheduler, which sets the rates.
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate
        elif isinstance(each, callbacks.GradientAccumulationScheduler | callbacks.ProgressBar) and in_epoch:
            each.on_train_epoch_start(trainer, module)
        elif isinstance(each, callbacks.WeightAveraging) and batches:
            each.on_train_batch_end(trainer, module, None, None, batches - 1)
