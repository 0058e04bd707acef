"""New images for a trained network, and the table of what it predicts for them."""

import csv
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import tn_lightning as tnl

from .decode import ImageReader
from .layout import existing, images_under, is_image
from .mnist import has_mnist_files, locate, read_images, scale


@dataclass(frozen=True)
class Trained:
    """What a checkpoint keeps of its data, so that new images are read as the training images were.

    Args:
        classes: The classes' names, by number.
        multi_label: Whether an image may have any number of classes.
        shape: An image's (channels, height, width).
        crop: Whether images are cropped to that shape, rather than stretched.
        divide_by: What each byte is divided by.
    """

    classes: list[str]
    multi_label: bool
    shape: list[int]
    crop: bool
    divide_by: float


def open_images(path: str | os.PathLike, trained: Trained) -> tuple[tnl.Dataset, list[str]]:
    """Return samples `{"input": image}` and a name for each.

    Args:
        path: An image, a folder with images at any depth, or an IDX file of images. Of a folder of
            MNIST-format files, the test images are read, or failing those the training images.
        trained: How to read them.
    """
    root, (channels, *size) = existing(path), trained.shape
    if root.is_dir() and has_mnist_files(root):
        files = locate(root, None)
        root = files.get(("test", "images")) or files.get(("train", "images")) or root
    if root.is_file() and not is_image(root.name):
        pixels = read_images(root, size)
        load = partial(scale, divide_by=trained.divide_by, channels=channels)
        dataset = tnl.TensorDataset({"input": pixels}).transform(load, key="input", batched=True)
        return dataset, [f"{root}#{row}" for row in range(len(pixels))]
    names = [str(root)] if root.is_file() else [str(root / name) for name in images_under(root)]
    if not names:
        raise ValueError(f"{root} has no images; give an image, or a folder of them, to predict on.")
    read = partial(_sample, ImageReader(size, channels, trained.crop), 255 / trained.divide_by)
    return tnl.ListDataset(names).transform(read), names


def _sample(reader: ImageReader, factor: float, path: str) -> dict[str, Tensor]:
    return {"input": reader(path) * factor}


def write_table(file: Path, names: Sequence[str], logits: Tensor, trained: Trained) -> None:
    """Write each image's most likely class, or a row for each of its classes that is more likely than not."""
    with open(file, "x", newline="", encoding="utf-8", errors="backslashreplace") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "class", "probability"])
        for name, row in zip(names, logits.float(), strict=True):
            writer.writerows([name, *found] for found in list(_classes(row, trained)) or [("", "")])


def _classes(logits: Tensor, trained: Trained) -> Iterator[tuple[str, str]]:
    probabilities = logits.sigmoid() if trained.multi_label else logits.softmax(0)
    chosen = torch.nonzero(logits > 0)[:, 0] if trained.multi_label else [logits.argmax()]
    for number in chosen:
        name = trained.classes[number]
        # A spreadsheet would run a name that starts like a formula.
        yield "'" * name.startswith(tuple("=+-@\t\r")) + name, f"{probabilities[number]:.6f}"
