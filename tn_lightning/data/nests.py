"""Walk samples and batches: arrays nested in mappings, tuples and lists."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import ARRAYS, IN_NUMPY, SMALL_BYTES, as_tensor


class Column(list):
    """A batch's field of values that no tensor holds, such as strings: one entry per sample."""


def fields(nest: Any) -> Iterable[tuple[Any, Any]] | None:
    """Give the (key, value) pairs of a container of fields, or None for a leaf.

    A list holds fields when it begins with an array or a container, as in `[image, label]`. A list of
    numbers, of strings or of lists is one value, such as a sentence.
    """
    if type(nest) is dict:
        return nest.items()
    if isinstance(nest, ARRAYS):
        return None
    if isinstance(nest, tuple):
        return enumerate(nest)
    if type(nest) is list:
        return enumerate(nest) if nest and isinstance(nest[0], (*ARRAYS, tuple, Mapping)) else None
    return nest.items() if isinstance(nest, Mapping) else None


def rebuild(nest: Any, values: Iterable[Any]) -> Any:
    """Give a container of the same kind and keys with new values."""
    kind = type(nest)
    if kind is dict:
        return dict(zip(nest, values, strict=True))
    if isinstance(nest, tuple | list):
        return kind(*values) if hasattr(nest, "_fields") else kind(values)
    pairs = dict(zip(nest, values, strict=True))
    if not isinstance(nest, MutableMapping):
        return pairs
    clone = copy.copy(nest)
    clone.update(pairs)
    return clone


def map_leaves(fn: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `fn` to every leaf."""
    if type(nest) is dict:
        return {key: map_leaves(fn, value) for key, value in nest.items()}
    pairs = fields(nest)
    return fn(nest) if pairs is None else rebuild(nest, [map_leaves(fn, value) for _, value in pairs])


def leaves(nest: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Yield every leaf after the keys that lead to it."""
    pairs = fields(nest)
    if pairs is None:
        yield path, nest
    else:
        for key, value in pairs:
            yield from leaves(value, (*path, key))


def field_name(path: tuple) -> str:
    """Name a leaf for an error message."""
    return "field " + "".join([repr(path[0]), *(f"[{key!r}]" for key in path[1:])]) if path else "the sample"


def get_field(sample: Any, key: Any) -> Any:
    """Give `sample[key]`, or an error that lists the fields."""
    try:
        if not isinstance(sample, ARRAYS):
            return sample[key]
    except (KeyError, IndexError, TypeError):
        pass
    pairs = fields(sample)
    found = f"the fields {[name for name, _ in pairs]}" if pairs else f"a bare {type(sample).__name__}"
    raise KeyError(f"There is no field {key!r}; a sample is {found}.")


def own(sample: Any, limit: float = SMALL_BYTES, lent: list[Any] | None = None) -> Any:
    """Copy a sample's containers, and its arrays of up to `limit` bytes. Larger ones are added to `lent`."""
    if isinstance(sample, ARRAYS):
        if isinstance(sample, Tensor):
            if sample.numel() * sample.element_size() <= limit:
                return sample.clone()
        elif sample.nbytes <= limit:
            return np.array(sample)
        if lent is not None:
            lent.append(sample)
        return sample
    pairs = fields(sample)
    if pairs is not None:
        return rebuild(sample, [own(value, limit, lent) for _, value in pairs])
    return sample.copy() if type(sample) is list else sample


def take(field: Any, indices: np.ndarray) -> Any:
    """Gather rows of one field in a single call."""
    if isinstance(field, Tensor):
        if not field.is_cpu:
            return field.index_select(0, as_tensor(indices).to(field.device, non_blocking=True))
        if field.dtype in IN_NUMPY and not field.requires_grad:
            # NumPy is the faster for a small batch; torch shares a large one among its threads.
            array = field.numpy()
            if array.nbytes * len(indices) < len(array) << 16 or not array.flags.c_contiguous:
                return torch.from_numpy(take(array, indices))
        return field.index_select(0, as_tensor(indices))
    if isinstance(field, np.ndarray):
        # `take` is the faster, but it first copies an array that is not laid out plainly.
        return field.take(indices, 0) if field.flags.c_contiguous and field.flags.aligned else field[indices]
    return Column([field[index] for index in indices.tolist()])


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
    return list(found) if type(batch) is tuple else [rebuild(batch, values) for values in found]


def shaped_like(example: Any, batch: Any) -> Any:
    """Convert a batch's fields so that their rows have the types of the example's fields."""
    pairs = fields(example)
    if pairs is not None:
        return rebuild(example, [shaped_like(value, batch[key]) for key, value in pairs])
    if isinstance(example, Tensor):
        if isinstance(batch, np.ndarray):
            return as_tensor(batch)
        return Column(batch) if type(batch) is list else batch
    if not isinstance(batch, ARRAYS):
        return Column(batch)
    return np.asarray(batch) if isinstance(example, np.ndarray | np.generic) else Column(batch.tolist())
