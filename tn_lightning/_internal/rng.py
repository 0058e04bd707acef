"""Derive seeds, and save, restore and seed the global random generators."""

import contextlib
import hashlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into a 63-bit seed that is the same in every process and every release."""
    text = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def default_seed() -> int:
    """Return the seed of `lightning.seed_everything`, or 0: a value that all processes of a run agree on."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def fresh_seed() -> int:
    """Draw a seed from torch's global generator."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def torch_generators() -> dict[int, torch.Generator]:
    """Return torch's global generators by their numbers in `seeders`: the CPU's, and CUDA's once in use."""
    on_cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {0: torch.default_generator, **dict(enumerate(on_cuda, 3))}


def seeders() -> dict[int, Callable[[int], object]]:
    """Return each global generator's function of a 32-bit seed, by a number that never changes."""
    of_torch = {number: generator.manual_seed for number, generator in torch_generators().items()}
    return {1: np.random.seed, 2: random.seed, **of_torch}


def capture(device: torch.device) -> dict[str, Any]:
    """Return the states of torch, NumPy and `random`, and of the device's generator."""
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    states = {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    """Put back what `capture` returned."""
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def save_point() -> Callable[[], None]:
    """Return a function that puts all global generators back where they are now."""
    host = capture(_CPU)
    on_cuda = [(each, each.get_state()) for number, each in torch_generators().items() if number]

    def go_back() -> None:
        restore(host, _CPU)
        for generator, state in on_cuda:
            generator.set_state(state)

    return go_back


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and put their states back afterwards."""
    go_back = save_point()
    try:
        for number, seed_one in seeders().items():
            seed_one(derive_seed(seed, number) & 0xFFFFFFFF)
        yield
    finally:
        go_back()


def drawn_on_the_host(states: dict[str, Any]) -> bool:
    """Return whether torch on the CPU, NumPy or `random` has drawn since `capture` returned these states."""
    now = capture(_CPU)
    return not now.pop("torch").equal(states["torch"]) or any(now[name] != states[name] for name in now)


def seed(number: int) -> None:
    """Seed the global generators."""
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def branch(number: int) -> None:
    """Move all generators to the `number`-th of many streams that follow from torch's present state."""
    seed(int(torch.randint(2**32, (number + 1,))[-1]))
