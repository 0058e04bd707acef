"""Watch, save, seed and restore the global generators of torch, NumPy and `random`.

Asking NumPy and `random` for their states takes longer than gathering a batch. So each generator has a
*mark*, which is cheap to take and changes at every draw, and its state is asked for only when the mark is
new. For those two the mark is a copy of the object's memory, which relies on CPython.
"""

import ctypes
import pickle
import random
from typing import Any, Protocol

import numpy as np
import torch


class GlobalGenerator(Protocol):
    """One source of global randomness."""

    def seed(self, seed: int, /) -> object:
        """Start anew from a 32-bit seed."""

    def mark(self) -> Any:
        """Give a value that is equal only for equal states."""

    def save(self, mark: Any) -> Any:
        """Give the state, whose mark has just been taken."""

    def restore(self, saved: Any) -> None:
        """Go back to a saved state."""


def _memory_of(instance: object, kind: type) -> ctypes.Array:
    """Give a view of the C fields that `kind` adds to a plain object. The instance must outlive it."""
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(instance) + header)


class _Torch:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.seed = generator, generator.manual_seed

    def mark(self) -> bytes:
        return self.generator.get_state().numpy().tobytes()

    def save(self, mark: bytes) -> bytes:
        return mark

    def restore(self, saved: bytes) -> None:
        self.generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


class _Python:
    def __init__(self) -> None:
        self.generator: Any = random.random.__self__  # type: ignore[attr-defined]
        self.memory = _memory_of(self.generator, random.Random.__mro__[1])
        self.seed = random.seed
        self.known: tuple[Any, Any] = (None, None)

    def mark(self) -> Any:
        return self.memory.raw, self.generator.gauss_next

    def save(self, mark: Any) -> Any:
        known = self.known
        if known[0] != mark:
            known = self.known = mark, random.getstate()
        return known[1]

    def restore(self, saved: Any) -> None:
        random.setstate(saved)


class _NumPy:
    """The state is that of a bit generator, and a spare Gaussian value that the RandomState holds."""

    def __init__(self) -> None:
        self.generator: Any = np.random.rand.__self__  # type: ignore[attr-defined]
        self.memory = _memory_of(self.generator, np.random.RandomState)
        self.seed = np.random.seed
        self.known: tuple[Any, Any] = (None, None)
        self.bits: Any = None
        self.words: Any = None

    def mark(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return pickle.dumps(np.random.get_state(legacy=False))
        if bits is not self.bits:
            self.words = (ctypes.c_char * (625 * 4)).from_address(bits.ctypes.state_address)  # and a position
            self.bits = bits
        return self.words.raw, self.memory.raw

    def save(self, mark: Any) -> Any:
        known = self.known
        if known[0] != mark:
            known = self.known = mark, np.random.get_state(legacy=False)
        return known

    def restore(self, saved: Any) -> None:
        mark, state = saved
        if state["has_gauss"] or state["bit_generator"] != "MT19937":
            np.random.set_state(state)
        else:  # the same in a tenth of the time
            self.seed(0)
            self.words.raw = mark[0]


_ON_CPU: list[GlobalGenerator] = [_Torch(torch.default_generator), _NumPy(), _Python()]


def global_generators() -> list[GlobalGenerator]:
    """List the global generators in a fixed order: torch, NumPy, `random`, then CUDA's once it is in use."""
    if torch.cuda.is_initialized():
        return _ON_CPU + [_Torch(generator) for generator in torch.cuda.default_generators]
    return _ON_CPU
