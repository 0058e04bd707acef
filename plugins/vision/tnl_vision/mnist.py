"""Images and labels in MNIST's four files."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from . import examples
from .dataset import ImageDataset, number_classes
from .decode import ImageReader, Size
from .download import PUBLISHED, Download
from .idx import read_idx
from .layout import children, existing

Source = Literal["mnist", "fashion-mnist"] | Download

_NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.][a-z]+?(\.gz)?", re.I)


class MnistFiles(ImageDataset):
    """One split of a set in MNIST's format, held in memory as bytes.

    Args:
        path: The folder of `train-images-idx3-ubyte`, `t10k-labels-idx1-ubyte` and so on, gzipped or not;
            or a list of those files.
        split: "train" or "test".
        download: A published set to fetch into `path`, or without one into the user's cache.
        size: The side of a square, or (height, width). By default, as stored.
        channels: 1, or 3 to repeat the grey.
        divide_by: What each byte is divided by.
        classes: A name for each label. By default, the numbers up to the highest label of either split.

    Example:
        >>> dataset = MnistFiles(examples.write_mnist("digits"), "test")
        >>> len(dataset), dataset[0]["input"].shape
        (48, torch.Size([1, 12, 12]))
    """

    def __init__(
        self,
        path: str | os.PathLike | list[Path] | None = None,
        split: Literal["train", "test"] = "train",
        *,
        download: Source | None = None,
        size: Size | None = None,
        channels: int = 1,
        divide_by: float = 255,
        classes: Sequence[str] | None = None,
    ) -> None:
        if split not in ("train", "test"):
            raise ValueError(f"`split` is {split!r}; give 'train' or 'test'.")
        if not divide_by > 0:
            raise ValueError(f"`divide_by` is {divide_by}; give more than 0.")
        size = ImageReader(size, channels).size
        files = _by_role(map(Path, path)) if isinstance(path, list) else locate(path, download)
        for content in ("images", "labels"):
            if (split, content) not in files:
                name = f"{'t10k' if split == 'test' else split}-{content}-idx{1 + 2 * (content == 'images')}"
                raise FileNotFoundError(f"{path or 'The download'} has no {name}-ubyte, gzipped or not.")
        labels = {stage: _labels(file) for (stage, content), file in files.items() if content == "labels"}
        images = read_images(files[split, "images"], size)
        if len(images) != len(labels[split]):
            raise ValueError(
                f"{files[split, 'images']} has {len(images):,} images, but {files[split, 'labels']} has "
                f"{len(labels[split]):,} labels; take both from the same set."
            )
        count = max(int(each.max()) for each in labels.values()) + 1
        names = [str(label) for label in range(count)] if classes is None else classes
        if len(number_classes(names, (), files[split, "labels"], "`classes`")) < count:
            raise ValueError(f"`classes` has {len(names)} names, but the labels run from 0 to {count - 1}.")
        self.divide_by = divide_by
        load = partial(scale, divide_by=divide_by, channels=channels)
        super().__init__(images, load, torch.from_numpy(labels[split]), names, batched=True)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        return {"arguments": {"path": str(examples.write_mnist(folder))}}


def scale(pixels: Tensor, divide_by: float, channels: int) -> Tensor:
    """Return a batch of grey bytes as floats, with this many channels."""
    scaled = pixels.float().div_(divide_by)
    return scaled if channels == 1 else scaled.repeat(1, channels, 1, 1)


def has_mnist_files(folder: Path) -> bool:
    """Return whether a folder has any file that is named like MNIST's."""
    return any(_NAME.fullmatch(name) for name in os.listdir(folder))


def locate(path: str | os.PathLike | None, download: Source | None) -> dict[tuple[str, str], Path]:
    """Return the files by split and content, such as ("test", "labels"), after any download."""
    if download is None:
        if path is None:
            raise ValueError("Give the `path` of the data, or a set to `download`, such as mnist.")
        return _by_role(file for file in children(existing(path)) if file.is_file())
    if not isinstance(download, Download) and download not in PUBLISHED:
        raise ValueError(f"`download` is {download!r}; give {', '.join(PUBLISHED)} or a Download.")
    source = download if isinstance(download, Download) else PUBLISHED[download]
    return _by_role(source.fetch(None if path is None else Path(path).expanduser()))


def _by_role(files: Iterable[Path]) -> dict[tuple[str, str], Path]:
    found: dict[tuple[str, str], Path] = {}
    sets: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: file.suffix.lower() == ".gz"):  # An unpacked copy is quicker.
        if match := _NAME.fullmatch(file.name):
            sets.setdefault(match[1].lower(), file)
            found.setdefault(("train" if match[2].lower() == "train" else "test", match[3].lower()), file)
    if len(sets) > 1:
        first, second, *_ = sets.values()
        raise ValueError(f"{first} and {second} belong to different sets; give each set its own folder.")
    return found


def read_images(file: Path, size: Size | None) -> Tensor:
    """Return an IDX file's images as bytes (images, 1, height, width)."""
    images = read_idx(file)
    if images.ndim != 3 or images.dtype != np.uint8 or not images.size:
        raise ValueError(f"{file} holds {images.dtype} {images.shape}, not uint8 (images, height, width).")
    reader = ImageReader(size, 1)
    if reader.size not in (None, images.shape[1:]):
        images = np.concatenate([reader.pixels(Image.fromarray(image)) for image in images])
    return torch.from_numpy(images)[:, None]


def _labels(file: Path) -> np.ndarray:
    labels = read_idx(file)
    if labels.ndim != 1 or labels.dtype.kind == "f" or not labels.size:
        raise ValueError(f"{file} holds {labels.dtype} {labels.shape}, not one whole number for each image.")
    if not 0 <= labels.min() <= labels.max() < 1 << 20:
        raise ValueError(f"{file} has labels from {labels.min()} to {labels.max()}; number classes from 0.")
    return labels.astype(np.int64)
