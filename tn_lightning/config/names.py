"""Find the class or the function that a config names."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .. import registry
from ..kinds import KINDS
from .errors import ConfigError, blame, in_users_code
from .nodes import REFERABLE
from .signatures import kind_of_class


def is_import_path(name: str) -> bool:
    """Tell an import path from a short name."""
    return "." in name.rpartition(":")[2]


def locate(name: str, kind: str | None, key: str) -> tuple[Callable[..., Any], str | None]:
    """Return what has a short name or an import path, and its kind. `key` starts any ConfigError."""
    if not is_import_path(name):
        with blame(key):
            return _by_class_name(name, kind) if name[:1].isupper() else _by_short_name(name, kind)
    _refuse_namesake(name.replace(":", ".").partition(".")[0], key)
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


def _by_short_name(name: str, kind: str | None) -> tuple[Callable[..., Any], str | None]:
    entry = registry.find(kind, name)
    return entry.load(), entry.kind


def _by_class_name(name: str, kind: str | None) -> tuple[Callable[..., Any], str | None]:
    """As in LightningCLI, a plugin's class or one beside the kind's base class needs no module."""
    same = [each for each in registry.entries(kind) if each.value.endswith(f":{name}")]
    if len(same) == 1:
        return same[0].load(), same[0].kind
    try:
        return _by_short_name(name, kind)
    except registry.UnknownPluginError as error:
        base = KINDS[kind].base if kind else None
        if base and inspect.isclass(cls := getattr(pkgutil.resolve_name(base.partition(":")[0]), name, None)):
            return cls, kind
        error.add_note(f"Any other class needs its module, as in my_module.{name}.")
        raise


def _refuse_namesake(module: str, key: str) -> None:
    """Python imports a name once, so a second config's `network.py` would silently be the first one's."""
    imported = getattr(sys.modules.get(module), "__file__", None) or ""
    meant = imported and getattr(PathFinder.find_spec(module), "origin", None)
    if meant and Path(meant).resolve() != Path(imported).resolve():
        raise ConfigError(
            f"{key}: {module} is {meant}, but this process has already imported {imported} under that name; "
            "rename one, or use a new process."
        )
