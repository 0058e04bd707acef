"""Derive seeds, and save, restore and seed the global random generators."""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .generators import global_generators


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into a 63-bit seed that is the same in every process and every release."""
    text = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def default_seed() -> int:
    """Give the seed of `lightning.seed_everything`, or 0: a value that all processes of a run agree on."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def fresh_seed() -> int:
    """Draw a seed from torch's global generator."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and put their states back afterwards."""
    generators = global_generators()
    before = [generator.save(generator.mark()) for generator in generators]
    try:
        for number, generator in enumerate(generators):
            generator.seed(derive_seed(seed, number) & 0xFFFFFFFF)
        yield
    finally:
        for generator, saved in zip(generators, before, strict=True):
            generator.restore(saved)


def capture(device: torch.device) -> dict[str, Any]:
    """Give the states of torch, NumPy and `random`, and of the device's generator."""
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    states = {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    """Put back what `capture` gave."""
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def drawn_on_the_host(states: dict[str, Any]) -> bool:
    """Tell whether torch on the CPU, NumPy or `random` has drawn since `capture` gave these states."""
    now = capture(torch.device("cpu"))
    return not now.pop("torch").equal(states["torch"]) or any(now[name] != states[name] for name in now)


def seed(number: int) -> None:
    """Seed the global generators."""
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def branch(number: int) -> None:
    """Move all generators to the `number`-th of many streams that follow from torch's present state."""
    seed(int(torch.randint(2**32, (number + 1,))[-1]))
