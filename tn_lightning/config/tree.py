"""A config as plain mappings and lists: one spelling of objects, merging, and dotted keys.

The command's help needs this module, so it does without `_internal.tree`, which imports torch.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from .errors import ConfigError

CLASS = "class_path"
_ARGUMENT_KEYS = ("init_args", "dict_kwargs")


def normalised(node: Any) -> Any:
    """Return a copy in which what LightningCLI nests under `init_args` stands beside the class."""
    if isinstance(node, list | tuple):
        return [normalised(each) for each in node]
    if not isinstance(node, Mapping):
        return node
    flat = {}
    for key, value in node.items():
        if key in _ARGUMENT_KEYS and isinstance(value, Mapping | None):
            flat.update(normalised(value or {}))
        else:
            flat[key] = normalised(value)
    return flat


def is_object(node: object) -> bool:
    """Tell whether a node names a class or a function to call."""
    return isinstance(node, dict) and CLASS in node


def merge(base: Any, change: Any) -> Any:
    """Lay one config over another, changing neither.

    Mappings merge key by key and anything else replaces, as does an object of another class. The key
    `name+` appends to a list, and a mapping by position changes items of one.

    Args:
        base: A config as plain data.
        change: The config that wins.

    Returns:
        The merged config.

    Example:
        >>> merge({"model": {"lr": 0.1, "sizes": [4]}}, {"model": {"sizes+": 8}})
        {'model': {'lr': 0.1, 'sizes': [4, 8]}}
    """
    return _merge(base, normalised(change), "")


def _merge(base: Any, change: Any, key: str) -> Any:
    if is_object(base) and change == base[CLASS]:
        return base
    if not isinstance(change, dict):
        return change
    if isinstance(base, list) and change and all(str(each).isdecimal() for each in change):
        items = list(base)
        for position, value in change.items():
            if int(position) >= len(items):
                raise ConfigError(f"{join(key, position)}: the list has only {len(items)} items, from 0.")
            items[int(position)] = _merge(items[int(position)], value, join(key, position))
        return items
    if isinstance(base, str) and not base.startswith("${"):
        base = {CLASS: base}
    if not isinstance(base, dict) or (CLASS in change and change[CLASS] != base.get(CLASS, change[CLASS])):
        base = {}
    merged = dict(base)
    for name, value in change.items():
        if isinstance(name, str) and name.endswith("+"):
            merged[name[:-1]] = as_list(merged.get(name[:-1])) + as_list(value)
        else:
            merged[name] = _merge(merged.get(name), value, join(key, name))
    return merged


def as_list(value: Any) -> list[Any]:
    """Return a list, where a lone item or nothing may stand for one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def join(key: str, name: object) -> str:
    """Extend a dotted key."""
    return f"{key}.{name}" if key else str(name)


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every plain value with its dotted key."""
    if not isinstance(node, dict | list):
        yield key, node
        return
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(child, join(key, name))


def differences(one: object, other: object) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key in which two configs differ. An absent value is None."""
    before, after = dict(leaves(one)), dict(leaves(other))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: (then, now) for key, (then, now) in pairs.items() if then != now and repr(then) != repr(now)}
