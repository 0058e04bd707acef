"""A config's values as a run's hyperparameters."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..config.tree import CLASS, leaves
from .resume import may_change_result

_SECTIONS = ("values.", "datasets.", "data.", "model.", "trainer.", "seed_everything")


class Hyperparameters(Callback):
    """Shows the values that are set to the loggers, by dotted key, through the engine's `hparams`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.values = {
            key.removesuffix(f".{CLASS}"): _loggable(value)
            for key, value in leaves(config)
            if key.startswith(_SECTIONS) and may_change_result(key)
            if value is not None and "${" not in str(value)
        }

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.values = {
            key: value for key, value in self.values.items() if pl_module.hparams.get(key, value) == value
        }
        pl_module.hparams.update(self.values)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `load_from_checkpoint` would pass them to the engine's constructor.
        for key in self.values:
            checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {}).pop(key, None)


def _loggable(value: object) -> object:
    """TensorBoard refuses a file name that is not UTF-8."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
