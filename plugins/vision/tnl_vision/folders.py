"""Images in one folder for each class, as ImageNet has them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import examples
from .dataset import ImageFiles, class_name, number_classes
from .decode import ImageReader, Size
from .layout import children, counterparts, existing, images_under, is_image, stage_in, stages_from


class ImageFolder(ImageFiles):
    """The images under `path/<class>/`, at any depth, in the order of their names.

    Hidden files and folders, and files that are not named like images, are left out.

    Args:
        path: The folder of class folders.
        size: The side of a square, or (height, width). By default each image keeps its own.
        channels: 3 for RGB, or 1 for grey.
        crop: Reach `size` by cropping around the centre, rather than by stretching.
        classes: The folders' names, by class number. By default they are sorted; a folder such as `val` or
            `test` takes those of the `train` beside it, so a class that it lacks shifts no number.

    Example:
        >>> bands = ImageFolder(examples.write_folders("bands") / "train", size=8)
        >>> bands.classes, bands[0]["input"].shape
        (['bottom', 'middle', 'top'], torch.Size([3, 8, 8]))
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        size: Size | None = None,
        channels: int = 3,
        crop: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        reader, root = ImageReader(size, channels, crop), existing(path)
        folders = _class_folders(root)
        if loose := _loose_image(root):
            raise ValueError(f"{loose} is in no class folder; move each image to {root / '<class>'}.")
        if len(folders) > 1 and all(stage_in(folder.name) for folder in folders):
            raise ValueError(
                f"{root} holds the splits {[folder.name for folder in folders]}, not classes; give one "
                "split, with a folder for each class in it."
            )
        members = {folder: list(images_under(folder)) for folder in folders}
        origin: str | Path = "`classes`"
        if classes is None:
            origin = counterparts(root).get("train", root)
            classes = sorted(class_name(folder.name) for folder in _class_folders(origin))
            if origin == root and (empty := [folder for folder, names in members.items() if not names]):
                raise ValueError(f"{empty[0]} has no images; remove it, or list all names in `classes`.")
        used = {folder: class_name(folder.name) for folder, names in members.items() if names}
        if not used:
            raise ValueError(f"{root} has no images; put them in {root / '<class>'}.")
        numbers = number_classes(classes, used.values(), root, origin)
        names = [os.path.join(folder.name, name) for folder in used for name in members[folder]]
        counts = torch.tensor([len(members[folder]) for folder in used])
        labels = torch.tensor([numbers[name] for name in used.values()]).repeat_interleave(counts)
        super().__init__(root, names, labels, list(numbers), reader)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        return {"arguments": {"path": str(examples.write_folders(folder) / "train"), "size": 8}}


def find_folders(root: Path) -> dict[str, Path]:
    """Return, by stage, the folders of class folders: those in `root`, or itself and those beside it."""
    folders = _class_folders(root)
    # A folder with images of its own is a class, even if it is called "train".
    trains = [folder for folder in folders if stage_in(folder.name) == "train" and not _loose_image(folder)]
    found = stages_from(trains[0] if trains else root)
    for folder in folders if trains else ():
        if folder not in found.values() and any(images_under(folder)):
            raise ValueError(
                f"{folder} has images but is not named like {trains[0].name}, as its validation or test set "
                f"would be; rename it, or give {trains[0]} as the path to leave it out."
            )
    if "test" in found and not _class_folders(found["test"]):  # Published without labels.
        del found["test"]
    return found


def _class_folders(root: Path) -> list[Path]:
    return [child for child in children(root) if child.is_dir()]


def _loose_image(folder: Path) -> Path | None:
    return next((child for child in children(folder) if is_image(child.name) and not child.is_dir()), None)
