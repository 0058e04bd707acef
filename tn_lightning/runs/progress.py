"""Show how far a run is, on a terminal or in a job's log file."""

import sys
from time import monotonic
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from tqdm import tqdm

from .console import say

_MOST_SILENT_SECONDS = 60
_SECONDS_BETWEEN_REDRAWS = 0.1  # A redraw costs more than a small step.


class Progress(TQDMProgressBar):
    """Prints a line after each validation, or each epoch if there is none.

    A terminal also gets a bar. A file, which would keep every redraw, gets a line a minute instead.
    """

    def __init__(self) -> None:
        super().__init__()
        self._spoke = self._drawn = 0.0
        self._waiting = False
        if not sys.stdout.isatty():
            self.disable()

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Leave the validation's metrics to the lines, so that the bar fits in 80 columns."""
        return {key: value for key, value in trainer.progress_bar_metrics.items() if key[:4] != "val/"}

    def on_train_start(self, trainer: Trainer, *arguments: Any) -> None:
        super().on_train_start(trainer, *arguments)
        # This labels the bar, and a run that resumes inside an epoch skips it.
        self.on_train_epoch_start(trainer, *arguments)
        self._spoke = monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *arguments: Any) -> None:
        if self.is_enabled:
            if trainer.is_last_batch or monotonic() - self._drawn > _SECONDS_BETWEEN_REDRAWS:
                self._drawn = monotonic()
                super().on_train_batch_end(trainer, pl_module, *arguments)
        elif monotonic() - self._spoke > _MOST_SILENT_SECONDS and trainer.is_global_zero:
            self._line(trainer, self.get_metrics(trainer, pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._waiting = trainer.is_last_batch  # For the epoch's training loss.
            if not self._waiting:
                self._line(trainer, trainer.progress_bar_metrics)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._waiting or not (trainer.enable_validation and any(trainer.num_val_batches)):
            self._waiting = False
            # The bar has the loss of the latest steps, and the callbacks that of the epoch.
            shown, newest = trainer.progress_bar_metrics, trainer.callback_metrics
            self._line(trainer, {name: float(newest.get(name, value)) for name, value in shown.items()})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """End the bars' lines, so that a message stands on its own and no bar is drawn after it."""
        for bar in vars(self).values():
            if isinstance(bar, tqdm):
                bar.close()

    def _line(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._spoke = monotonic()
        if trainer.is_global_zero:
            end = trainer.estimated_stepping_batches
            step = f"{trainer.global_step}/{end}" if 0 < end < float("inf") else trainer.global_step
            shown = (f"{name} {value:.4g}" for name, value in sorted(metrics.items()))
            with tqdm.external_write_mode():
                say("  ".join([f"epoch {trainer.current_epoch}", f"step {step}", *shown]))
