"""Check a plain value against an argument's type.

Only jsonargparse's registered types are left to it. It would read all other text again as YAML 1.1, in which
"no" is false and "1:30" is 90.
"""

import contextlib
import inspect
import os
import re
import typing
from collections import abc
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser

from .._internal.tree import map_leaves
from .errors import ConfigError
from .flags import Word, spelled
from .signatures import LISTS, MAPPINGS, SCALARS, Slot
from .tree import CLASS

# The order in which a union's alternatives are tried: the flag 1 is an int before it is a float or text.
_NARROWEST_FIRST = (bool, int, typing.Literal, float, str)
_MISMATCH = object()


def convert(value: object, slot: Slot, key: str) -> Any:
    """Return a value as the type that its slot asks for.

    Raises:
        ConfigError: If it is of no such type.
    """
    if type(value) is type(slot.default) and value == slot.default:
        return value
    if value == "" and os.PathLike in slot.origins:  # As from a shell variable that is not set.
        raise ConfigError(f"{key}: the path is empty; give one, or . for the working folder.")
    for hint in sorted(slot.members, key=_rank):
        for reading in _readings(value, slot):
            if (converted := _as(reading, hint, key)) is not _MISMATCH:
                return converted
    how = ""
    if isinstance(value, int | float) and str in slot.origins:
        how = ", in quotes"
    elif isinstance(value, dict) and slot.origins - {*SCALARS, *LISTS, os.PathLike, typing.Literal}:
        how = f"; a mapping that describes an object needs a {CLASS}"
    raise ConfigError(f"{key}: {value!r:.60} is not allowed; give {type_name(slot)}{how}.")


def untyped(value: object) -> Any:
    """Return plain data with each flag's word read as it is where no type says more."""
    return map_leaves(lambda leaf: leaf.parsed() if isinstance(leaf, Word) else leaf, value)


def type_name(slot: Slot) -> str:
    """Write a slot's type shortly."""
    names: list[str] = []
    for each in slot.members:
        if typing.get_origin(each) is typing.Literal:
            names += map(str, typing.get_args(each))
        else:
            name = each.__name__ if inspect.isclass(each) and not typing.get_args(each) else str(each)
            names.append(re.sub(r"\b(\w+\.)+(?=\w)", "", name).replace("NoneType", "null"))
    return " or ".join(dict.fromkeys(names))


def _rank(hint: object) -> int:
    return [*_NARROWEST_FIRST, origin := typing.get_origin(hint) or hint].index(origin)


def _readings(value: object, slot: Slot) -> list[object]:
    """List what a value may mean. `no` and `1_000` are text, unless the slot says otherwise."""
    types = {type(slot.default)} if slot.hint is Any else slot.origins
    if (
        isinstance(value, str)
        and types & {bool, int, float}
        and (isinstance(value, Word) or str not in types)
    ):
        return [spelled(value), str(value)]
    return [value.parsed(), str(value)] if isinstance(value, Word) else [value]


def _as(value: Any, hint: Any, key: str) -> object:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in LISTS and isinstance(value, list):
        if origin is not tuple or not arguments or arguments[-1] is ...:
            arguments = (arguments or (Any,))[:1] * len(value)
        if len(arguments) != len(value):
            return _MISMATCH
        items = [convert(item, Slot(arguments[n]), f"{key}.{n}") for n, item in enumerate(value)]
        return tuple(items) if origin is tuple else items
    if origin in MAPPINGS and isinstance(value, dict):
        slot = Slot(arguments[1] if arguments else Any)
        return {name: convert(item, slot, f"{key}.{name}") for name, item in value.items()}
    if origin is float and type(value) is int:
        return float(value)
    if origin is typing.Literal:
        fits = any(type(value) is type(each) and value == each for each in arguments)
    elif origin in (*SCALARS, *LISTS, *MAPPINGS, os.PathLike):
        fits = type(value) is (str if origin is os.PathLike else origin)
    elif origin in (abc.Callable, type):
        fits = callable(value)
    elif inspect.isclass(origin) and origin not in (Any, object):
        return _instance(untyped(value), origin)
    else:
        fits = True
    return untyped(value) if fits else _MISMATCH


def _instance(value: object, cls: type) -> object:
    """Read a tensor, a dtype, or a path, an enum, a time span or another of jsonargparse's types."""
    made: object = None
    with contextlib.suppress(ArgumentError, ValueError, TypeError):
        if cls is torch.Tensor and isinstance(value, list):
            made = torch.tensor(value, dtype=torch.get_default_dtype())
        elif cls is torch.dtype and isinstance(value, str):
            made = getattr(torch, value.removeprefix("torch."), None)
        elif isinstance(value, str):
            parser = ArgumentParser(exit_on_error=False)
            parser.add_argument("--value", type=cls)
            made = parser.parse_object({"value": value})["value"]
    return made if made is not None and type(made) is not str and isinstance(made, cls) else _MISMATCH
