"""Pictures, curves, text and hyperparameters for TensorBoard."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter, summary
from torchmetrics.classification import MulticlassConfusionMatrix

from .._internal import tensorboard as summaries
from ..meters import ConfusionMeter, MultiLabelConfusionMeter
from ..meters.report import MOST_CLASSES
from .pictures import confusion_picture
from .stage import Stage


class Board:
    """Writes at one step to every SummaryWriter among a Trainer's loggers.

    It is false where there is none, as on all processes but the first, so that drawing can be skipped.
    """

    def __init__(self, trainer: Trainer, step: int) -> None:
        self.trainer = trainer
        self.step = step
        self.writers = [writer for logger in trainer.loggers if (writer := self.writer_of(logger))]

    @staticmethod
    def writer_of(logger: Logger) -> SummaryWriter | None:
        """Give a logger's SummaryWriter, if it has one."""
        writer = getattr(logger, "experiment", None)
        return writer if isinstance(writer, SummaryWriter) else None

    def __bool__(self) -> bool:
        return bool(self.writers)

    def image(self, tag: str, pixels: np.ndarray) -> None:
        """Add an RGB picture of shape (height, width, 3)."""
        for writer in self.writers:
            writer.add_image(tag, pixels, self.step, dataformats="HWC")

    def text(self, tag: str, text: str) -> None:
        """Add text, to be shown as it is."""
        for writer in self.writers:
            writer.add_text(tag, summaries.verbatim(text), self.step)

    def histogram(self, tag: str, values: Tensor) -> None:
        """Add a histogram of the finite values."""
        values = values.detach().flatten().float().cpu()
        values = values[values.isfinite()]
        for writer in self.writers if len(values) else ():
            writer.add_histogram(tag, values, self.step, bins=60)

    def meters(self, stage: Stage) -> None:
        """Draw a stage's confusion matrices and precision-recall curves. All processes must call this."""
        if not self.trainer.loggers:
            return
        for name, meter in stage.state.meters.items():
            if isinstance(meter, ConfusionMeter | MultiLabelConfusionMeter | MulticlassConfusionMatrix):
                matrix = meter.compute().float().cpu().numpy()
                if self:
                    self.image(
                        stage.prefix + name, confusion_picture(matrix, getattr(meter, "class_names", None))
                    )
            elif callable(pr_counts := getattr(meter, "pr_counts", None)):
                self._curves(stage.prefix + name, torch.stack([each.cpu() for each in pr_counts()], dim=1))

    def _curves(self, tag: str, classes: Tensor) -> None:
        """Draw a curve for each class, or one for all together where they are many."""
        if len(classes) > MOST_CLASSES:
            classes = classes.sum(0, keepdim=True)
        for number, (hits, false_alarms, rejections, misses) in enumerate(classes):
            precision = (hits / (hits + false_alarms)).nan_to_num()
            recall = (hits / (hits + misses)).nan_to_num()
            name = f"{tag}_curve" if len(classes) == 1 else f"{tag}_curve@{number}"
            for writer in self.writers:
                writer.add_pr_curve_raw(
                    name, hits, false_alarms, rejections, misses, precision, recall, self.step, len(hits)
                )

    def hyperparameters(self, values: Mapping[str, Any], metrics: Sequence[str]) -> None:
        """Enter the run in the HParams table, which shows the last values of the named curves."""
        for writer in self.writers:
            for part in summary.hparams(dict(values), dict.fromkeys(metrics, 0)):
                summaries.add_event(writer, Event(summary=part))

    def forget_from(self, step: int) -> None:
        """Have TensorBoard drop what an interrupted run wrote from `step` on."""
        for writer in self.writers:
            summaries.forget_from(writer, step)
