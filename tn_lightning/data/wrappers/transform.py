"""The wrapper that applies functions to samples."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..collate import RaggedError, collate
from ..copying import call_on_copy, copy_objects, copy_sample
from ..dataset import Dataset, narrowed
from ..nests import get_field, replace_fields, rows
from ..request import ReadRequest
from .base import WrapperDataset
from .tracing import is_gathered

Function = Callable[[Any], Any]


class TransformDataset(WrapperDataset):
    """Samples passed through a function as they are read.

    A transform may edit what it is given in place: the source stays as it is. Outside a batch, an array of
    over 16 MiB that may be memory-mapped is not copied but lent, as a view that refuses to be written.

    Args:
        dataset: Any map-style dataset.
        transform: A function of the sample, or a mapping from fields to functions of them.
        key: Apply the function to this field alone.
        batched: The function takes a whole batch, and returns one row for each row. This is much the faster.
        random: A batched function draws from NumPy's or Python's global generator, which a data module then
            seeds for each batch. It always seeds torch's, and all three for a function of one sample.

    Example:
        >>> pixels = tnl.TensorDataset({"input": torch.tensor([64, 128]), "target": [0, 1]})
        >>> pixels.transform(lambda x: x / 256, key="input", batched=True)[:]
        {'input': tensor([0.2500, 0.5000]), 'target': tensor([0, 1])}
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

    def read_request(self, request: ReadRequest) -> Any:
        # Samples that are a gathered batch's rows need not be cut out and stacked again for the function.
        whole = request.form == "batch" or (request.form == "samples" and is_gathered(self._below))
        if self._by_batch and not self.batched and whole:
            batch = request.as_form("batch").read(self._below)
            batch = self._call_batched(request, partial(self._apply, _on_batch), batch)
            return batch if request.form == "batch" else rows(copy_sample(batch), len(request.indices))
        lazy = request.form == "views" and not self.batched
        samples = request.as_form("views" if lazy else "samples").read(self._below)
        apply = partial(self._apply, call_on_copy if lazy else operator.call)
        if not self._by_batch:
            samples = request.map(self, apply, samples)
        elif self.batched:
            samples = [
                self._call_batched(request.part(slice(k, k + 1)), apply, s) for k, s in enumerate(samples)
            ]
        else:
            return request.deliver(self._call_batched(request, self._apply_to_rows, samples), copy=False)
        # A function may return a view of the user's own data, which the next one must not be able to edit.
        return request.deliver(samples)

    def _call_batched(self, request: ReadRequest, apply: Function, batch: Any) -> Any:
        if self._random or request.seeding is None:
            return request.call(self, apply, batch)
        return request.seeding.call_with_torch_seeded(self._height, request.positions.item(0), apply, batch)

    def _apply(self, call: Callable[[Function, Any], Any], sample: Any) -> Any:
        """Apply each function to its field, through `call`."""
        functions = self._functions
        if None in functions:
            return call(functions[None], sample)
        return replace_fields(
            sample, {key: call(fn, get_field(sample, key)) for key, fn in functions.items()}
        )

    def _apply_to_rows(self, samples: list[Any]) -> list[Any]:
        """Apply the batched functions to loose samples, whose other fields stay as they are."""
        if None in self._functions:
            return _on_rows(self._functions[None], samples)
        new = {key: _on_rows(fn, [get_field(s, key) for s in samples]) for key, fn in self._functions.items()}
        return [replace_fields(s, {key: new[key][row] for key in new}) for row, s in enumerate(samples)]

    def _narrowed_to(self, key: Any) -> Dataset:
        if None in self._functions:
            return self
        if key not in self._functions:
            return narrowed(self._below, key)
        clone = self._rewrap(lambda below: narrowed(below, key))
        clone._functions = {key: self._functions[key]}
        return clone

    def _names(self) -> list[str]:
        functions = {key: fn.func if isinstance(fn, partial) else fn for key, fn in self._functions.items()}
        names = {key: getattr(fn, "__name__", type(fn).__name__) for key, fn in functions.items()}
        return [name if key is None else f"{name} on {key!r}" for key, name in names.items()]

    def _repr_details(self) -> Sequence[str]:
        return [*self._names(), *["batched"] * self._by_batch, *["random"] * self._random]


def _on_batch(fn: Function, batch: Any) -> Any:
    return fn(copy_objects(batch))


def _on_rows(fn: Function, values: list[Any]) -> list[Any]:
    try:
        batch = collate(values)
    except RaggedError:
        return [rows(copy_sample(_on_batch(fn, collate([value]))), 1)[0] for value in values]
    return rows(copy_sample(_on_batch(fn, batch)), len(values))  # One copy is cheaper than one for each row.
