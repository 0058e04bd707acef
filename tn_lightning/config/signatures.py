"""What a class or a function takes, and which kind of plugin belongs in each argument."""

import functools
import inspect
import os
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Any

from .._internal.signatures import signature
from ..kinds import KINDS

SCALARS = (bool, int, float, str, type(None))
LISTS = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)
MAPPINGS = (dict, abc.Mapping)

_NAMES_BY_KIND = {
    "criteria": ("criterion",),
    "optimizers": ("optimizer",),
    "schedulers": ("scheduler", "schedulers"),
    "networks": ("network",),
    "meters": ("meters", "val_meters"),
    "datasets": ("train", "val", "test", "predict", "dataset", "datasets", "others"),
    "transforms": ("transform", "transforms", "augment", "fn", "collate_fn", "load", "merge"),
}


@dataclass(frozen=True)
class Slot:
    """One argument or item of a config.

    Attributes:
        hint: The type of its value.
        kind: The kind of plugin that a bare name in it means, at any depth.
        default: The value that it has if left out, if any.
    """

    hint: Any = Any
    kind: str | None = None
    default: object = Parameter.empty

    @property
    def members(self) -> tuple[Any, ...]:
        """The alternatives of a union, or the one type."""
        is_union = typing.get_origin(self.hint) in (typing.Union, types.UnionType)
        return typing.get_args(self.hint) if is_union else (self.hint,)

    @property
    def origins(self) -> set[Any]:
        """The alternatives without their arguments: `list` for `list[int]`."""
        return {typing.get_origin(each) or each for each in self.members}


@dataclass
class Signature:
    """The arguments of a class or a function.

    Attributes:
        own: Those that it declares, in order.
        passed_on: Those of the parent classes that its `**options` reach.
        open: Whether it may take any others.
        spread: The name of its `*parameter`.
    """

    own: dict[str, Slot] = field(default_factory=dict)
    passed_on: dict[str, Slot] = field(default_factory=dict)
    open: bool = False
    spread: str | None = None

    @classmethod
    def of(cls, target: Callable[..., object], kind: str | None = None) -> "Signature":
        """Read the arguments of a target. Those of its `*parameter` are of its own `kind` unless typed."""
        found = cls(open=True)
        for level, (function, parameters) in enumerate(_constructors(target)):
            for each in parameters:
                slot = _slot(function, each)
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    (found.passed_on if level else found.own).setdefault(each.name, slot)
                elif each.kind is each.VAR_POSITIONAL and not level:
                    found.spread = each.name
                    found.own[each.name] = Slot(types.GenericAlias(list, slot.hint), slot.kind or kind, ())
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                found.open = False
                break
        return found

    def missing(self, given: Mapping[str, object]) -> list[str]:
        """List the arguments that have no default and are not given."""
        return [name for name, at in self.own.items() if at.default is Parameter.empty and name not in given]

    def bind(self, target: Callable[..., object], given: Mapping[str, Any]) -> functools.partial[Any]:
        """Attach arguments to the target, where the `*parameter` is a list under its own name."""
        named = dict(given)
        if self.spread not in named:
            return functools.partial(target, **named)
        before = list(self.own)[: list(self.own).index(self.spread)]
        positional = [*(named.pop(name, self.own[name].default) for name in before), *named.pop(self.spread)]
        return functools.partial(target, *positional, **named)


def kind_of_class(cls: type) -> str | None:
    """Return the kind that a class belongs to by descent."""
    if any(parent.__module__ == "torch.utils.data.dataset" for parent in cls.__mro__):
        return "datasets"
    if cls.__module__ in ("builtins", "typing", "os", "pathlib"):
        return None
    return next((kind.name for kind in KINDS.values() if kind.base and kind.admits(cls)), None)


def _constructors(target: Any) -> Iterator[tuple[object, list[Parameter]]]:
    """Yield a function, or a class's constructor and then its parents', with the parameters after `self`."""
    if not inspect.isclass(target) or target.__init__ is object.__init__:
        functions, first = [target], 0
    elif "__new__" in vars(target) and "__init__" not in vars(target):  # As in torchmetrics' Accuracy.
        functions, first = [target.__new__], 1
    else:
        functions, first = (
            [vars(each)["__init__"] for each in target.__mro__[:-1] if "__init__" in vars(each)],
            1,
        )
    for function in functions:
        try:
            parameters = signature(function).parameters
        except ValueError:  # Written in C.
            return
        yield function, list(parameters.values())[first:]


def _slot(function: object, parameter: Parameter) -> Slot:
    slot = Slot(_hint(function, parameter), None, parameter.default)
    if slot.origins <= {*SCALARS, typing.Literal, os.PathLike, Path} or isinstance(slot.default, str):
        return slot
    by_name = (kind for kind, names in _NAMES_BY_KIND.items() if parameter.name in names)
    kind = next(by_name, None) or next(filter(None, map(kind_of_class, _classes(slot.hint))), None)
    return Slot(slot.hint, kind, slot.default)


def _hint(function: object, parameter: Parameter) -> Any:
    """Return a parameter's type, or Any where it has none or only a type checker can find it."""
    if parameter.annotation is Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    module = sys.modules.get(getattr(function, "__module__", ""))
    try:
        return typing.get_type_hints(holder, vars(module) if module else {})["value"]
    except (NameError, AttributeError, TypeError):
        return Any


def _classes(hint: object) -> Iterator[type]:
    """Yield the classes of a value and of its items, and for a function those of its result."""
    arguments = typing.get_args(hint)
    if inspect.isclass(hint) and not arguments:
        yield hint
    for argument in arguments:
        yield from _classes(argument)
