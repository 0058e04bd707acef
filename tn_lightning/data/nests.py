"""The fields of samples and batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import ARRAYS, as_tensor, moved
from .._internal.tree import Children, leaves, map_leaves, rebuild

_STARTS_FIELDS = (*ARRAYS, tuple, Mapping)

# torch cannot index into the wider unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Column(list):
    """A batch's field of values that no tensor holds, such as strings: one entry per sample."""


def fields(nest: Any) -> Children:
    """Return the (key, value) pairs of a container of fields, or None for one value.

    A list holds fields when it begins with an array or a container, as in `[image, label]`. A list of
    numbers, of strings or of lists is one value, such as a sentence, and so is a dataclass.
    """
    if isinstance(nest, ARRAYS):
        return None
    if isinstance(nest, tuple) or (type(nest) is list and nest and isinstance(nest[0], _STARTS_FIELDS)):
        return enumerate(nest)
    return nest.items() if isinstance(nest, dict | Mapping) else None


def map_fields(fn: Callable[[Any], Any], nest: Any) -> Any:
    """Return the same structure with `fn` applied to every field."""
    return map_leaves(fn, nest, fields)


def named_fields(nest: Any) -> Iterator[tuple[str, Any]]:
    """Yield every field after its name for messages."""
    return ((field_name(path), value) for path, value in leaves(nest, fields))


def field_name(path: tuple) -> str:
    """Name the field that these keys lead to."""
    return "field " + "".join([repr(path[0]), *(f"[{key!r}]" for key in path[1:])]) if path else "the sample"


def get_field(sample: Any, key: Any) -> Any:
    """Return `sample[key]`, or raise an error that lists the fields."""
    try:
        if not isinstance(sample, ARRAYS):
            return sample[key]
    except (KeyError, IndexError, TypeError):
        pass
    pairs = fields(sample)
    found = f"the fields {[name for name, _ in pairs]}" if pairs else f"a bare {type(sample).__name__}"
    raise KeyError(f"There is no field {key!r}; a sample is {found}.")


def replace_fields(sample: Any, changes: dict[Any, Any]) -> Any:
    """Return a sample with new values for some of its fields."""
    if type(sample) is dict:
        return sample | changes
    values = list(sample) if type(sample) is tuple or not isinstance(sample, Mapping) else dict(sample)
    for key, value in changes.items():
        values[key] = value
    return rebuild(sample, values.values() if isinstance(values, dict) else values)


def take(field: Any, indices: np.ndarray) -> Any:
    """Gather rows of one field in a single call."""
    if not isinstance(field, Tensor):
        return Column([field[index] for index in indices.tolist()])
    if signed := _SIGNED.get(field.dtype):
        return take(field.view(signed), indices).view(field.dtype)
    index = as_tensor(indices)
    return field.index_select(0, index if field.is_cpu else moved(index, field.device))


def rows(batch: Any, count: int, path: tuple = ()) -> list[Any]:
    """Cut a collated batch into its `count` samples."""
    pairs = fields(batch)
    if pairs is None:
        length = len(batch) if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else None
        if length != count:
            raise ValueError(
                f"A batch of {count} samples cannot be cut into them: {field_name(path)} has "
                f"{'no' if length is None else length} rows. Every field needs one row per sample; put a "
                "transform that changes the rows after `.batch(size)`."
            )
        return list(batch.unbind() if isinstance(batch, Tensor) else batch)
    columns = [rows(value, count, (*path, key)) for key, value in pairs]
    found = zip(*columns, strict=True) if columns else [()] * count
    return [rebuild(batch, values) for values in found]


def shaped_like(example: Any, batch: Any) -> Any:
    """Convert a batch's fields so that their rows have the types of the example's fields."""
    pairs = fields(example)
    if pairs is not None:
        return rebuild(example, [shaped_like(value, batch[key]) for key, value in pairs])
    if not isinstance(batch, ARRAYS):
        return Column(batch)
    if isinstance(example, Tensor):
        return batch
    return np.asarray(batch) if isinstance(example, np.ndarray | np.generic) else Column(batch.tolist())
