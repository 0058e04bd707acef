"""What the three formats have in common."""

import contextlib
import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import tn_lightning as tnl

from .decode import ImageReader


class ImageDataset(tnl.TransformDataset):
    """Samples `{"input": image, "target": label}`. An image is float32 (channels, height, width), 0 to 1.

    Images are a transform of one field, so `balance("target")` and `filter(fn, key="target")` decode none.

    Attributes:
        classes: The classes' names, by number.
        labels: Every sample's class, or its k-hot row.
        multi_label: Whether targets are k-hot rows, as float32, rather than class numbers.
        crop: Whether an image of other proportions is cropped, rather than stretched.
        divide_by: What each byte is divided by.

    Example:
        >>> pixels = torch.zeros(2, 1, 4, 4, dtype=torch.uint8)
        >>> dataset = ImageDataset(pixels, lambda x: x / 255, torch.tensor([1, 0]), ["a", "b"], batched=True)
        >>> dataset.classes[dataset[0]["target"]]
        'b'
    """

    crop = True
    divide_by: float = 255

    def __init__(
        self, stored: Tensor, load: Callable, labels: Tensor, classes: Sequence[str], *, batched: bool
    ) -> None:
        self.classes, self.labels, self.multi_label = list(classes), labels, labels.ndim == 2
        source: tnl.Dataset = tnl.TensorDataset({"input": stored, "target": labels})
        if self.multi_label:
            source = source.transform(_as_floats, key="target", batched=True)
        super().__init__(source, load, key="input", batched=batched)


class ImageFiles(ImageDataset):
    """Images that are decoded when they are read.

    Attributes:
        files: Every sample's path.
    """

    def __init__(
        self, folder: Path, names: Sequence[str], labels: Tensor, classes: Sequence[str], reader: ImageReader
    ) -> None:
        # A ListDataset keeps many names in one buffer, which forked workers do not copy.
        self.files = tnl.ListDataset(names, path=folder.absolute())
        self.crop = reader.crop
        # A split is known by what its source stores, so each row number has a digest of the files beside it.
        rows = torch.arange(len(names))
        stored = torch.stack([rows, torch.full_like(rows, _digest(folder, names))], 1)
        super().__init__(stored, _Decode(self.files, reader), labels, classes, batched=False)


def _digest(folder: Path, names: Sequence[str]) -> int:
    """Hash all the files' names and a few files' first bytes, alike wherever the folder lies."""
    listing = class_name("\0".join(names)).replace(os.sep, "/")
    digest = hashlib.blake2b(listing.encode(errors="surrogateescape"), digest_size=7)
    for name in names[:: len(names) // 32 + 1]:
        with contextlib.suppress(OSError), open(folder / name, "rb") as file:  # Decoding reports a bad file.
            digest.update(file.read(1 << 16))
    return int.from_bytes(digest.digest())


class _Decode:
    def __init__(self, files: tnl.Dataset, reader: ImageReader) -> None:
        self.files, self.reader = files, reader

    def __call__(self, stored: Tensor) -> Tensor:
        return self.reader(self.files.get(int(stored[0])))


def _as_floats(labels: Tensor) -> Tensor:
    return labels.float()


def class_name(name: str) -> str:
    """Return a name in one Unicode form: macOS spells accents differently from other systems."""
    return unicodedata.normalize("NFC", name)


def number_classes(
    classes: Sequence[str], used: Iterable[str], where: str | os.PathLike, origin: str | os.PathLike
) -> dict[str, int]:
    """Return each class's number by its name.

    Args:
        classes: All names, in order.
        used: The names that samples have.
        where: The file or folder of those samples.
        origin: Where `classes` comes from.
    """
    if isinstance(classes, str):
        raise TypeError(f"`classes` is {classes!r}; give a list of names.")
    names = [class_name(name) for name in classes]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{origin} names the classes {twice[:5]} twice; give each once.")
    if unknown := sorted(set(used) - set(names)):
        raise ValueError(
            f"{where} has the classes {unknown[:5]}, which {origin} lacks; rename or remove them, or list "
            "all in `classes`."
        )
    return {name: number for number, name in enumerate(names)}
