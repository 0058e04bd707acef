"""The recipes `mnist` and `convnet`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import tn_lightning as tnl
from tn_lightning.recipes import Recipe

from . import examples
from .datamodule import ImageDataModule
from .predict import write_table


class _Classifier(Recipe):
    def plan(self, trainer: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Log at least once an epoch, and skip validation if there is nothing to validate on."""
        planned = {"log_every_n_steps": min(len(data.train_dataloader()), 50)}
        return planned if "val" in getattr(data, "datasets", ["val"]) else planned | {"limit_val_batches": 0}

    def report(self, engine: Any, data: Any) -> str:
        """Return the accuracy or mean average precision in the test, or else in the last validation."""
        stage, title = ("test", "Test") if "test" in engine.meters else ("val", "Validation")
        lines = []
        for meter in engine.meters.get(stage, {}).values():
            if isinstance(meter, tnl.mAPMeter):
                lines.append(f"{title} mean average precision: {meter.value():.4f}")
            elif isinstance(meter, tnl.ClassErrorMeter) and 1 in meter.topk:
                accuracy = meter.value(1) if meter.accuracy else 100 - meter.value(1)
                lines.append(f"{title} accuracy: {accuracy:.2f}%")
        return "\n".join(lines)

    def write_predictions(self, predictions: Any, data: Any, folder: Path) -> Path:
        """Save the logits, and write each image's classes to `predictions.csv`."""
        file = super().write_predictions(predictions, data, folder)
        if isinstance(data, ImageDataModule):
            write_table(
                file := file.with_suffix(".csv"), data.predicted, torch.cat(predictions), data.trained
            )
        return file

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the changes to the config for `tn-lightning plugins check`."""
        return {"arguments": {"data": {"path": str(examples.write_mnist(folder)), "batch_size": 8}}}


class Mnist(_Classifier):
    """The Torchnet paper's experiment: logistic regression on MNIST, by plain SGD.

    --data.path FOLDER reads MNIST-format files, gzipped or not. Without it MNIST is downloaded, or with
    --data.download fashion-mnist that set.
    """

    config = "mnist.yaml"


class ConvNet(_Classifier):
    """Train a small convolutional network to classify images, with augmentation.

    --data.path takes a folder of MNIST-format files, of class folders or of a COCO set. The network's
    inputs and outputs, the criterion and the meters follow. Without it MNIST is downloaded.
    """

    config = "convnet.yaml"
