"""Compare the splits behind a dataset with those that a model was trained on."""

import base64
import zlib
from collections.abc import Sequence
from typing import Protocol, TypedDict, runtime_checkable

import numpy as np


class Fingerprint(TypedDict):
    """One split behind a dataset, in primitives.

    Attributes:
        kind: `"split"`, `"split_time"`, or `"Subset"` for torch's, which knows only its own part.
        parts: The parts and their sizes, for messages.
        members: A hash of which samples, or steps, are in which part.
        divides: A hash of which of the source's samples the split divides.
        size: The number of samples in the source.
        content: A hash of each field in a small fixed sample of the source, less those that are random.
        used: The source's samples that the dataset reads, from `pack`; empty if they were not trained on.
    """

    kind: str
    parts: str
    members: str
    divides: str
    size: int
    content: dict[str, str]
    used: str


@runtime_checkable
class HasSplits(Protocol):
    """Data that knows the splits behind it."""

    def split_fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint of each split behind the data; none if no split touches it."""


def pack(mask: np.ndarray) -> str:
    """Return a boolean mask as text, at one bit for each entry or less."""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes(), 1)).decode()


def record_splits(train: Sequence[Fingerprint], held_out: Sequence[Fingerprint]) -> list[Fingerprint]:
    """Return what a checkpoint keeps of the splits behind a run's training and evaluation data.

    The latter are kept so that a run which validates on a part of another dataset can be resumed.
    """
    return [*train, *(each | {"used": ""} for each in held_out)] if train else []


def check_splits(
    trained_on: Sequence[Fingerprint], now: Sequence[Fingerprint], *, whose: str = "the checkpoint's"
) -> None:
    """Refuse data that holds a part of a split that is not among `trained_on`.

    Args:
        trained_on: The splits of the training run. If there are none, any data passes.
        now: The splits behind the data at hand.
        whose: Names the owner of `trained_on` in the message.

    Raises:
        ValueError: With what differs, and the cure.
    """
    for split in now if trained_on else ():
        if difference := _difference(trained_on, split):
            raise ValueError(
                f"The data holds a part of another split than {whose}, so samples that were trained on could "
                f"be scored as held out: {difference}. Split the same data in the same way, with a fixed "
                "seed, as in `shuffle(seed=0)`. Data that the model has never seen needs no split: pass it "
                "whole, or pass a part of it as `part.unchecked()`."
            )


def of_same_source(trained_on: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> list[Fingerprint]:
    """Return those of the splits at hand that divide a source which was trained on."""
    return [split for split in now if any(_same_source(known, split) for known in trained_on)]


def _difference(trained_on: Sequence[Fingerprint], split: Fingerprint) -> str | None:
    related = [known for known in trained_on if _same_source(known, split)]
    if not related:
        alike = [known for known in trained_on if known["kind"] == split["kind"]]
        if split["kind"] == "Subset" and not alike:
            return None  # A program that splits by other means takes a few samples of another dataset.
        sizes = [known["size"] for known in alike or trained_on]
        if split["size"] not in sizes:
            return f"its source has {split['size']:,} samples, and had {sizes[0]:,}"
        return "its source has other content, or the same in another order"
    if any(known["members"] == split["members"] for known in related):
        return None
    for known in related:
        if (known["kind"], known["divides"]) == (split["kind"], split["divides"]):
            if known["parts"] != split["parts"]:
                return f"its parts are {split['parts']}, and were {known['parts']}"
            return "its parts have other members, as after a shuffle with another seed"
    # A split within a part, or one of torch's Subsets, is sound if it keeps clear of the training samples.
    trained = np.bitwise_or.reduce([_unpack(known["used"], known["size"]) for known in related])
    shared = int(np.bitwise_count(trained & _unpack(split["used"], split["size"])).sum())
    return f"{shared:,} of its samples were in the training part" if shared else None


def _same_source(one: Fingerprint, other: Fingerprint) -> bool:
    shared = one["content"].keys() & other["content"].keys()
    return one["size"] == other["size"] and all(
        one["content"][key] == other["content"][key] for key in shared
    )


def _unpack(text: str, size: int) -> np.ndarray:
    """Return the bytes of a mask, which hold eight entries each."""
    length = -(-size // 8)
    packed = zlib.decompressobj().decompress(base64.b64decode(text), length + 1)
    return np.frombuffer(packed.ljust(length, b"\0"), np.uint8, length)
