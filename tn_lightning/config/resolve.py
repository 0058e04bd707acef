"""Checking a config's names, keys and values, before anything is built."""

import dataclasses
import inspect
import pkgutil
from collections import abc
from typing import Any

from .. import registry
from .._internal.messages import suggest
from ..data.verbs import Verbs
from ..kinds import KINDS
from .errors import ConfigError, blame, in_users_code
from .flags import Word
from .nodes import PLAIN, REFERABLE, REFERENCE, Arguments, Call, Group, Node, Reference, Stack, Value
from .signatures import LISTS, MAPPINGS, SCALARS, Signature, Slot, kind_of_class, members, origins, signature
from .tree import CLASS, is_object, join, leaves
from .values import convert, name_of

_VERBS = [name for name in vars(Verbs) if not name.startswith("_")]


def resolve(written: Any, slot: Slot, key: str) -> Node:
    """Check what a config says for one slot, importing only the classes that it names.

    Raises:
        ConfigError: At the first wrong name, key or value, which the message starts with.
    """
    if isinstance(written, str) and REFERENCE.search(written):
        return Reference(key, str(written), slot)
    if is_object(written):
        return _call(written, slot, key)
    if isinstance(written, dict) and (cls := _dataclass(slot)):
        return _call({CLASS: f"{cls.__module__}.{cls.__qualname__}", **written}, slot, key)
    if isinstance(written, str) and (slot.kind or _is_function(written, slot)):
        if isinstance(written, Word) and not isinstance(written.parsed(), str):
            return resolve(written.parsed(), slot, key)
        return _name(str(written), slot, key)
    if slot.kind == "datasets" and _is_stack(written, key):
        return _stack(written, slot, key)
    if isinstance(written, dict | list) and (slot.kind or any(map(_is_live, leaves(written)))):
        return _group(written, slot, key)
    plain = _parsed(written) if isinstance(written, dict | list) else written
    value = convert(plain, slot, key)
    return Value(value if isinstance(value, PLAIN) and type(value).__module__ == "builtins" else plain, value)


def arguments(written: dict[Any, Any], takes: Signature, key: str, owner: str) -> Arguments:
    """Check the arguments for one signature."""
    slots, given = takes.passed_on | takes.own, {}
    for name, value in written.items():
        if name not in slots and not (takes.open and isinstance(name, str)):
            deeper = [each for each, _ in leaves(written, key) if each.endswith(f".{name}")]
            deeper = [each for each in deeper if each != join(key, name)]
            hint = f"did you mean {' or '.join(deeper[:3])}?" if deeper else suggest(str(name), slots)
            raise ConfigError(f"{join(key, name)}: {owner} has no such key; {hint}")
        given[name] = resolve(value, slots.get(name, Slot()), join(key, name))
    for name, slot in takes.own.items():
        if slot.required and name not in given:
            raise ConfigError(f"{join(key, name)}: missing; {owner} needs it ({name_of(slot.hint)}).")
    return Arguments(takes, given)


def _dataclass(slot: Slot) -> type | None:
    """Give the one dataclass that a plain mapping can stand for, as in LightningCLI's configs."""
    found = [each for each in members(slot.hint) if isinstance(each, type) and dataclasses.is_dataclass(each)]
    takes_mapping = any(each in MAPPINGS for each in origins(slot.hint))
    return found[0] if len(found) == 1 and not takes_mapping else None


def _is_live(leaf: tuple[str, Any]) -> bool:
    key, value = leaf
    return key.endswith(CLASS) or (isinstance(value, str) and bool(REFERENCE.search(value)))


def _parsed(written: Any) -> Any:
    if isinstance(written, dict):
        return {name: _parsed(value) for name, value in written.items()}
    if isinstance(written, list):
        return [_parsed(value) for value in written]
    return written.parsed() if isinstance(written, Word) else written


def _is_function(written: str, slot: Slot) -> bool:
    return "." in written and abc.Callable in origins(slot.hint) and str not in origins(slot.hint)


def _group(written: Any, slot: Slot, key: str) -> Group:
    """In a mapping of plugins, null takes one out."""
    is_list = isinstance(written, list)
    if slot.hint is not Any:
        takes = set(origins(slot.hint))
        if not takes & ({*LISTS, tuple} if is_list else {*MAPPINGS}):
            if takes & {*MAPPINGS}:
                raise ConfigError(f"{key}: give each a name of your own, as in {{first: ..., second: ...}}.")
            raise ConfigError(f"{key}: give {name_of(slot.hint)}, as a name or a mapping with {CLASS}.")
    items = enumerate(written) if is_list else written.items()
    kept = [(name, each) for name, each in items if each is not None or not slot.kind]
    return Group({name: resolve(each, slot.inner, join(key, name)) for name, each in kept}, is_list)


def _name(name: str, slot: Slot, key: str) -> Node:
    """A bare name is an object without arguments, except for the import path of a function."""
    if "." in name.rpartition(":")[2] and slot.kind in (None, "transforms", "criteria"):
        target = _locate(name, slot.kind, key)[0]
        if not inspect.isclass(target):
            return Value(name, target)
    return _call({CLASS: name}, slot, key)


def _call(written: dict[Any, Any], slot: Slot, key: str) -> Call:
    name = written[CLASS]
    if not isinstance(name, str):
        raise ConfigError(f"{join(key, CLASS)}: {name!r} is not allowed; give a name or an import path.")
    target, kind = _locate(name, slot.kind, key)
    if kind and (fault := KINDS[kind].fault(target)):
        raise ConfigError(f"{key}: {name} is not one of the {kind}: {fault}.")
    if all(each in (*SCALARS, *MAPPINGS) for each in origins(slot.hint)):
        raise ConfigError(f"{key}: one object is not allowed; give {name_of(slot.hint)}.")
    takes = signature(target, kind, KINDS[kind].given if kind else 0)
    if kind == "schedulers" and "total_steps" in takes.own and takes.own["total_steps"].required:
        takes.own["total_steps"] = Slot(int | None, default=None)  # The engine knows it.
    rest = {each: value for each, value in written.items() if each != CLASS}
    return Call(key, str(name), target, kind, arguments(rest, takes, key, name))


def _locate(name: str, kind: str | None, key: str) -> tuple[Any, str | None]:
    """Give the object with a short name or an import path, and its kind."""
    if "." not in name.rpartition(":")[2]:
        with blame(key):
            # LightningCLI's configs may name a class without its module.
            same = [each for each in registry.entries(kind) if each.value.endswith(f":{name}")]
            try:
                entry = same[0] if name[:1].isupper() and len(same) == 1 else registry.find(kind, name)
            except registry.UnknownPluginError as error:
                if name[:1].isupper():
                    error.add_note(f"Any other class needs its module, as in my_module.{name}.")
                raise
            return entry.load(), entry.kind
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if in_users_code(error):
            raise
        path = name.strip("${}")
        hint = f" A reference is written ${{{path}}}." if path.partition(".")[0] in REFERABLE else ""
        raise ConfigError(f"{key}: cannot import {name}: {error}.{hint}") from error
    if not callable(target):
        raise ConfigError(f"{key}: {name} is neither a class nor a function.")
    return target, kind or (kind_of_class(target) if inspect.isclass(target) else None)


def _is_stack(written: Any, key: str) -> bool:
    """Tell a dataset with verbs from a list of datasets."""
    if not isinstance(written, list) or not written:
        return False
    if len(written) == 1:
        return not key.endswith((".datasets", ".others"))
    second = written[1]
    return second in _VERBS if isinstance(second, str) else isinstance(second, dict) and not is_object(second)


def _stack(written: list[Any], slot: Slot, key: str) -> Stack:
    source, verbs = resolve(written[0], slot.inner, join(key, 0)), []
    for number, step in enumerate(written[1:], 1):
        step = {step[CLASS]: {}} if is_object(step) and step[CLASS] in _VERBS else step
        step = {step: {}} if isinstance(step, str) else step
        if not isinstance(step, dict) or len(step) != 1:
            raise ConfigError(f"{join(key, number)}: give one verb, as in `shuffle: {{seed: 0}}`.")
        ((verb, given),) = step.items()
        at = f"{key}.{number}.{verb}"
        if verb not in _VERBS:
            raise ConfigError(f"{at}: no such verb; {suggest(str(verb), _VERBS)}")
        takes = signature(getattr(Verbs, verb), "datasets", given=1)
        first = next(iter(takes.own))
        if not isinstance(given, dict | None) or is_object(given):
            given = {first: given}
        if given and takes.own[first].required and not given.keys() & takes.own.keys():
            raise ConfigError(f"{at}.{first}: missing; write `{verb}: {{{first}: ...}}`.")
        verbs.append((verb, arguments(given or {}, takes, at, verb)))
    return Stack(key, source, verbs)
