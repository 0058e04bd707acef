"""Turn logged values into plain Python, strict JSON and single lines of text."""

import json
import math
from collections.abc import Mapping
from typing import Any

_AS_THEY_ARE = frozenset({float, int, bool, type(None)})
strict_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def plain(value: Any) -> Any:
    """Copy a value as numbers, strings, lists and dicts; an object of any other kind becomes its `str`."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, str):
        # A lone surrogate, as in an undecodable file name, is not valid in UTF-8 or to a strict JSON parser.
        return value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        listed = value.tolist()
        # NumPy's long double has no Python counterpart, and lists as itself.
        return float(value.real) if type(listed) is type(value) else plain(listed)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return plain(str(value))


def json_line(value: Any) -> str:
    """Write a plain value as one line of ASCII JSON, with "NaN", "Infinity" and "-Infinity" as strings."""
    try:
        return strict_json(value)
    except ValueError:
        return strict_json(_name_non_finite(value))


def _name_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _name_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_name_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def one_line(text: str) -> str:
    """Escape whatever could end a line, move a terminal's cursor or reverse the text's direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
