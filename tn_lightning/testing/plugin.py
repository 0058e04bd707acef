"""Running the right check for an installed plugin."""

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import registry, testing
from ..config.factories import config_signature, factory
from .examples import Example, builtin_example, default_example
from .promises import promise, require, sandbox

# The checks that take a built object. The others take a function that builds one.
_OF_OBJECT = {
    "datasets": "check_dataset",
    "transforms": "check_transform",
    "meters": "check_meter",
    "criteria": "check_criterion",
}
_OF_MAKER = {
    "engines": "check_engine",
    "hooks": "check_hook",
    "datamodules": "check_datamodule",
    "networks": "check_network",
    "optimizers": "check_optimizer",
    "schedulers": "check_scheduler",
}


def check_plugin(kind: str, name: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Build an installed plugin, and run the check for its kind. `tn-lightning plugins check` calls this.

    A plugin that needs arguments or inputs has an attribute `example`: a function of an empty folder, giving
    a dict. Its `"arguments"` go to the constructor, or over a recipe's config; its `"inputs"` and any other
    keys go to the check.

    Args:
        kind: The plugin's kind.
        name: Its name, or `distribution:name`.
        arguments: Used in place of the example's arguments of the same names.

    Raises:
        PluginError: If it cannot be loaded.
        AssertionError: If it breaks a promise of its kind.
    """
    entry = registry.find(kind, name)
    plugin = entry.load()
    with sandbox() as folder:
        with promise("A plugin's example must run"):
            own = _example(entry, plugin, folder)
        example = default_example(kind)
        given = {**example.get("arguments", {}), **own.get("arguments", {}), **(arguments or {})}
        options = {key: value for key, value in (example | own).items() if key != "arguments"}
        inputs = options.pop("inputs", ())
        if kind == "recipes":
            testing.check_recipe(plugin, given, **options)
        elif kind == "lstm_backends":
            testing.check_lstm_backend(plugin(), **options)
        elif kind == "log_views":
            placed = "path" in inspect.signature(plugin).parameters
            testing.check_log_view(
                lambda to: _maker(kind, plugin, given | ({"path": to / "log"} if placed else {}))()
            )
        elif kind in _OF_MAKER:
            getattr(testing, _OF_MAKER[kind])(_maker(kind, plugin, given), *inputs, **options)
        else:
            make = _maker(kind, plugin, given)
            with promise("A plugin must be built from its example's arguments"):
                made = make()
            getattr(testing, _OF_OBJECT[kind])(made, *inputs, **options)


def _example(entry: registry.Entry, plugin: Any, folder: Path) -> Example:
    if entry.distribution == registry.CORE:
        return builtin_example(entry.kind, entry.name, folder)
    return plugin.example(folder) if hasattr(plugin, "example") else {}


def _maker(kind: str, plugin: Any, given: dict[str, Any]) -> Callable[..., Any]:
    takes = config_signature(plugin, kind)
    missing = ", ".join(takes.missing(given))
    require(not missing, f"It needs {missing}; give the plugin an `example`, or pass --arguments.")
    if kind == "engines":  # An engine trains the network that it is given, so each gets its own.
        return lambda: takes.bind(plugin, copy.deepcopy(given))()
    return factory(bound := takes.bind(plugin, given), kind, "The plugin") or bound
