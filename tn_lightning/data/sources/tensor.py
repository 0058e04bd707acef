"""The source over tensors and arrays that share their first axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.types import Device

from ..._internal.arrays import as_array, as_tensor, is_numeric
from ..._internal.files import locate
from ..._internal.tree import leaves, rebuild
from ..collate import RaggedError, stack
from ..copying import copy_objects
from ..dataset import Dataset
from ..nests import fields as fields_of
from ..nests import map_fields, named_fields, rows, take
from ..request import ReadRequest


class TensorDataset(Dataset):
    """Tensors or arrays that share their first axis. A batch costs one gather per field.

    Samples hold tensors, which for `dataset[index]` are views. Memory maps stay on disk.

    Args:
        fields: A mapping or a tuple of tensors, arrays or lists, nested as the samples are to be; or one
            tensor. Lists and arrays may hold strings.
        *more: Further fields, to make a tuple as in torch's `TensorDataset(x, y)`.

    Example:
        >>> points = tnl.TensorDataset({"input": torch.zeros(5, 2), "target": [0, 1, 0, 1, 1]})
        >>> points[[1, 2]]["target"]
        tensor([1, 0])
    """

    def __init__(self, fields: Any, *more: Any) -> None:
        self._given = fields = _with_rows_stacked((fields, *more) if more else fields, ())
        lengths = {}
        for name, field in named_fields(fields):
            if not isinstance(field, list | range) and not getattr(field, "ndim", 0):
                raise TypeError(
                    f"TensorDataset: {name} is {field!r:.60}, which has no first axis; give a "
                    "tensor, an array or a list with one row per sample."
                )
            lengths[name] = len(field)
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items()) or "there is none"
            raise ValueError(f"TensorDataset: the fields must have the same number of rows, but {found}.")
        self._size = max(lengths.values())
        self.fields = map_fields(_prepare, fields)
        # Only memory maps are kept as they were given, so that a worker can map the file again.
        if not any(isinstance(field, np.ndarray) and locate(field) for _, field in named_fields(fields)):
            self._given = None

    def size(self) -> int:
        return self._size

    def get(self, index: int) -> Any:
        return map_fields(lambda field: field[index], self.fields)

    def read_request(self, request: ReadRequest) -> Any:
        indices = request.indices
        if request.form == "views":
            return [TensorDataset.get(self, index) for index in indices.tolist()]
        batch = map_fields(lambda field: take(field, indices), self.fields)
        return batch if request.form == "batch" else rows(copy_objects(batch), len(indices))

    def to(self, device: Device) -> Dataset:
        return self._with(map_fields(lambda f: f.to(device) if isinstance(f, Tensor) else f, self.fields))

    def _raw_reader(self) -> Callable[[int], Any]:
        return lambda index: TensorDataset.get(self, index)

    def _narrowed_to(self, key: Any) -> Dataset:
        return self._with({key: self.fields[key]}) if key in self._keys() else self

    def _with(self, fields: Any) -> Dataset:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), fields=fields, _given=None)
        return clone

    def _keys(self) -> Sequence[Any]:
        if isinstance(self.fields, Mapping):
            return list(self.fields)
        return range(len(self.fields)) if isinstance(self.fields, tuple) else ()

    def _repr_details(self) -> Sequence[str]:
        return [
            ".".join(map(str, path)) + ": " * bool(path) + _describe(field)
            for path, field in leaves(self.fields, fields_of)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._given is None else {**vars(self), "fields": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.fields is None:
            self.fields = map_fields(_prepare, self._given)


def _with_rows_stacked(nest: Any, path: tuple) -> Any:
    """Copy the containers. A list that is a field holds rows, even when they are tensors."""
    if path and isinstance(nest, list) and nest:
        try:
            return stack(nest, path)
        except RaggedError as error:
            error.add_note("A TensorDataset holds rows of one shape; put others in a TableDataset.")
            raise
    pairs = fields_of(nest)
    if pairs is None:
        return nest
    return rebuild(nest, [_with_rows_stacked(value, (*path, key)) for key, value in pairs])


def _prepare(field: Any) -> Any:
    if isinstance(field, Tensor):
        return field
    if isinstance(field, list) and field:
        return stack(field)
    array = as_array(field)
    if not is_numeric(array):
        return stack(array.tolist()) if len(array) else []
    if location := locate(array):
        array = location.open()
    return as_tensor(array)


def _describe(field: Any) -> str:
    if not isinstance(field, Tensor):
        return type(field[0]).__name__ if field else "empty"
    device = "" if field.is_cpu else f" on {field.device}"
    return f"{str(field.dtype).removeprefix('torch.')}{list(field.shape[1:]) or ''}{device}"
