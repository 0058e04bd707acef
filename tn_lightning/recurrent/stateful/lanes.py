"""The lanes in a network's state: finding, selecting, clearing, saving and redealing them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..._internal.arrays import moved
from ..._internal.tree import leaves, map_tensors, replace_tensors

Nest = Any
"""A tensor, None, or tuples, lists, mappings and dataclasses of them."""

Path = tuple[Hashable, ...]


class SavedLanes(TypedDict):
    """Tensors on the CPU, each with the axis of its lanes."""

    tensors: list[Tensor]
    axes: list[int]


class LaneLayout:
    """Knows the axis on which each tensor of a state has its lanes. No method writes into a given state.

    Args:
        two: The network's state after an input of two lanes.
        three: That after as many steps of three lanes. Other sizes may coincide with one count, but not both.

    Attributes:
        example: A state, for its containers.
        axes: The axis of each tensor, by the keys that lead to it.
    """

    def __init__(self, two: Nest, three: Nest) -> None:
        self.example = two
        narrow, wide = _by_path(two), _by_path(three)
        if narrow.keys() != wide.keys():
            raise ValueError(
                f"The network's state has {len(narrow)} tensors for two lanes and {len(wide)} for three; "
                "stack those of all lanes along one axis."
            )
        self.axes = {path: _lane_axis(path, each.shape, wide[path].shape) for path, each in narrow.items()}

    def flatten(self, state: Nest) -> list[Tensor]:
        """Return a state's tensors in the order of `axes`."""
        found = self._tensors(state)
        return [found[path] for path in self.axes]

    def unflatten(self, tensors: Iterable[Tensor]) -> Nest:
        """Return the state that has these tensors."""
        return replace_tensors(self.example, tensors)

    def select(self, state: Nest, start: int, stop: int) -> Nest:
        """Return a copy of some lanes."""
        parts = (x.narrow(self.axes[path], start, stop - start) for path, x in self._tensors(state).items())
        return copied(replace_tensors(state, parts))

    def clear(self, state: Nest, lanes: Tensor, fresh: Nest = None) -> Nest:
        """Return a state in which the lanes that are true in `lanes` (B,) start afresh.

        They are taken from `fresh`, a state of as many lanes. Where that has None or nothing, they are zeros.
        """
        found, initial = self._tensors(state), _by_path(fresh)
        if stray := [name_of(path) for path in initial if path not in found]:
            raise ValueError(
                f"initial_state returns {stray[0]}, but forward does not; build the two states alike."
            )

        def cleared(path: Path, tensor: Tensor) -> Tensor:
            where = moved(lanes, tensor.device)
            where = where.view(-1, *[1] * (tensor.ndim - 1 - self.axes[path]))
            if path not in initial or not initial[path].numel():
                return tensor.masked_fill(where, 0)
            if initial[path].shape != tensor.shape:
                raise ValueError(
                    f"{name_of(path)} has shape {tuple(initial[path].shape)} in initial_state, but "
                    f"{tuple(tensor.shape)} after a chunk, so one lane cannot start afresh. Give it one "
                    "size throughout, with a mask of the entries in use, or let forward take `reset`."
                )
            return torch.where(where, initial[path].to(tensor), tensor).contiguous()

        return replace_tensors(state, (cleared(*item) for item in found.items()))

    def save(self, state: Nest) -> SavedLanes:
        """Return a state's tensors, without their containers, which may be of any class."""
        return {"tensors": [each.cpu() for each in self.flatten(state)], "axes": list(self.axes.values())}

    def load(self, saved: SavedLanes) -> Nest:
        """Return the state that `save` was given."""
        axes = [axis % each.ndim for each, axis in zip(saved["tensors"], saved["axes"], strict=True)]
        if axes != list(self.axes.values()):
            raise ValueError(
                f"The saved state has tensors with lanes on the axes {axes}, but this network's have them on "
                f"{list(self.axes.values())}; use the network that it was saved from."
            )
        pairs = zip(saved["tensors"], self.flatten(self.example), strict=True)
        return self.unflatten(each.to(like.device) for each, like in pairs)

    def _tensors(self, state: Nest) -> dict[Path, Tensor]:
        found = _by_path(state)
        if found.keys() != self.axes.keys():
            odd = min(map(name_of, found.keys() ^ self.axes.keys()))
            raise ValueError(
                f"The network returns {odd} after some chunks only. A state holds the same tensors every "
                "time; stack a list that grows into one tensor."
            )
        return found


def redeal(parts: Sequence[SavedLanes | None], width: int, rank: int, world: int) -> SavedLanes | None:
    """Return a process's lanes, every `world`-th, from those of processes that had every n-th.

    Args:
        parts: By rank, or None for a process that had no state.
        width: The most lanes that any of them had.
        rank: This process's.
        world: The present number of processes.
    """
    if not (present := [part for part in parts if part is not None]):
        return None
    own = []
    for number, axis in enumerate(present[0]["axes"]):
        # A lane that is missing is reset before it is read, so any other can stand in for it.
        fields = [(part or present[0])["tensors"][number].movedim(axis, 0) for part in parts]
        if len({each.shape[1:] for each in fields}) > 1:
            raise ValueError(
                "The processes of the saved run held memories of different lengths, which cannot be dealt "
                f"anew; resume on {len(parts)} processes."
            )
        lanes = torch.stack([each[torch.arange(width) % len(each)] for each in fields], 1).flatten(0, 1)
        own.append(lanes[rank::world].movedim(0, axis).contiguous())
    return {"tensors": own, "axes": present[0]["axes"]}


def refuse_other_leaves(state: Nest) -> None:
    """Raise if a state holds anything but tensors and None."""
    for path, leaf in leaves(state):
        if leaf is not None and not isinstance(leaf, Tensor):
            cure = (
                "Keep a number for each lane, in a tensor (B,)."
                if isinstance(leaf, int | float)
                else "Return its tensors in tuples, lists, dicts or dataclasses, and rebuild it in forward."
            )
            raise ValueError(
                f"The network's {name_of(path)} is of type {type(leaf).__name__}, but a state holds only "
                f"tensors, so that one lane can start afresh while the others go on. {cure}"
            )


def copied(nest: Nest) -> Nest:
    """Return a copy that a network may write into, laid out as cuDNN needs it."""
    return map_tensors(lambda each: each.clone(memory_format=torch.contiguous_format), nest)


def name_of(path: Path) -> str:
    """Return how a user would write a part of a state."""
    return "state" + "".join(f"[{key!r}]" for key in path)


def _by_path(state: Nest) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(state) if isinstance(leaf, Tensor)}


def _lane_axis(path: Path, two: torch.Size, three: torch.Size) -> int:
    changed = [axis for axis, sizes in enumerate(zip(two, three, strict=False)) if sizes[0] != sizes[1]]
    if len(two) == len(three) and [(two[axis], three[axis]) for axis in changed] == [(2, 3)]:
        return changed[0]
    cure = (
        "Give the lanes an axis of their own, as (B, heads, ...) in place of (B * heads, ...)."
        if changed
        else "Keep a value for each lane, and what all lanes share in a buffer."
    )
    raise ValueError(
        f"The network's {name_of(path)} has shape {tuple(two)} for two lanes and {tuple(three)} for three, "
        f"but each tensor of a state has its lanes on one axis. {cure}"
    )
