"""Give users' own random generators a new stream in each worker and pass.

A worker gets a copy of each generator, and its draws never reach the original. Left alone, every worker
would draw the same numbers, and the same again in every epoch.
"""

import functools
import gc
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..._internal.rng import derive_seed

_BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
_ATOMS = frozenset({int, float, str, bytes, np.ndarray, torch.Tensor})

# A longer collection is data. To search it would have every forked worker copy it.
_MOST_ITEMS = 10_000


def reseed_generators(root: object, seed: int) -> None:
    """Reseed the generators that an object refers to. Two that are in the same state stay so."""
    for item in _reachable(root):
        kind = type(item)
        if kind in _BIT_GENERATORS:  # NumPy's Generator and RandomState each hold one.
            item.state = kind(derive_seed(seed, item.random_raw())).state
        elif kind is random.Random:
            item.seed(derive_seed(seed, item.getrandbits(64)))
        elif kind is torch.Generator and item.device.type == "cpu":
            item.manual_seed(derive_seed(seed, item.initial_seed()))


def _reachable(root: object) -> list[Any]:
    found, todo = {}, [root]
    while todo:
        if id(item := todo.pop()) not in found:
            found[id(item)] = item
            todo += [each for each in _referents(item) if type(each) not in _ATOMS]
    return list(found.values())


def _referents(item: Any) -> list[object]:
    """List what an object holds. Only users' code leads on to its classes' attributes and its globals."""
    kind = type(item)  # Not `isinstance`, which wakes lazy proxies.
    if kind is FunctionType:
        held: list[object] = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        if _is_library(item.__globals__.get("__name__", "")):
            return held
        return held + [item.__globals__.get(name) for name in _names(item.__code__)]
    if issubclass(kind, ModuleType | type):
        name = item.__name__ if issubclass(kind, ModuleType) else item.__module__
        return [] if _is_library(str(name)) else gc.get_referents(item)
    if kind in (list, tuple, dict, set) and len(item) > _MOST_ITEMS:
        return []
    return gc.get_referents(item)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "tn_lightning" or "-packages" in file
