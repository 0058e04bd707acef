"""The wrapper that applies functions to samples."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..._internal.pickling import sends_closures
from ..collate import RaggedError, collate
from ..dataset import Dataset
from ..nests import get_field, own, rebuild, rows
from ..seeding import PLAIN, Read
from .base import Wrapper

Function = Callable[[Any], Any]


@sends_closures
class TransformDataset(Wrapper):
    """Samples passed through a function as they are read.

    A transform may edit what it is given in place: the source stays as it is. The exception is a sample's
    array of over 1 MiB that is read outside a batch, which is taken for a long series and lent as a view:
    editing that is an error.

    Args:
        dataset: Any map-style dataset.
        transform: A function of the sample, or a mapping from fields to functions of them.
        key: Apply the function to this field alone.
        batched: The function takes a whole batch, and gives one row for each row. This is much the faster.
        random: A batched function draws from the global generators, which a DataModule then seeds for each
            batch. One that draws without saying so is an error. Other functions need not say.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Function | Mapping[Any, Function],
        key: Any = None,
        *,
        batched: bool = False,
        random: bool = False,
    ) -> None:
        super().__init__(dataset)
        if isinstance(transform, Mapping) and key is not None:
            raise TypeError("TransformDataset: a mapping of functions names its fields itself; drop `key`.")
        if isinstance(key, list):
            raise TypeError("TransformDataset: `key` is one field; for several, map each to its function.")
        # Each field's function; the key None stands for the whole sample.
        self._functions = dict(transform) if isinstance(transform, Mapping) else {key: transform}
        if not self._functions:
            raise ValueError("TransformDataset: the mapping of functions is empty.")
        for fn in self._functions.values():
            if not callable(fn):
                raise TypeError(f"TransformDataset: a transform must be callable; got {fn!r}.")
        self._by_batch, self._random = batched, random

    @property
    def _gathers_rows(self) -> bool:  # type: ignore[override]
        return self._by_batch and self._below._gathers_rows

    def get(self, index: int) -> Any:
        sample = self._below._read_one(index)
        if self._by_batch or self._lends_views:
            return self._transform_each([sample], PLAIN, np.array([index]), lent=self._lends_views)[0]
        return self._apply(sample)

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        if self._by_batch and not self.batched:
            return self._call_batched(self._apply, self._below._read_batch(indices, read), read)
        (key, fn), *others = self._functions.items()
        if key is None or others or not self._below._gathers_rows:
            return collate(self._fetch_samples(indices, read))
        # Only this field need be taken apart.
        batch = self._below._read_batch(indices, read)
        values = read.each(self._stack_height, fn, rows(get_field(batch, key), len(indices)), indices)
        return _replace(batch, {key: collate(values, path=(key,))})

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        if self._gathers_rows and not read.lazy:
            return rows(self._fetch_batch(indices, read), len(indices))
        samples = self._below._read_samples(indices, read._replace(borrows=False) if read.borrows else read)
        return self._transform_each(samples, read, indices, lent=read.lazy and self._lends_views)

    def _transform_each(self, samples: list[Any], read: Read, indices: np.ndarray, lent: bool) -> list[Any]:
        if not self._by_batch:
            apply = self._apply_to_lent if lent else self._functions.get(None, self._apply)
            return read.each(self._stack_height, apply, samples, indices)
        if self.batched:
            return [
                self._call_batched(self._apply, s, read.part(slice(k, k + 1))) for k, s in enumerate(samples)
            ]
        return self._call_batched(self._apply_to_rows, samples, read)

    def _call_batched(self, apply: Function, batch: Any, read: Read) -> Any:
        if read.draws is None or self._random:
            return read.each(self._stack_height, apply, [batch])[0]
        result, moved = read.draws.watch(apply, batch)
        if moved:
            raise ValueError(
                f"TransformDataset: the batched transform {', '.join(self._names())} draws random "
                "numbers, which would differ with the number of workers and after a resume. Declare it "
                "with `transform(fn, batched=True, random=True)`."
            )
        return result

    def _apply(self, sample: Any) -> Any:
        functions = self._functions
        if None in functions:
            return functions[None](sample)
        return _replace(sample, {key: fn(get_field(sample, key)) for key, fn in functions.items()})

    def _apply_to_rows(self, samples: list[Any]) -> list[Any]:
        """Apply the batched functions to loose samples, whose other fields stay as they are."""
        if None in self._functions:
            return _on_rows(self._functions[None], samples)
        new = {key: _on_rows(fn, [get_field(s, key) for s in samples]) for key, fn in self._functions.items()}
        return [_replace(s, {key: values[k] for key, values in new.items()}) for k, s in enumerate(samples)]

    def _apply_to_lent(self, sample: Any) -> Any:
        """Apply the functions to a sample that is a view of its source."""
        if None in self._functions:
            return _on_copy(self._functions[None], sample)
        return _replace(
            sample, {key: _on_copy(fn, get_field(sample, key)) for key, fn in self._functions.items()}
        )

    def _narrowed_to(self, key: Any) -> Dataset:
        if None in self._functions:
            return self
        if key not in self._functions:
            return self._below._narrowed_to(key)
        clone = self._rewrap(lambda below: below._narrowed_to(key))
        clone._functions = {key: self._functions[key]}
        return clone

    def _names(self) -> list[str]:
        functions = {key: fn.func if isinstance(fn, partial) else fn for key, fn in self._functions.items()}
        names = {key: getattr(fn, "__name__", type(fn).__name__) for key, fn in functions.items()}
        return [name if key is None else f"{name} on {key!r}" for key, name in names.items()]

    def _repr_details(self) -> Sequence[str]:
        return [*self._names(), *["batched"] * self._by_batch, *["random"] * self._random]


def _on_copy(fn: Function, value: Any) -> Any:
    """Call `fn` on a copy. Long series are not copied, so they are watched for edits instead."""
    long: list[Any] = []
    value = own(value, lent=long)
    before = [_edition(array) for array in long]
    result = fn(value)
    if before != [_edition(array) for array in long]:
        raise RuntimeError(
            "TransformDataset: the transform has edited a long series in place, and with it the source. An "
            "array of over 1 MiB is lent rather than copied; write `x = x + 1` for `x += 1`."
        )
    return result


def _edition(array: Tensor | np.ndarray) -> Any:
    """Give a value that an edit changes: torch counts them, and of a NumPy array a few elements are read."""
    if isinstance(array, Tensor):
        return array.is_inference() or array._version
    return array.flags.writeable and array.flat[:: array.size // 8 + 1].tobytes()


def _on_rows(fn: Function, values: list[Any]) -> list[Any]:
    try:
        batch = collate(values)
    except RaggedError:
        return [rows(fn(collate([value])), 1)[0] for value in values]
    return rows(fn(batch), len(values))


def _replace(sample: Any, changes: dict[Any, Any]) -> Any:
    if type(sample) is dict:
        return {**sample, **changes}
    if type(sample) is not tuple and isinstance(sample, Mapping):
        return rebuild(sample, [changes.get(key, value) for key, value in sample.items()])
    values = list(sample)
    for key, value in changes.items():
        values[key] = value
    return rebuild(sample, values)
