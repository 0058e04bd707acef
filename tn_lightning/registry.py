"""Find plugins through entry points, and import one only when it is asked for.

A plugin of some kind is an entry point in the group `tn_lightning.<kind>`. If the environment variable
`TN_LIGHTNING_PLUGINS` is set, only the distributions that it lists, with commas between, and tn-lightning
itself are seen. This module imports neither torch nor Lightning.
"""

import functools
import logging
import os
import pkgutil
import re
import sys
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ._internal.messages import suggest
from .kinds import KINDS, Kind

ALLOW_VARIABLE = "TN_LIGHTNING_PLUGINS"
CORE = "tn-lightning"
IN_PROCESS = "in-process"
"""The distribution of whatever `register` was given."""

_PREFIX = "tn_lightning."


class PluginError(Exception):
    """A plugin cannot be used. The message names it and says why."""


class UnknownPluginError(PluginError, LookupError):
    """No plugin, or no kind, has this name."""


class AmbiguousPluginError(PluginError, LookupError):
    """Several distributions claim this name."""


class BrokenPluginError(PluginError, ImportError):
    """Importing the plugin failed."""


class ContractError(PluginError, TypeError):
    """The plugin is not what its kind asks for."""


@dataclass(frozen=True, order=True)
class Entry:
    """A plugin, before it is imported.

    Attributes:
        kind: Its group, after `tn_lightning.`.
        name: Its short name.
        distribution: The normalised name of the distribution that provides it.
        version: That distribution's version.
        value: Its import path, as `module:attribute`.

    Example:
        >>> find("optimizers", "adam").value
        'torch.optim:Adam'
    """

    kind: str
    name: str
    distribution: str
    version: str
    value: str
    _object: object = field(default=None, compare=False, repr=False)

    @property
    def full_name(self) -> str:
        """`distribution:name`, which picks this plugin where the short name is claimed twice."""
        return f"{self.distribution}:{self.name}"

    def load(self) -> Any:
        """Import the plugin and check it against its kind's contract."""
        who = f"The plugin {self.name!r} among the {self.kind}, from {self.distribution},"
        try:
            plugin = pkgutil.resolve_name(self.value) if self._object is None else self._object
        except (Exception, SystemExit) as error:
            raise BrokenPluginError(
                f"{who} fails to import {self.value}: {type(error).__name__}: {error}"
            ) from error
        if fault := _kind(self.kind).fault(plugin):
            raise ContractError(f"{who} breaks its contract: {fault}.")
        return plugin


_registered: dict[tuple[str, str], Entry] = {}


def entries(kind: str | None = None) -> list[Entry]:
    """List plugins, importing none of them.

    Args:
        kind: Such as "meters"; by default, all kinds.

    Returns:
        The entries, by kind and name.
    """
    kinds = KINDS if kind is None else [_kind(kind).name]
    found = [*filter(_is_allowed, _installed()), *_registered.values()]
    return sorted(entry for entry in found if entry.kind in kinds)


def find(kind: str | None, name: str) -> Entry:
    """Return the one plugin called `name` or `distribution:name`, in one kind or in any.

    Args:
        kind: Its kind, or None for any.
        name: Its name.

    Returns:
        Its entry. Nothing is imported.

    Raises:
        UnknownPluginError: If there is none. The message suggests near names.
        AmbiguousPluginError: If there are several.
    """
    distribution, _, short = name.rpartition(":")
    among = f"the {kind or 'plugins'}"

    def matches(entry: Entry) -> bool:
        return entry.name == short and normalised(distribution) in ("", entry.distribution)

    visible = entries(kind)
    found = list(filter(matches, visible))
    if len(found) == 1:
        return found[0]
    if found:
        claims = " and ".join(entry.distribution if kind else entry.kind for entry in found)
        choices = " or ".join(entry.full_name if kind else entry.value for entry in found)
        raise AmbiguousPluginError(f"{name!r} among {among} is claimed by {claims}; write {choices}.")
    missing = f"No {name!r} among {among}"
    for entry in filter(matches, _installed()):
        if entry.kind == (kind or entry.kind):
            raise UnknownPluginError(f"{missing}: {ALLOW_VARIABLE} leaves out {entry.distribution}.")
    if kinds := [entry.kind for entry in entries() if matches(entry)]:
        raise UnknownPluginError(f"{missing}; it is one of the {kinds[0]}.")
    names = {entry.full_name if distribution else entry.name for entry in visible}
    raise UnknownPluginError(f"{missing}; {suggest(name, names)}")


def load(kind: str, name: str) -> Any:
    """Import the plugin called `name` or `distribution:name`, and no other.

    Args:
        kind: Its kind.
        name: Its name.

    Returns:
        The class or the function.

    Raises:
        PluginError: If it is unknown, claimed twice, fails to import or breaks its kind's contract.
    """
    return find(kind, name).load()


def register(kind: str, name: str, plugin: Any = None) -> Any:
    """Add a plugin to this process, as in a notebook. Without `plugin`, this is a decorator.

    Registering a name again replaces it, so a cell can be rerun.

    Args:
        kind: Its kind.
        name: The short name that configs will know it by.
        plugin: A class, or a function that returns an instance.

    Returns:
        The plugin.

    Example:
        >>> _ = register("networks", "swish", nn.SiLU)
        >>> load("networks", "swish")()
        SiLU()
        >>> unregister("networks", "swish")
    """
    if plugin is None:
        return functools.partial(register, kind, name)
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"A plugin cannot be called {name!r}; use letters, digits, '-' and '_'.")
    value = f"{getattr(plugin, '__module__', '')}:{getattr(plugin, '__qualname__', name)}"
    entry = Entry(kind, name, IN_PROCESS, "", value, plugin)
    entry.load()
    _registered[kind, name] = entry
    return plugin


def unregister(kind: str, name: str) -> None:
    """Take back what `register` added.

    Args:
        kind: Its kind.
        name: Its name.
    """
    if _registered.pop((kind, name), None) is None:
        raise UnknownPluginError(f"No {name!r} was registered among the {kind} in this process.")


def _kind(name: str) -> Kind:
    if name not in KINDS:
        raise UnknownPluginError(f"No kind of plugin is called {name!r}; {suggest(name, KINDS)}")
    return KINDS[name]


def normalised(name: str) -> str:
    """Spell a distribution's name as package indexes compare it."""
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def _is_allowed(entry: Entry) -> bool:
    allowed = os.environ.get(ALLOW_VARIABLE)
    return allowed is None or entry.distribution in (CORE, *map(normalised, allowed.split(",")))


def _installed() -> list[Entry]:
    folders = [os.path.abspath(folder) for folder in sys.path]
    return _scan(tuple((each, os.stat(each).st_mtime_ns) for each in folders if os.path.exists(each)))


@functools.lru_cache(maxsize=1)
def _scan(folders: tuple[tuple[str, int], ...]) -> list[Entry]:
    """Read the entry points. Installing changes a folder's time, and so is seen without a restart."""
    by_distribution: dict[str, list[Entry]] = {}
    for each in metadata.distributions():
        try:
            if ours := [point for point in each.entry_points if point.group.startswith(_PREFIX)]:
                about = each.metadata
                name, version = normalised(about["Name"]), about["Version"] or ""
                listed = [
                    Entry(point.group.removeprefix(_PREFIX), point.name, name, version, _target(point))
                    for point in ours
                ]
                by_distribution.setdefault(name, listed)  # The first on the path is the one that imports.
        except (ValueError, TypeError, AttributeError, OSError) as error:
            where = each.locate_file("")
            logging.getLogger(__name__).warning("A distribution in %s has damaged metadata: %s", where, error)
    return [entry for listed in by_distribution.values() for entry in listed]


def _target(point: metadata.EntryPoint) -> str:
    """Return `module:attribute`, without the extras that may follow it."""
    return point.value.partition("[")[0].replace(" ", "")
