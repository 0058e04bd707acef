"""Change a config from the command line."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import ConfigError
from .yaml_files import parse, read

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Word(str):
    """A value as it was typed. Whether `2024` is a number or a folder depends on the argument it is for."""

    def parsed(self) -> float | str:
        """Return what it means for an argument without a type: a number, true, false, or else text."""
        return str(self) if "_" in self or self.lower() in ("yes", "no", "on", "off") else spelled(self)


def spelled(text: str) -> float | str:
    """Return the number or the truth value that a text spells in any usual way, or else the text."""
    for read_as in (int, float):
        with contextlib.suppress(ValueError):
            return read_as(text)
    return _TRUTHS.get(text.lower(), str(text))


def changes(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """Turn each `--config FILE` and `--dotted.key VALUE` into a config to merge, in order."""
    return [read(text) if key == "config" else _change(key, text) for key, text in _pairs(arguments)]


def files(arguments: Sequence[str]) -> list[str]:
    """List the config files among the arguments."""
    return [text for key, text in _pairs(arguments) if key == "config"]


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    rest = list(reversed(arguments))
    while rest:
        flag = rest.pop()
        key, equals, text = ("--config" if flag == "-c" else flag).partition("=")
        if not key.startswith("--") or "" in key[2:].split("."):
            raise ConfigError(
                f"{flag}: expected a flag, as in --trainer.max_steps 100; quote a value that has spaces."
            )
        if not equals and (not rest or rest[-1].startswith("--")):
            raise ConfigError(f"{flag}: unknown, or lacks its value, as in --trainer.max_steps 100.")
        yield key[2:], text if equals else rest.pop()


def _change(key: str, text: str) -> dict[str, Any]:
    name, _, rest = key.partition(".")
    if rest:
        return {name: _change(rest, text)}
    if text[:1] + text[-1:] in ("[]", "{}"):
        return {name: parse(text, text)}
    return {name: None if text == "null" else Word(text)}
