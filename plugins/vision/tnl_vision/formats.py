"""Tell the three formats apart, and open all splits of a set."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from .coco import Coco, annotation_files, find_annotations
from .dataset import ImageDataset
from .folders import ImageFolder, find_folders
from .layout import existing
from .mnist import MnistFiles, Source, has_mnist_files, locate

Format = Literal["mnist", "folders", "coco"]

FILE_SIZE = 32
"""The side to which image files are brought, unless a size is given."""


def detect(path: Path) -> Format:
    """Return the format of a set, from its folder or its COCO file."""
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise ValueError(f"{path} is a file; give the set's folder, unpacked, or a COCO .json file.")
        return "coco"
    mnist, coco = has_mnist_files(path), annotation_files(path)
    if mnist and coco:
        raise ValueError(f"{path} has both MNIST-format files and {coco[0].name}; give the `format`.")
    return "mnist" if mnist else "coco" if coco else "folders"


def open_splits(
    path: str | os.PathLike | None, format: Format | None, download: Source | None, options: dict[str, Any]
) -> dict[str, ImageDataset]:
    """Return a set's datasets by stage, all with the classes of the one for training.

    Args:
        path: The set's folder, or its COCO file for training. Without it and `download`, MNIST is fetched.
        format: By default it follows from the files.
        download: A set in MNIST's format to fetch.
        options: Arguments for the format's dataset.
    """
    if format not in (None, "mnist", "folders", "coco"):
        raise ValueError(f"`format` is {format!r}; give mnist, folders or coco.")
    if path is None and download is None:
        if format not in (None, "mnist"):
            raise ValueError(f"Give the `path` of the {format} set.")
        download = "mnist"
    if download is not None and format not in (None, "mnist"):
        raise ValueError(f"`download` fetches MNIST-format files, but `format` is {format}; leave one out.")
    if path is None or download is not None or (format := format or detect(existing(path))) == "mnist":
        _check_options(MnistFiles, options)
        files = locate(path, download)
        splits: list[Any] = ["train", "test"] if any(split == "test" for split, _ in files) else ["train"]
        # Given the files themselves, the splits need not check a download again.
        source = path if download is None else list(files.values())
        return {split: MnistFiles(source, split, **options) for split in splits}
    make: Callable[..., ImageDataset] = Coco if format == "coco" else ImageFolder
    _check_options(make, options)
    places = (find_annotations if format == "coco" else find_folders)(existing(path))
    return {stage: make(place, **{"size": FILE_SIZE} | options) for stage, place in places.items()}


def _check_options(make: Callable[..., ImageDataset], options: dict[str, Any]) -> None:
    known = [name for name in inspect.signature(make).parameters if name not in ("path", "split", "download")]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"`options` has {unknown[0]!r}, but {make.__name__} takes {', '.join(known)}.")
