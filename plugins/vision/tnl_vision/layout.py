"""Which files are data, and which of them are for training, validation and testing."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_STAGE = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?![a-z])", re.I)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "lost+found")
# Pillow reads no HEIC or JPEG XL. They are listed so that such a photograph is an error, not left out.
_IMAGE = re.compile(r".\.(jpe?g|jpe|jfif|png|bmp|gif|p[bgpn]m|tiff?|webp|jp2|avif|hei[cf]|jxl)$", re.I)


def existing(path: str | os.PathLike) -> Path:
    """Return a path in full, with `~` expanded and links kept, or raise FileNotFoundError."""
    full = Path(os.path.abspath(os.path.expanduser(path)))
    full.stat()
    return full


def is_visible(name: str) -> bool:
    """Tell a user's file or folder from those that systems and tools leave behind."""
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    """Return whether a file's name is that of an image."""
    return is_visible(name) and bool(_IMAGE.search(name))


def children(folder: Path) -> list[Path]:
    """Return what is visible in a folder, by name."""
    return [folder / name for name in sorted(os.listdir(folder)) if is_visible(name)]


def images_under(folder: Path) -> Iterator[str]:
    """Yield the images at any depth, sorted and relative to the folder.

    Links are followed, but no folder is read twice, and none that lies above this one: either would put
    an image on both sides of a split, or into another class.
    """
    return _images(
        str(folder), {os.path.realpath(above) for above in (*folder.parents, *folder.resolve().parents)}
    )


def _images(folder: str, seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.is_dir():
            if is_image(entry.name):
                yield entry.name
        elif is_visible(entry.name):
            yield from (os.path.join(entry.name, name) for name in _images(entry.path, seen))


def stage_in(name: str) -> str | None:
    """Return "train", "val" or "test", if a name such as `instances_val2017.json` has one such word."""
    stages = {match[match.lastindex or 0].lower() for match in _STAGE.finditer(name)}
    return stages.pop() if len(stages) == 1 else None


def stage_of(path: Path) -> str | None:
    """Return the stage in a name, or for a file in that of its folder."""
    return stage_in(path.name) or (stage_in(path.parent.name) if path.is_file() else None)


def counterparts(path: Path) -> dict[str, Path]:
    """Return, by stage, the paths that differ from this one only in their word for the stage."""
    if stage_of(path) is None:
        return {}
    near = children(path.parent) if stage_in(path.name) else []
    if path.is_file() and stage_in(path.parent.name):
        near = [file for folder in counterparts(path.parent).values() for file in children(folder)]
    found: dict[str, Path] = {}
    for other in near:
        alike = _STAGE.sub("*", other.name) == _STAGE.sub("*", path.name) and other.is_dir() == path.is_dir()
        if alike and (stage := stage_of(other)) and found.setdefault(stage, other) != other:
            raise ValueError(f"Both {found[stage]} and {other} look like the {stage} set; rename one.")
    return found


def stages_from(train: Path) -> dict[str, Path]:
    """Return the path to train on, and if it is named for training, its counterparts."""
    return (counterparts(train) if stage_of(train) == "train" else {}) | {"train": train}
