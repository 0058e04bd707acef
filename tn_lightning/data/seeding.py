"""Seed the global generators for users' code, from the layer that calls it and the position in the epoch."""

import functools
from collections.abc import Callable
from typing import TypeVar

from torch.utils.data import get_worker_info

from .._internal import rng

T = TypeVar("T")
R = TypeVar("R")

# An odd stride gives every position of an epoch its own 32-bit seed, where a hash would repeat some.
_STRIDE = 0x9E3779B1


@functools.lru_cache(maxsize=256)
def _base_seed(seed: int, layer: int, generator: int) -> int:
    return rng.derive_seed(seed, layer, generator) & 0xFFFFFFFF


class Seeding:
    """The seeds of one read. As a context, it leaves the global generators as it found them.

    A layer is known by its height above the source. Saving NumPy's and Python's states takes longer than
    gathering a batch, so it is put off until a layer asks for a seeder.

    Args:
        seed: The epoch's seed.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._go_back: Callable[[], None] | None = None

    def __enter__(self) -> "Seeding":
        return self

    def __exit__(self, *error: object) -> None:
        if self._go_back is not None:
            self._go_back()

    def seeder(self, layer: int) -> Callable[[int], None]:
        """Return a function of the position that seeds all generators for a layer."""
        self._go_back = self._go_back or rng.save_point()
        bases = [(seed, _base_seed(self._seed, layer, number)) for number, seed in rng.seeders().items()]

        def seed_for(position: int) -> None:
            for seed, base in bases:
                seed((base + position * _STRIDE) & 0xFFFFFFFF)

        return seed_for

    def call_with_torch_seeded(self, layer: int, position: int, fn: Callable[[T], R], batch: T) -> R:
        """Call a function under the seeds that cost next to nothing: those of torch's generators.

        What it draws from NumPy or `random` comes from the process's own streams, which a checkpoint holds.
        No checkpoint holds those of a worker, so there all generators are seeded.
        """
        if get_worker_info() is not None:
            self.seeder(layer)(position)
            return fn(batch)
        saved = []
        for number, generator in rng.torch_generators().items():
            saved.append((generator, generator.get_state()))
            generator.manual_seed((_base_seed(self._seed, layer, number) + position * _STRIDE) & 0xFFFFFFFF)
        try:
            return fn(batch)
        finally:
            for generator, state in saved:
                generator.set_state(state)
