"""A checked config: a tree that can be written out in full, or built."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._internal.messages import suggest
from ..data import Dataset, SplitDataset
from ..data.dataset import as_dataset
from ..kinds import KINDS
from .errors import ConfigError, blame
from .signatures import Signature, Slot
from .tree import CLASS
from .values import convert

Lookup = Callable[[str], Any]
"""Gives the built object at a reference's dotted path."""

REFERENCE = re.compile(r"\$(\$)?\{([\w.-]+)\}")
REFERABLE = ("values", "datasets", "data", "model", "log_dir")
PLAIN = bool | int | float | str | None


class Node:
    """A value that is built only when it is needed."""

    def dump(self) -> Any:
        """Give the plain data that describes it, with every default."""
        raise NotImplementedError

    def build(self, lookup: Lookup) -> Any:
        """Make the value."""
        raise NotImplementedError


@dataclass
class Value(Node):
    """Plain data, or a function that is named rather than called."""

    written: Any
    value: Any

    def dump(self) -> Any:
        return self.written

    def build(self, lookup: Lookup) -> Any:
        return self.value


@dataclass
class Reference(Node):
    """Text that holds `${dotted.paths}`. One alone stands for the object itself."""

    key: str
    text: str
    slot: Slot

    def dump(self) -> Any:
        return self.text

    def build(self, lookup: Lookup) -> Any:
        with blame(self.key):
            if (whole := REFERENCE.fullmatch(self.text)) and not whole[1]:
                value = lookup(whole[2])
            else:
                value = REFERENCE.sub(lambda at: at[0][1:] if at[1] else str(lookup(at[2])), self.text)
        return convert(value, self.slot, self.key) if isinstance(value, PLAIN) else value


@dataclass
class Group(Node):
    """A list or a mapping that holds objects or references."""

    items: dict[Any, Node]
    is_list: bool = False

    def dump(self) -> Any:
        return self._shaped({name: node.dump() for name, node in self.items.items()})

    def build(self, lookup: Lookup) -> Any:
        return self._shaped({name: node.build(lookup) for name, node in self.items.items()})

    def _shaped(self, values: dict[Any, Any]) -> Any:
        return list(values.values()) if self.is_list else values


@dataclass
class Arguments:
    """What a config gives to one signature."""

    signature: Signature
    given: dict[str, Node]

    def dump(self) -> dict[str, Any]:
        """Give the arguments, with the defaults that are plain values."""
        own = self.signature.own
        defaults = {name: slot.default for name, slot in own.items() if isinstance(slot.default, PLAIN)}
        found = {name: value for name, value in defaults.items() if type(value).__module__ == "builtins"}
        found |= {name: node.dump() for name, node in self.given.items()}
        return {name: found[name] for name in {**own, **found} if name in found}

    def bind(self, function: Callable[..., Any], lookup: Lookup) -> functools.partial[Any]:
        """Build the arguments, and attach them to a function."""
        named = {name: node.build(lookup) for name, node in self.given.items()}
        positional: list[Any] = []
        for name, slot in self.signature.own.items():
            if slot.spread and name in named:
                before = list(self.signature.own)[: list(self.signature.own).index(name)]
                positional = [named.pop(each, self.signature.own[each].default) for each in before]
                positional += named.pop(name)
        return functools.partial(function, *positional, **named)


@dataclass
class Call(Node):
    """A class or a function with its arguments. An optimizer or a scheduler waits for the engine's."""

    key: str
    name: str
    target: Any
    kind: str | None
    arguments: Arguments

    def dump(self) -> Any:
        return {CLASS: self.name, **self.arguments.dump()}

    def build(self, lookup: Lookup) -> Any:
        bound = self.arguments.bind(self.target, lookup)
        if self.kind and KINDS[self.kind].given:
            return _Deferred(self.key, bound)
        with blame(self.key):
            made = bound()
        if self.kind and not KINDS[self.kind].admits(type(made)):
            wanted = KINDS[self.kind].wanted
            raise ConfigError(f"{self.key}: {self.name} gives a {type(made).__name__}, not {wanted}.")
        return made


class _Deferred:
    """A call that the engine completes. Its refusals still name the key."""

    def __init__(self, key: str, bound: Callable[..., Any]) -> None:
        self.key = key
        self.__wrapped__ = bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with blame(self.key):
            return self.__wrapped__(*args, **kwargs)


@dataclass
class Stack(Node):
    """A dataset, and the verbs that wrap it in turn."""

    key: str
    source: Node
    verbs: list[tuple[str, Arguments]]

    def dump(self) -> Any:
        return [self.source.dump(), *({verb: arguments.dump()} for verb, arguments in self.verbs)]

    def build(self, lookup: Lookup) -> Any:
        dataset = self.source.build(lookup)
        for number, (verb, arguments) in enumerate(self.verbs, 1):
            with blame(f"{self.key}.{number}.{verb}"):
                wrapped = dataset if isinstance(dataset, Dataset) else as_dataset(dataset)
                dataset = arguments.bind(getattr(wrapped, verb), lookup)()
        return dataset


def follow(value: Any, names: list[str], path: str) -> Any:
    """Go down a built object by items, parts of a split and public attributes."""
    for name in names:
        parts = value.keys() if isinstance(value, Mapping | SplitDataset) else ()
        if name in parts:
            value = value[name]
        elif isinstance(value, list | tuple) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif not name.startswith("_") and not isinstance(value, Mapping) and hasattr(value, name):
            value = getattr(value, name)
        else:
            known = map(str, parts or (each for each in dir(value) if not each.startswith("_")))
            raise ValueError(f"${{{path}}} finds no {name!r}; {suggest(name, known)}")
    return value
