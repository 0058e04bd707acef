"""Run users' code under the random state that belongs to each sample's place in the epoch.

A *stage* is one layer of a stack that calls users' code, known by its height above the source. Seeding
every generator for every sample would cost more than reading most samples, so a stage is watched instead:
its first sample shows which generators it uses, and only those are seeded. The others are checked once per
batch. If one of them has moved after all, the stage is noted as using it and the batch is read again. The
result is thus always that of seeding everything.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._internal.generators import global_generators
from .._internal.rng import derive_seed

R = TypeVar("R")

# An odd stride gives every place of an epoch its own 32-bit seed, where a hash would repeat some.
_STRIDE = 0x9E3779B1


class _ReadAgain(Exception):
    """A stage drew from a generator that had not been seeded for it."""


@functools.lru_cache(maxsize=256)
def _base_seed(seed: int, stage: int, generator: int) -> int:
    return derive_seed(seed, stage, generator) & 0xFFFFFFFF


class Draws:
    """The global generators during one read: what they held before, and how each stage seeds them.

    Args:
        seed: The epoch's seed.
        uses: The generators that each stage is known to draw from. It is added to.
    """

    __slots__ = ("before", "generators", "now", "saved", "seed", "uses")

    def __init__(self, seed: int, uses: dict[int, set[int]]) -> None:
        self.seed, self.uses = seed, uses
        self.before: list[Any] | None = None  # the marks before users' code first ran
        self.now: list[Any] | None = None  # the present marks, if they are known

    def run(self, fetch: Callable[[np.ndarray, "Read"], R], indices: np.ndarray, read: "Read") -> R:
        """Call `fetch` until nothing in it draws unseeded, and leave the generators as they were."""
        while True:
            try:
                return fetch(indices, read)
            except _ReadAgain:
                pass
            finally:
                if self.now != self.before:
                    self._restore()

    def seeder(self, stage: int) -> Callable[[int], None]:
        """Give a function of the place that seeds all generators for the stage."""
        self._take_marks()
        return self._seeder(stage, range(len(self.generators)))

    def _seeder(self, stage: int, numbers: Iterable[int]) -> Callable[[int], None]:
        seeds = [(self.generators[n].seed, _base_seed(self.seed, stage, n)) for n in numbers]

        def seed_for(place: int) -> None:
            for seed, base in seeds:
                seed((base + place * _STRIDE) & 0xFFFFFFFF)

        return seed_for

    def watch(self, fn: Callable[..., R], *args: Any) -> tuple[R, set[int]]:
        """Give the result of a call, and the generators that it moved."""
        start = self._take_marks()
        result = fn(*args)
        self.now = end = [generator.mark() for generator in self.generators]
        return result, set() if end == start else {n for n, mark in enumerate(end) if mark != start[n]}

    def each(
        self, stage: int, fn: Callable[[Any], R], items: Sequence[Any], places: np.ndarray, results: list[R]
    ) -> None:
        """Append `fn(item)` for each item, as if every generator were seeded from that item's place."""
        used = self.uses.get(stage)
        if used is None:
            self.seeder(stage)(int(places[0]))
            used = self.uses[stage] = self.watch(_apply, fn, items[:1], results)[1]
            items, places = items[1:], places[1:]
        if used:
            _, moved = self.watch(self._apply_seeded, stage, fn, items, places, results)
        else:
            _, moved = self.watch(_apply, fn, items, results)
        if not moved <= used:
            used |= moved
            raise _ReadAgain

    def _apply_seeded(
        self, stage: int, fn: Callable[[Any], R], items: Sequence[Any], places: np.ndarray, results: list[R]
    ) -> None:
        seed_for = self._seeder(stage, self.uses[stage])
        for item, place in zip(items, places.tolist(), strict=False):
            seed_for(place)
            results.append(fn(item))

    def _take_marks(self) -> list[Any]:
        """Give the present marks, for a caller who may then move the generators."""
        marks, self.now = self.now, None
        if self.before is None:
            self.generators = generators = global_generators()
            self.before = marks = [generator.mark() for generator in generators]
            self.saved = [generator.save(marks[n]) for n, generator in enumerate(generators)]
        return marks or [generator.mark() for generator in self.generators]

    def _restore(self) -> None:
        assert self.before is not None
        for number, generator in enumerate(self.generators):
            if self.now is None or self.now[number] != self.before[number]:
                generator.restore(self.saved[number])
        self.before = self.now = None


class Read(NamedTuple):
    """What travels down a stack beside the indices.

    Attributes:
        draws: None when users' code runs on the global generators as they are.
        places: Each index's place in the epoch, when there are `draws`.
        lazy: Nothing is to be read yet: sources hand out views of their memory instead of copies.
        borrows: The caller neither edits nor keeps the samples, so views will do where they are cheaper.
    """

    draws: Draws | None = None
    places: np.ndarray = np.empty(0, np.int64)
    lazy: bool = False
    borrows: bool = False

    def part(self, which: np.ndarray | slice) -> "Read":
        """Give the read of some of the indices."""
        return self if self.draws is None else Read(self.draws, self.places[which], self.lazy, self.borrows)

    def each(
        self, stage: int, fn: Callable[[Any], R], items: Sequence[Any], indices: np.ndarray | None = None
    ) -> list[R]:
        """Apply users' code to each item, or to a whole batch given as the only item.

        An error gets a note with the sample's index, taken from `indices`.
        """
        results: list[R] = []
        try:
            if self.draws is None:
                _apply(fn, items, results)
            else:
                self.draws.each(stage, fn, items, self.places, results)
        except Exception as error:
            if indices is not None and len(results) < len(items):
                what = getattr(fn, "__qualname__", type(fn).__name__)
                error.add_note(f"Raised by {what} for the sample at index {indices[len(results)]}.")
            raise
        return results


def _apply(fn: Callable[[Any], R], items: Sequence[Any], results: list[R]) -> None:
    for item in items:
        results.append(fn(item))


PLAIN = Read()
LAZY = Read(lazy=True)
