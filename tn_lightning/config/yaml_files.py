"""Read and write YAML 1.2, as plain data only."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from .errors import ConfigError, describe
from .tree import normalised

_MOST_BYTES = 1 << 20
_MOST_VALUES = 200_000
_MOST_LEVELS = 50

# PyYAML follows YAML 1.1, in which 0100 is 64, 1:30 is 90, no is false and 1e-3 is text.
_CORE_SCHEMA = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and aliases that make a few lines stand for billions of values."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_document(self, node: yaml.Node) -> Any:
        pending, values, characters = [(node, 0)], 0, 0
        while pending:
            each, level = pending.pop()
            children = [] if isinstance(each, yaml.ScalarNode) else each.value
            characters += 0 if children else len(each.value)
            values += len(children)
            if isinstance(each, yaml.MappingNode):
                _refuse_repeats([key for key, _ in children])
                children = [part for pair in children for part in pair]
            if values > _MOST_VALUES or characters > _MOST_BYTES or level > _MOST_LEVELS:
                limits = f"{_MOST_VALUES:,} values, 1 MiB or {_MOST_LEVELS} levels"
                raise ConfigError(f"more than {limits} with its aliases written out; shorten it.")
            pending += [(child, level + 1) for child in children]
        return super().construct_document(node)


class _SavedLoader(_Loader):
    """Reads a run's saved config. Release 0.1 left text such as 08 unquoted, and no number is written so."""


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out again, and quotes what either version of YAML would not take for text."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"the key {key.value} comes twice", key.start_mark)
            seen.add(key.value)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    number = int(node.value, 0 if node.value.startswith(("0o", "0x")) else 10)
    return node.value if isinstance(loader, _SavedLoader) and str(number) != node.value else number


_Loader.add_constructor(f"{_TAG}int", _integer)
_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str.__str__(text)))
for _name, _pattern in _CORE_SCHEMA.items():
    for _each in (_Loader, _Dumper):
        _each.add_implicit_resolver(_TAG + _name, re.compile(rf"({_pattern})\Z"), None)


def parse(text: str | bytes, source: str) -> Any:
    """Read YAML or JSON; `source` names it in errors."""
    try:
        value = yaml.load(text, _Loader)
        return yaml.load(text, _SavedLoader) if isinstance(value, dict) and "provenance" in value else value
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}{cure}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{source}: not YAML text ({reason}); save it as UTF-8.") from None


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a config file. Nothing that it names is imported.

    Args:
        path: A YAML or JSON file.

    Returns:
        The config, as plain mappings and lists.

    Raises:
        ConfigError: If the file is missing or is not a YAML mapping.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(describe(error)) from None
    if len(content) > _MOST_BYTES:
        raise ConfigError(f"{path}: larger than 1 MiB, so hardly a config.")
    config = parse(content, str(path))
    if not isinstance(config, dict):
        raise ConfigError(f"{path}: not a config, which is a mapping with keys such as model and data.")
    return normalised(config)


def dump(config: object) -> str:
    """Write a config as YAML that `parse` reads back equal."""
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
