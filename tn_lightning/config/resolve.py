"""Check a config's names, keys and values, before anything is built."""

import dataclasses
import functools
import inspect
from collections import abc
from collections.abc import Collection
from typing import Any

from .._internal.messages import suggest
from ..data.dataset import VERBS, Dataset, as_dataset
from ..kinds import KINDS
from .errors import ConfigError, blame
from .factories import config_signature, factory
from .flags import Word
from .names import is_import_path, locate
from .nodes import REFERENCE, Builder, Node
from .signatures import LISTS, MAPPINGS, SCALARS, Signature, Slot
from .tree import CLASS, is_object, join, leaves, normalised
from .values import convert, type_name, untyped


def resolve(written: Any, slot: Slot, key: str) -> Node:
    """Check what a config says for one slot, importing only the classes that it names.

    Raises:
        ConfigError: At the first wrong name, key or value, which the message starts with.
    """
    if _is_reference(written):
        return _reference(str(written), slot, key)
    if is_object(written):
        return _call(written, slot, key)
    if isinstance(written, dict) and (cls := _dataclass(slot)):
        return _call({CLASS: f"{cls.__module__}.{cls.__qualname__}", **written}, slot, key)
    if _is_name(written, slot):
        return _name(str(written), slot, key)
    if slot.kind == "datasets" and _is_stack(written, key):
        return _stack(written, key)
    if isinstance(written, dict | list) and (slot.kind or _holds_objects(written)):
        return _group(written, slot, key)
    value = convert(written, slot, key)
    if all(type(leaf) in SCALARS for _, leaf in leaves(normalised(value))):
        written = normalised(value)
    else:  # Such as a path or a tensor.
        written = str(written) if isinstance(written, str) else untyped(written)
    is_default = isinstance(value, SCALARS) and isinstance(slot.default, SCALARS) and value == slot.default
    return Node(key, written, lambda _: value, is_default)


def arguments(written: dict[Any, Any], takes: Signature, key: str, owner: str) -> dict[str, Node]:
    """Check the arguments for one signature, which `owner` names in errors."""
    slots, given = takes.passed_on | takes.own, {}
    for name, value in written.items():
        if name not in slots and not (takes.open and isinstance(name, str)):
            keys = [each for each, _ in leaves(written, key) if each != join(key, name)]
            deeper = [each for each in keys if each.endswith(f".{name}")][:3]
            hint = f"did you mean {' or '.join(deeper)}?" if deeper else suggest(str(name), slots)
            raise ConfigError(f"{join(key, name)}: {owner} has no such key; {hint}")
        given[name] = resolve(value, slots.get(name, Slot()), join(key, name))
    for name in takes.missing(given):
        raise ConfigError(f"{join(key, name)}: missing; {owner} needs it ({type_name(slots[name])}).")
    return given


def with_defaults(given: dict[str, Node], takes: Signature) -> dict[str, Node]:
    """Add the defaults that are plain values, as a saved config shows them, in the signature's order."""
    plain = {name: slot for name, slot in takes.own.items() if type(slot.default) in SCALARS}
    found = {name: Node.default(name, slot.default) for name, slot in plain.items()} | given
    return {name: found[name] for name in takes.own | found if name in found}


def _is_reference(written: object) -> bool:
    return isinstance(written, str) and bool(REFERENCE.search(written))


def _is_name(written: object, slot: Slot) -> bool:
    if not isinstance(written.parsed() if isinstance(written, Word) else written, str):
        return False
    return bool(slot.kind) or ("." in str(written) and slot.origins & {abc.Callable, str} == {abc.Callable})


def _holds_objects(written: object) -> bool:
    return any(key.endswith(CLASS) or _is_reference(value) for key, value in leaves(written))


def _dataclass(slot: Slot) -> type | None:
    """Return the one dataclass that a plain mapping can stand for, as in LightningCLI's configs."""
    found = [each for each in slot.members if isinstance(each, type) and dataclasses.is_dataclass(each)]
    return found[0] if len(found) == 1 and slot.origins.isdisjoint(MAPPINGS) else None


def _reference(text: str, slot: Slot, key: str) -> Node:
    """Text that holds `${dotted.paths}`. One alone stands for the object itself."""

    def make(builder: Builder) -> object:
        with blame(key):
            if (whole := REFERENCE.fullmatch(text)) and not whole[1]:
                value = builder.lookup(whole[2])
            else:
                value = REFERENCE.sub(lambda at: at[0][1:] if at[1] else str(builder.lookup(at[2])), text)
        return convert(value, slot, key) if isinstance(value, SCALARS) else value

    return Node(key, text, make)


def _group(written: list[Any] | dict[Any, Any], slot: Slot, key: str) -> Node:
    """A list or a mapping that holds objects or references. Among plugins, null takes one out."""
    if slot.hint is not Any and slot.origins.isdisjoint(LISTS if isinstance(written, list) else MAPPINGS):
        if not slot.origins.isdisjoint(MAPPINGS):
            raise ConfigError(f"{key}: give each a name of your own, as in {{first: ..., second: ...}}.")
        raise ConfigError(f"{key}: give {type_name(slot)}, as a name or a mapping with {CLASS}.")
    items = enumerate(written) if isinstance(written, list) else written.items()
    kept = [(name, each) for name, each in items if each is not None or not slot.kind]
    nodes = {name: resolve(each, Slot(kind=slot.kind), join(key, name)) for name, each in kept}
    if isinstance(written, list):
        return Node(key, list(nodes.values()), lambda builder: list(builder.build_all(nodes).values()))
    return Node(key, nodes, lambda builder: builder.build_all(nodes))


def _name(name: str, slot: Slot, key: str) -> Node:
    """A bare name is an object without arguments, except for the import path of a function."""
    if is_import_path(name) and slot.kind in (None, "transforms", "criteria"):
        target = locate(name, slot.kind, key)[0]
        if not inspect.isclass(target):
            return Node(key, name, lambda _: target)
    return _call({CLASS: name}, slot, key)


def _call(written: dict[Any, Any], slot: Slot, key: str) -> Node:
    """A class or a function with its arguments."""
    name = written[CLASS]
    if not isinstance(name, str):
        raise ConfigError(f"{join(key, CLASS)}: {name!r} is not allowed; give a name or an import path.")
    target, kind = locate(name, slot.kind, key)
    if kind and (fault := KINDS[kind].fault(target)):
        raise ConfigError(f"{key}: {name} is not one of the {kind}: {fault}.")
    if slot.origins <= {*SCALARS, *MAPPINGS}:
        raise ConfigError(f"{key}: one object is not allowed; give {type_name(slot)}.")
    takes = config_signature(target, kind)
    given = arguments({each: value for each, value in written.items() if each != CLASS}, takes, key, name)

    def bind(builder: Builder, without: Collection[str] = ()) -> functools.partial[Any]:
        kept = {
            each: node for each, node in given.items() if each not in without or each in takes.missing({})
        }
        return takes.bind(target, builder.build_all(kept))

    def make(builder: Builder) -> object:
        bound = bind(builder)
        if waiting := factory(bound, kind, key):
            return waiting
        with blame(key):
            made = bound()
        if kind and not KINDS[kind].admits(type(made)):
            raise ConfigError(f"{key}: {name} gives a {type(made).__name__}, not {KINDS[kind].wanted}.")
        return made

    return Node(key, {CLASS: str(name), **with_defaults(given, takes)}, make, bind=bind)


def _is_stack(written: object, key: str) -> bool:
    """Tell a dataset with verbs from a list of datasets."""
    if not isinstance(written, list) or not written:
        return False
    if len(written) == 1:
        return not key.endswith((".datasets", ".others"))
    second = written[1]
    return second in VERBS if isinstance(second, str) else isinstance(second, dict) and not is_object(second)


def _stack(written: list[Any], key: str) -> Node:
    """A dataset, and the verbs that wrap it in turn."""
    nodes = [resolve(written[0], Slot(kind="datasets"), join(key, 0))]
    for number, step in enumerate(written[1:], 1):
        nodes.append(_verb(step, nodes[-1], join(key, number)))
    return Node(key, nodes, lambda builder: builder.build(nodes[-1]))


def _verb(step: Any, below: Node, key: str) -> Node:
    step = step[CLASS] if is_object(step) and step[CLASS] in VERBS else step
    step = {str(step): None} if isinstance(step, str) else step
    if not isinstance(step, dict) or len(step) != 1:
        raise ConfigError(f"{key}: give one verb, as in `shuffle: {{seed: 0}}`.")
    ((verb, written),) = step.items()
    key = join(key, verb)
    if verb not in VERBS:
        raise ConfigError(f"{key}: no such verb; {suggest(str(verb), VERBS)}")
    takes = Signature.of(getattr(Dataset, verb), "datasets")
    del takes.own["self"]
    if not isinstance(written, dict | None) or is_object(written):  # A lone value is the first argument.
        written = {next(iter(takes.own), verb): written}
    if written and (needed := takes.missing({})) and written.keys().isdisjoint(takes.own):
        raise ConfigError(f"{key}.{needed[0]}: missing; write `{verb}: {{{needed[0]}: ...}}`.")
    given = arguments(written or {}, takes, key, verb)

    def make(builder: Builder) -> object:
        dataset, built = builder.build(below), builder.build_all(given)
        with blame(key):
            return takes.bind(getattr(as_dataset(dataset), verb), built)()

    return Node(key, {verb: with_defaults(given, takes)}, make)
