"""Meters with one result for each k or threshold."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import Array
from .base import Meter


class KeyedMeter(Meter):
    """A meter with one result for each k or threshold."""

    _built_in = True
    _keys: tuple[Any, ...]
    _label: str

    def _results(self) -> list[Array]:
        """Return the results in the order of the keys."""
        raise NotImplementedError

    def _read_keys(self, name: str, keys: Any, check: Callable[[str, Any], float]) -> tuple[Any, ...]:
        """Read an argument that is one key or several."""
        keys = keys.tolist() if isinstance(keys, Tensor | np.ndarray) else keys
        keys = list(keys) if isinstance(keys, Iterable) else [keys]
        if not keys:
            raise self._inputs.error(f"{name} is empty; give at least one.")
        self._keys = tuple(sorted({check(f"one of {name}", key) for key in keys}))
        return self._keys

    def compute(self) -> Tensor | dict[str, Tensor]:
        """Return the one result as a tensor, or several as a dict with keys such as `"error@5"`."""
        results = self._tensors(self._results())
        if len(self._keys) == 1:
            return results[0]
        return {f"{self._label}@{key}": result for key, result in zip(self._keys, results, strict=True)}

    def value(self, k: float | None = None) -> Any:
        """Return a dict from each k or threshold to its result, or with `k` that one result alone."""
        key = None if k is None else self._key(k)
        results = [self._tensors(x) if getattr(x, "ndim", 0) else float(x) for x in self._read(self._results)]
        values = dict(zip(self._keys, results, strict=True))
        return values if key is None else values[key]

    def _key(self, k: float) -> float:
        if k in self._keys:
            return k
        for key in self._keys:
            # A threshold from a tensor or from `arange` is a rounding away from the one that is asked for.
            if type(key) is float and isinstance(k, Real) and math.isclose(key, k, rel_tol=1e-6):
                return key
        raise self._inputs.error(f"there is no result for {k!r}; ask for one of {list(self._keys)}.")
