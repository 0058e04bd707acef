"""Tiny sets in the three formats, for `tn-lightning plugins check` and for trying things out.

Each image is noise with bright bands, one for each of its classes, so a network learns them in seconds.
"""

import gzip
import json
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = ("top", "middle", "bottom")
_SIDE = 12


def _draw(labels: Iterable[int], random: np.random.Generator) -> np.ndarray:
    image = random.integers(64, size=(_SIDE, _SIDE), dtype=np.uint8)
    for label in labels:
        image.reshape(len(_CLASSES), -1)[label] += 160
    return image


def _save(image: np.ndarray, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(file)


def write_mnist(folder: str | os.PathLike, count: int = 48) -> Path:
    """Write MNIST's four files, with `count` images in each split, and return the folder."""
    root, random = Path(folder), np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    labels = (np.arange(count) % len(_CLASSES)).astype(np.uint8)
    for split in ("train", "t10k"):
        images = np.stack([_draw([label], random) for label in labels.tolist()])
        for content, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            with gzip.open(root / f"{split}-{content}-idx{array.ndim}-ubyte.gz", "xb") as file:
                file.write(header + array.tobytes())
    return root


def write_folders(folder: str | os.PathLike, count: int = 48) -> Path:
    """Write class folders under `train` and `val`, with `count` images in each, and return the folder."""
    root, random = Path(folder), np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(count):
            label = number % len(_CLASSES)
            _save(_draw([label], random), root / split / _CLASSES[label] / f"{number}.png")
    return root


def write_coco(folder: str | os.PathLike, count: int = 48) -> Path:
    """Write a COCO set, with `count` images for training and for validation, and return the folder."""
    root, random = Path(folder), np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": 10 * label + 1, "name": name} for label, name in enumerate(_CLASSES)]
    for split in ("train", "val"):
        images, annotations = [], []
        for number in range(count):
            labels = [label for label in range(len(_CLASSES)) if number >> label & 1]
            _save(_draw(labels, random), root / split / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png"})
            annotations += [{"image_id": number, "category_id": categories[label]["id"]} for label in labels]
        with open(root / "annotations" / f"instances_{split}.json", "x", encoding="utf-8") as file:
            json.dump({"images": images, "annotations": annotations, "categories": categories}, file)
    return root
