"""A checked config: a tree that can be written out in full, or built, with its references."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._internal.messages import suggest
from ..data import SplitDataset
from .errors import ConfigError
from .tree import is_object, join, leaves

REFERENCE = re.compile(r"\$(\$)?\{([\w.-]+)\}")
REFERABLE = ("values", "datasets", "data", "model", "log_dir")

_MOST_CHARACTERS = 10_000_000


@dataclass(eq=False)
class Node:
    """A value that is built only when it is needed.

    Attributes:
        key: Its dotted key.
        written: The plain data that describes it, in which other nodes stand for its parts.
        make: Builds it, and its parts through the builder.
        is_default: Whether it is what its argument is anyway.
        bind: For a call, returns it unmade, without the optional arguments of some names.
    """

    key: str
    written: Any
    make: Callable[["Builder"], Any]
    is_default: bool = False
    bind: Callable[["Builder", Collection[str]], functools.partial[Any]] | None = None

    @classmethod
    def default(cls, key: str, value: object) -> "Node":
        """Return the node of an argument that is left out."""
        return cls(key, value, lambda _: copy.copy(value), is_default=True)


def dump(written: Any, defaults: bool = True) -> Any:
    """Return the plain data that describes a node, with the arguments that are at their defaults or not."""
    if isinstance(written, dict):
        kept = [name for name, each in written.items() if defaults or not getattr(each, "is_default", False)]
        return {name: dump(written[name], defaults) for name in kept}
    if isinstance(written, list):
        return [dump(each, defaults) for each in written]
    return dump(written.written, defaults) if isinstance(written, Node) else written


@dataclass
class Builder:
    """Builds nodes, each once, and finds what references stand for.

    Attributes:
        sections: The config's nodes.
        referred: What references have stood for, by dotted path.
        log_dir: What `${log_dir}` stands for.
    """

    sections: dict[str, Node]
    referred: dict[str, Any] = field(default_factory=dict)
    log_dir: str = "."
    _built: dict[Node, Any] = field(default_factory=dict)
    _building: list[Node] = field(default_factory=list)

    def build(self, node: Node) -> Any:
        """Return a node's value."""
        if node in self._building:
            through = [each.key for each in self._building[self._building.index(node) :]]
            raise ConfigError(
                f"{node.key}: refers to itself, through {' and '.join(through[1:] or through)}."
            )
        if node not in self._built:
            self._building.append(node)
            try:
                self._built[node] = node.make(self)
            finally:
                self._building.pop()
        return self._built[node]

    def build_all(self, nodes: Mapping[Any, Node]) -> dict[Any, Any]:
        """Return the values of several nodes, under the same names."""
        return {name: self.build(node) for name, node in nodes.items()}

    def lookup(self, path: str) -> Any:
        """Return the built object at a reference's dotted path."""
        if path.partition(".")[0] == "log_dir":
            return self.log_dir
        if path not in self.referred:
            self.referred[path] = self._find(path)
        return self.referred[path]

    def _find(self, path: str) -> Any:
        section, *names = path.split(".")
        if section not in REFERABLE:
            raise ValueError(f"${{{path}}} starts with no section; {suggest(section, REFERABLE)}")
        if section in self.referred:
            return _follow(self.referred[section], names, path)
        node = self.sections[section]
        # An unused dataset is never built, and an engine's optimizer may name a part of its network.
        is_unfinished_model = section == "model" and node in self._building and names[:1] == ["network"]
        if names and isinstance(node.written, dict) and (is_unfinished_model or not is_object(node.written)):
            node = _follow(node.written, [names.pop(0)], path)
        return _follow(self.build(node) if isinstance(node, Node) else node, names, path)


def _follow(value: Any, names: list[str], path: str) -> Any:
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


def refuse_explosion(config: dict[str, Any]) -> None:
    """Refuse references that repeat one another until a few lines stand for gigabytes."""
    sizes: dict[str, int] = {}

    def size_at(path: str) -> int:
        key, value = "", config
        for name in path.split("."):
            try:
                key, value = join(key, name), value[int(name) if isinstance(value, list) else name]
            except (LookupError, TypeError, ValueError):  # The rest of the path leads into a built object.
                break
        if key and key not in sizes:
            sizes[key] = 1  # An object is shared, not repeated; a circle is refused when it is built.
            if not is_object(value):
                sizes[key] = sum(size_of(leaf, at) for at, leaf in leaves(value, key))
        return sizes.get(key, 1)

    def size_of(leaf: object, key: str) -> int:
        paths = [path for escaped, path in REFERENCE.findall(str(leaf)) if not escaped]
        size = 1 + len(str(leaf)) + sum(map(size_at, paths))
        if size > _MOST_CHARACTERS:
            raise ConfigError(
                f"{key}: its references repeat to over {_MOST_CHARACTERS:,} characters; use fewer."
            )
        return size

    for key, leaf in leaves(config):
        size_of(leaf, key)
