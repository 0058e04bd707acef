"""Pictures, curves, text and hyperparameters for TensorBoard."""

from collections.abc import Mapping

import numpy as np
import torch
from lightning.pytorch import Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from torch import Tensor
from torch.utils.tensorboard import summary
from torchmetrics import Metric
from torchmetrics.classification import MulticlassConfusionMatrix

from .._internal.tensorboard import add_event, forget_from, verbatim, writers
from ..meters import ConfusionMeter, MultiLabelConfusionMeter
from ..meters.plotting import confusion_figure
from ..meters.report import MOST_CLASSES


class Board:
    """Writes at one step to every SummaryWriter among a Trainer's loggers.

    It is false where there is none, as on all processes but the first, so that drawing can be skipped.
    """

    def __init__(self, trainer: Trainer, step: int) -> None:
        self.trainer = trainer
        self.step = step
        self.writers = writers(trainer)

    def __bool__(self) -> bool:
        return bool(self.writers)

    def image(self, tag: str, pixels: np.ndarray) -> None:
        """Add an RGB picture of shape (height, width, 3)."""
        for writer in self.writers:
            writer.add_image(tag, pixels, self.step, dataformats="HWC")

    def figure(self, tag: str, figure: Figure) -> None:
        """Add a matplotlib figure. `add_figure` would import pyplot, which sets a process's backend."""
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        self.image(tag, np.asarray(canvas.buffer_rgba())[..., :3])

    def text(self, tag: str, text: str) -> None:
        """Add text, to be shown as it is."""
        for writer in self.writers:
            writer.add_text(tag, verbatim(text), self.step)

    def histogram(self, tag: str, values: Tensor) -> None:
        """Add a histogram of the finite values."""
        values = values.detach().flatten().float().cpu()
        values = values[values.isfinite()]
        for writer in self.writers if len(values) else ():
            writer.add_histogram(tag, values, self.step, bins=60)

    def meters(self, prefix: str, meters: Mapping[str, Metric]) -> None:
        """Draw confusion matrices and precision-recall curves. All processes must call this together."""
        for name, meter in meters.items() if self.trainer.loggers else ():
            if isinstance(meter, ConfusionMeter | MultiLabelConfusionMeter | MulticlassConfusionMatrix):
                matrix = meter.compute().float().cpu().numpy()
                if self:
                    self.figure(prefix + name, confusion_figure(matrix, getattr(meter, "class_names", None)))
            elif callable(pr_counts := getattr(meter, "pr_counts", None)):
                self._curves(prefix + name, torch.stack([each.cpu() for each in pr_counts()], dim=1))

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

    def hyperparameters(self, values: Mapping[str, bool | int | float | str]) -> None:
        """Enter the run in the HParams table."""
        # TensorBoard takes its columns from one run's `experiment` record, and without any, from all runs.
        _, session, _ = summary.hparams(dict(values), {})
        for writer in self.writers:
            add_event(writer, Event(summary=session))

    def forget_from(self, step: int) -> None:
        """Have TensorBoard drop what an interrupted run wrote from `step` on."""
        for writer in self.writers:
            forget_from(writer, step)
