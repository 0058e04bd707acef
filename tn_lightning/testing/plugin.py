"""Run the right check for an installed plugin."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from .. import registry, testing
from .._internal.signatures import signature
from ..config.factories import config_signature, factory
from .examples import builtin_example, default_example
from .promises import promise, require, sandbox

# The checks that take a built object. The others take a function that builds one.
_BUILT = ("datasets", "transforms", "meters", "criteria", "lstm_backends")


def check_plugin(kind: str, name: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Build an installed plugin, and run the check for its kind. `tn-lightning plugins check` calls this.

    A plugin that needs arguments or inputs has an attribute `example`: a function of an empty folder that
    returns a dict. Its `"arguments"` go to the constructor, or over a recipe's config; its `"inputs"` and any
    other keys go to the check.

    Args:
        kind: The plugin's kind.
        name: Its name, or `distribution:name`.
        arguments: Used in place of the example's arguments of the same names.

    Raises:
        PluginError: If it cannot be loaded.
        AssertionError: If it breaks a promise of its kind.

    Example:
        >>> check_plugin("meters", "class-error", {"topk": [1, 2]})
    """
    entry = registry.find(kind, name)
    plugin = entry.load()
    check = getattr(testing, "check_criterion" if kind == "criteria" else f"check_{kind.removesuffix('s')}")
    with sandbox() as folder:
        with promise("A plugin's example must run"):
            own = plugin.example(folder) if hasattr(plugin, "example") else {}
        own = builtin_example(kind, entry.name, folder) if entry.distribution == registry.CORE else own
        default = default_example(kind)
        given = {**default.get("arguments", {}), **own.get("arguments", {}), **(arguments or {})}
        options = {key: value for key, value in (default | own).items() if key != "arguments"}
        inputs = options.pop("inputs", ())
        if kind == "recipes":
            check(plugin, given, **options)
        elif kind == "log_views":
            has_path = "path" in signature(plugin).parameters
            check(lambda to: _maker(kind, plugin, given | ({"path": to / "log"} if has_path else {}))())
        elif kind in _BUILT:
            make = _maker(kind, plugin, given)
            with promise("A plugin must be built from its example's arguments"):
                made = make()
            check(made, *inputs, **options)
        else:
            check(_maker(kind, plugin, given), *inputs, **options)


def _maker(kind: str, plugin: Callable[..., object], given: dict[str, Any]) -> Callable[..., object]:
    takes = config_signature(plugin, kind)
    missing = ", ".join(takes.missing(given))
    require(not missing, f"It needs {missing}; give the plugin an `example`, or pass --arguments.")
    if kind == "engines":  # An engine trains the network that it is given, so each gets its own.
        return lambda: takes.bind(plugin, copy.deepcopy(given))()
    bound = takes.bind(plugin, given)
    return factory(bound, kind, kind.removesuffix("s")) or bound
