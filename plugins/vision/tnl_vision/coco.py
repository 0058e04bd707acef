"""COCO annotations as multi-label targets."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import torch

from . import examples
from .dataset import ImageFiles, class_name, number_classes
from .decode import ImageReader, Size
from .layout import children, counterparts, existing, stage_in, stage_of, stages_from

T = TypeVar("T")
Id = int | float | str  # An export through a table may write 7 as 7.0, which is the same key.

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


# Only the fields named here are decoded, so polygons and masks take no memory.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str


class _Segment(msgspec.Struct, gc=False):
    category_id: Id


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    segments_info: tuple[_Segment, ...] | None = None  # In place of `category_id`, in panoptic files.


class _Categories(msgspec.Struct):
    categories: list[_Category]

    def names(self, file: Path) -> dict[Id, str]:
        """Return the categories' names, in the order of their ids."""
        ordered = sorted(self.categories, key=lambda each: (isinstance(each.id, str), each.id))
        _check_unique([each.id for each in ordered], "category id", file)
        return {each.id: class_name(each.name) for each in ordered}


class _Document(_Categories):
    images: list[_Image]
    annotations: list[_Annotation]


class Coco(ImageFiles):
    """The images of a COCO annotation file, in its order. A target has a 1 for each category in the image.

    Columns stand for the categories' names, in the order of their ids and without gaps. Crowds count.

    Args:
        path: The JSON file, of instances, stuff or panoptic segments.
        images: The folder that the file names are relative to. By default it is found from the usual
            layouts, such as `val2017/` for `annotations/instances_val2017.json`.
        size: The side of a square, or (height, width). By default each image keeps its own.
        channels: 3 for RGB, or 1 for grey.
        crop: Reach `size` by cropping. By default images are stretched, so no labelled object is cut off.
        classes: The categories' names, by column. A validation or test file takes by default those of the
            training file beside it, whatever ids it gives them.
        unannotated: Whether an image without annotations stays, with a target of zeros.

    Example:
        >>> scenes = Coco(examples.write_coco("scenes") / "annotations" / "instances_val.json")
        >>> scenes.classes, scenes[5]["target"].tolist()
        (['top', 'middle', 'bottom'], [1.0, 0.0, 1.0])
    """

    def __init__(
        self,
        path: str | os.PathLike,
        images: str | os.PathLike | None = None,
        *,
        size: Size | None = None,
        channels: int = 3,
        crop: bool = False,
        classes: Sequence[str] | None = None,
        unannotated: Literal["keep", "drop"] = "keep",
    ) -> None:
        if unannotated not in ("keep", "drop"):
            raise ValueError(f"`unannotated` is {unannotated!r}; give 'keep' or 'drop'.")
        reader, file = ImageReader(size, channels, crop), existing(path)
        document = _read(file, _Document)
        rows, found = _pairs(document, file)
        origin: str | Path = "`classes`"
        if classes is None:
            origin = counterparts(file).get("train", file)
            categories = document if origin == file else _read(origin, _Categories)
            classes = list(dict.fromkeys(categories.names(origin).values()))
        numbers = number_classes(classes, found, file, origin)
        labels = np.zeros((len(document.images), len(numbers)), bool)
        labels[rows, [numbers[name] for name in found]] = True
        names = [image.file_name.replace("\\", "/") for image in document.images]
        _check_unique(names, "file name", file)
        if unannotated == "drop":
            kept = sorted(set(rows))
            names, labels = [names[row] for row in kept], labels[kept]
        folder = _image_folder(file, names[0]) if images is None else existing(images)
        if missing := [name for name in names if not os.path.isfile(os.path.join(folder, name))]:
            raise FileNotFoundError(
                f"{len(missing):,} of the images in {file} are missing, such as {folder / missing[0]}; add "
                "them, or give their folder as `images`."
            )
        super().__init__(folder, names, torch.from_numpy(labels), list(numbers), reader)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        file = examples.write_coco(folder) / "annotations" / "instances_train.json"
        return {"arguments": {"path": str(file), "size": 8}}


def _read(file: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(memoryview(file.read_bytes().removeprefix(codecs.BOM_UTF8)), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"{file} is not a COCO file ({error}); give UTF-8 JSON with images, annotations and categories."
        ) from error


def _check_unique(values: Sequence[Id], what: str, file: Path) -> None:
    seen: set[Id] = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{file} has the {what} {value!r} twice; list each once.")
        seen.add(value)


def _pairs(document: _Document, file: Path) -> tuple[list[int], list[str]]:
    """Return each object's image, by its position, and its category's name."""
    _check_unique([image.id for image in document.images], "image id", file)
    positions, names = {image.id: row for row, image in enumerate(document.images)}, document.names(file)
    rows, found = [], []
    for number, annotation in enumerate(document.annotations):
        for part in (annotation,) if annotation.segments_info is None else annotation.segments_info:
            if annotation.image_id not in positions or part.category_id not in names:
                key = "category_id" if annotation.image_id in positions else "image_id"
                value = part.category_id if key == "category_id" else annotation.image_id
                raise ValueError(
                    f"{file}: annotations[{number}] has the {key} {value!r}, which the file does not list; "
                    "add it, or remove the annotation."
                )
            rows.append(positions[annotation.image_id])
            found.append(names[part.category_id])
    if not rows:
        raise ValueError(f"{file} has no annotations; give a file with labels.")
    return rows, found


def _image_folder(file: Path, first: str) -> Path:
    """Return the nearest usual folder that has the first image. Those named for the split come first."""
    split = file.stem.rpartition("_")[2]
    roots = [file.parent, file.parent.parent] if _is_annotations(file.parent) else [file.parent]
    places = [root / below for below in (split, f"images/{split}", "", "images", "data") for root in roots]
    for place in places:
        if (place / first).is_file():
            return place
    raise FileNotFoundError(
        f"{file} lists {first}, which is not in {roots[-1] / split}, {roots[-1] / 'images'} or {roots[-1]}; "
        "give its folder as `images`."
    )


def annotation_files(root: Path) -> list[Path]:
    """Return the JSON files that lie where a COCO set keeps the one for training."""
    below = [each for each in children(root) if _is_annotations(each) or stage_in(each.name) == "train"]
    folders = [root, *filter(Path.is_dir, below)]
    files = [file for folder in folders for file in children(folder) if file.suffix.lower() == ".json"]
    return [file for file in files if _is_annotations(file.parent) or _may_have(file, "images")]


def _is_annotations(folder: Path) -> bool:
    return folder.name.lower() == "annotations"


def _may_have(file: Path, key: str) -> bool:
    """Return whether a JSON file lists anything under a key. A damaged file may, and is reported later."""
    try:
        listed = _read(file, dict[str, msgspec.Raw]).get(key, b"[]")
    except ValueError as error:
        return not isinstance(error.__cause__, msgspec.ValidationError)
    return b"{" in bytes(listed)


def find_annotations(path: Path) -> dict[str, Path]:
    """Return the annotation files by stage, from a set's folder or from its training file."""
    files = [path] if path.is_file() else annotation_files(path)
    files = [file for file in files if not file.name.startswith(_OTHER_TASKS)] or files
    files = [file for file in files if stage_of(file) == "train"] or files
    if len(files) != 1:
        names = ", ".join(str(file.relative_to(path)) for file in files[:5]) or "none"
        raise ValueError(f"{path} needs one COCO file for training, but has {names}; give it as the path.")
    found = stages_from(files[0])
    if "test" in found and not _may_have(found["test"], "annotations"):  # Published without labels.
        del found["test"]
    return found
