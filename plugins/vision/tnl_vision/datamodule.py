"""A set of images in any of the three formats, ready for a Trainer."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torchmetrics import Metric

import tn_lightning as tnl
from tn_lightning.config import ConfigError

from . import examples
from .dataset import ImageDataset
from .decode import Size
from .formats import Format, open_splits
from .mnist import Source
from .predict import Trained, open_images

Augmentation = Callable[[Tensor], Tensor]


class ImageDataModule(tnl.DataModule):
    """The splits of a set of images. Only the one for training is augmented and balanced.

    Args:
        path: A folder of MNIST-format files, of class folders (perhaps under `train`, `val` and `test`) or
            of a COCO set; or a COCO file. Without `path` and `download`, MNIST is downloaded.
        format: By default it follows from the files.
        download: A set in MNIST's format to fetch into `path`, or without one into the user's cache.
        size: The side of a square, or (height, width). By default MNIST-format images keep theirs, and
            others get 32.
        channels: 1 or 3. By default MNIST-format images have 1, and others 3.
        options: Further arguments of the format's dataset, such as `classes` or `unannotated`.
        holdout: The fraction of the training images to validate on, if the set has no validation split.
            They are the same images under every seed.
        augment: A random function of a batch of images, or several to apply in turn.
        balance: Draw the classes equally often in training.
        batch_size: Samples in a batch, for each process.
        num_workers: Processes that load batches ahead.
        seed: For the order and the augmentation. By default, that of `seed_everything`.
        on_device: Keep MNIST-format images on the training device.
        predict: New images to predict on: a file, a folder of them at any depth, or an IDX file.
        trained: What a checkpoint knows of its data. With it, `path` is not read.

    Attributes:
        datasets: The datasets by stage.
        classes: The classes' names, by number.
        multi_label: Whether targets are k-hot rows.
        shape: An image's (channels, height, width).
        predicted: The path of each image to predict on, in order.

    Example:
        >>> data = ImageDataModule(examples.write_mnist("digits"), holdout=0.25)
        >>> {stage: len(dataset) for stage, dataset in data.datasets.items()}, data.shape
        ({'train': 36, 'test': 48, 'val': 12}, (1, 12, 12))
    """

    def __init__(
        self,
        path: str | os.PathLike | None = None,
        *,
        format: Format | None = None,
        download: Source | None = None,
        size: Size | None = None,
        channels: int | None = None,
        options: Mapping[str, Any] | None = None,
        holdout: float = 0.1,
        augment: Augmentation | Sequence[Augmentation] | None = None,
        balance: bool = False,
        batch_size: int = 128,
        num_workers: int = 0,
        seed: int | None = None,
        on_device: bool = False,
        predict: str | None = None,
        trained: Trained | None = None,
    ) -> None:
        if not 0 <= holdout < 1:
            raise ValueError(f"`holdout` is {holdout}; give a fraction, from 0 to less than 1.")
        self.datasets: dict[str, tnl.Dataset] = {}
        if trained is None:
            given = {
                key: value for key, value in (("size", size), ("channels", channels)) if value is not None
            }
            splits = open_splits(path, format, download, {**(options or {}), **given})
            trained = _describe(splits["train"], path)
            self.datasets = dict(splits)
            if holdout and "val" not in splits:
                self.datasets |= _hold_out(splits["train"], holdout)
            train = self.datasets["train"]
            for fn in [augment] if callable(augment) else augment or ():
                train = train.transform(fn, key="input", batched=True, random=True)
            self.datasets["train"] = train.balance("target") if balance else train
        self.trained = trained
        self.classes, self.multi_label, self.shape = (
            trained.classes,
            trained.multi_label,
            tuple(trained.shape),
        )
        self.predicted: list[str] = []
        if predict is not None:
            self.datasets["predict"], self.predicted = open_images(predict, trained)
        super().__init__(
            *map(self.datasets.get, ("train", "val", "test", "predict")),
            batch_size=batch_size,
            num_workers=num_workers,
            seed=seed,
            on_device=on_device,
        )

    @classmethod
    def from_trained(cls, state: Mapping[str, Any], stage: str | None, **arguments: Any) -> Self:
        """Return the module for evaluating a checkpoint. It reads the set only to validate or test on it.

        Args:
            state: The module's `state_dict` in the checkpoint.
            stage: "validate", "test", "predict", or None for no data at all.
            **arguments: The constructor's. Without `predict`, the images in `path` are predicted on.
        """
        if stage in ("validate", "test") or "images" not in state:  # Release 0.1 kept only the classes.
            data = cls(**arguments)
            if stage == "test" and data.test is None:
                raise ConfigError(
                    f"{arguments.get('path')} has no labelled test split; use `validate`, or give as "
                    "--data.path a set that has one beside its training split."
                )
            return data
        new = (arguments.get("predict") or arguments.get("path")) if stage else None
        if stage and new is None:
            raise ConfigError("There are no images to predict on; give a file or a folder as --data.predict.")
        arguments.update(predict=new, on_device=False, trained=Trained(state["classes"], **state["images"]))
        return cls(**arguments)

    @property
    def num_classes(self) -> int:
        """The number of outputs that a network needs."""
        return len(self.classes)

    @property
    def num_pixels(self) -> int:
        """The number of values in an image."""
        return math.prod(self.shape)

    @property
    def criterion(self) -> nn.Module:
        """A new criterion for logits: cross-entropy, or for k-hot targets its binary form."""
        return nn.BCEWithLogitsLoss() if self.multi_label else nn.CrossEntropyLoss()

    @property
    def meters(self) -> dict[str, Metric]:
        """New meters for logits: the error, or for k-hot targets mean AP, precision and recall."""
        if not self.multi_label:
            return {"error": tnl.ClassErrorMeter()}
        return {
            "map": tnl.mAPMeter(),
            "precision": tnl.PrecisionMeter(logits=True),
            "recall": tnl.RecallMeter(logits=True),
        }

    def state_dict(self) -> dict[str, Any]:
        """Add the classes' names, and how images are read, to a checkpoint."""
        images = asdict(self.trained)
        return {**super().state_dict(), "classes": images.pop("classes"), "images": images}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse a checkpoint whose outputs stand for other classes."""
        state = {key: value for key, value in state_dict.items() if key != "images"}
        if (saved := state.pop("classes", self.classes)) != self.classes:
            pairs = enumerate(zip([*saved, None], [*self.classes, None], strict=False))
            number, then, now = next((number, then, now) for number, (then, now) in pairs if then != now)
            raise ConfigError(
                f"Class {number} is {then!r} in the checkpoint, but {now!r} in this data; list the "
                "checkpoint's names as `classes` in the data's `options`, or load only its `weights`."
            )
        super().load_state_dict(state)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        return {"arguments": {"path": str(examples.write_mnist(folder)), "batch_size": 8}}


def _describe(train: ImageDataset, path: str | os.PathLike | None) -> Trained:
    if len(train.classes) == 1 and not train.multi_label:
        raise ValueError(
            f"{path} has only the class {train.classes[0]!r}, so any network would seem perfect; give the "
            "folder that holds one folder for each class."
        )
    shape = list(train[0]["input"].shape)
    return Trained(train.classes, train.multi_label, shape, train.crop, float(train.divide_by))


def _hold_out(dataset: tnl.Dataset, fraction: float) -> dict[str, tnl.Dataset]:
    held = max(round(fraction * len(dataset)), 1)
    if held >= len(dataset):
        raise ValueError(f"`holdout` leaves none of the {len(dataset)} images for training; lower it.")
    parts = dataset.shuffle(seed=0).split({"train": len(dataset) - held, "val": held})
    return {"train": parts["train"], "val": parts["val"]}
