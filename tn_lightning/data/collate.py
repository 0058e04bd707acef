"""Join samples into a batch, and batches into a larger one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._internal.arrays import ARRAYS, MaskedError, as_tensor, is_numeric
from .._internal.tree import rebuild
from .nests import Column, field_name, fields

Merge = Callable[[list[Any]], Any]


class RaggedError(ValueError):
    """The values of one field differ in shape, so they cannot be stacked."""


def collate(
    samples: Sequence[Any], merge: Merge | Mapping[Any, Merge] | None = None, path: tuple = ()
) -> Any:
    """Join samples field by field, keeping the kind of each container.

    Tensors, arrays, numbers and lists of numbers are stacked into a tensor; other values stay in a list.

    Args:
        samples: At least one sample.
        merge: Joins the list of one field's values in place of stacking; or a mapping from some of the
            fields to such a function.
        path: The keys that lead to these values in a larger sample, for error messages.
    """
    if len(samples) == 0:
        raise ValueError("A batch needs at least one sample.")
    if merge is None:
        return _zip(stack, samples, path)
    if not isinstance(merge, Mapping):
        return _zip(lambda values, path: _merge(merge, values, path), samples, ())
    columns = _columns(samples, ()) or {}
    if unknown := [key for key in merge if key not in columns]:
        raise KeyError(f"`merge` names the fields {unknown}, but the samples have {list(columns)}.")
    joined = [_merge(merge[k], v, (k,)) if k in merge else _zip(stack, v, (k,)) for k, v in columns.items()]
    return rebuild(samples[0], joined)


def concatenate(batches: Sequence[Any]) -> Any:
    """Join collated batches end to end."""
    return _zip(_cat, batches, ())


def _merge(merge: Merge, values: Sequence[Any], path: tuple) -> Any:
    try:
        return merge(list(values))
    except Exception as error:
        error.add_note(f"Raised while merging {field_name(path)}.")
        raise


def _zip(join: Callable[[Sequence[Any], tuple], Any], nests: Sequence[Any], path: tuple) -> Any:
    columns = _columns(nests, path)
    if columns is None:
        return join(nests, path)
    return rebuild(nests[0], [_zip(join, column, (*path, key)) for key, column in columns.items()])


def _columns(nests: Sequence[Any], path: tuple) -> dict[Any, Sequence[Any]] | None:
    """Return each field's values, or None if the nests are leaves."""
    pairs = fields(nests[0])
    if pairs is None:
        return None
    try:
        if len(set(map(len, nests))) == 1:
            return {key: [nest[key] for nest in nests] for key, _ in pairs}
    except (KeyError, TypeError, IndexError, ValueError):
        pass
    kinds = dict.fromkeys(
        str([key for key, _ in fields(nest) or ()] or type(nest).__name__) for nest in nests
    )
    raise RaggedError(
        f"Cannot batch {field_name(path)}: its fields differ, {' against '.join(list(kinds)[:3])}."
    )


def stack(values: Sequence[Any], path: tuple = ()) -> Any:
    """Stack the values of one field."""
    first = values[0]
    try:
        if isinstance(first, Tensor):
            return torch.stack(values)  # type: ignore[arg-type]
        if is_numeric(first):
            return as_tensor(values)
        if set(map(type, values)) == {str} or not any(map(is_numeric, values)):
            return Column(values)
    except (RuntimeError, TypeError, ValueError):
        pass
    # The values are of several kinds, or of several shapes.
    for value in values:
        if not is_numeric(value) and not (isinstance(value, list) and not value):
            raise TypeError(f"Cannot batch {field_name(path)}: it holds both numbers and {value!r:.60}.")
    try:
        tensors = [as_tensor(value) for value in values]
    except MaskedError as error:
        error.add_note(f"Raised while batching {field_name(path)}.")
        raise
    except TypeError as error:
        raise TypeError(
            f"Cannot batch {field_name(path)}: it mixes numbers with other values. Give those a field of "
            "their own; for the rows of a data frame, use TableDataset."
        ) from error
    except ValueError as error:
        raise RaggedError(f"Cannot batch {field_name(path)}: its nested lists differ in length.") from error
    _check_shapes([tensor.shape for tensor in tensors], path)
    return torch.stack(tensors)


def _cat(parts: Sequence[Any], path: tuple) -> Any:
    if not all(isinstance(part, ARRAYS) and is_numeric(part) for part in parts):
        return stack([value for part in parts for value in part], path)
    _check_shapes([part.shape[1:] for part in parts], path)
    return torch.cat([as_tensor(part) for part in parts])


def _check_shapes(shapes: Sequence[Sequence[int]], path: tuple) -> None:
    distinct = list(dict.fromkeys(map(tuple, shapes)))
    if len(distinct) > 1:
        raise RaggedError(
            f"Cannot batch {field_name(path)}: it has the shapes {', '.join(map(str, distinct[:4]))}"
            f"{', ...' * (len(distinct) > 4)}. Pad it with `dataset.batch(size, merge=transforms.pad())`, "
            "or give the samples one shape."
        )
