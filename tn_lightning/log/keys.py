"""Declared keys, and the watch for those that the Trainer never logs."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._internal.messages import suggest

# The Trainer adds these to other values; on their own they make no record.
POSITION = frozenset({"step", "epoch"})
_STAGES = frozenset({"train", "val", "test"})


class UndeclaredKeyError(KeyError, ValueError):
    """A key that the Log does not have."""

    __str__ = ValueError.__str__


class Keys:
    """Names in the order declared, where `*` stands for any text. None declares every name."""

    def __init__(self, names: Iterable[str] | None, owner: str) -> None:
        if isinstance(names, str):
            raise TypeError(f"{owner}: keys must be a list of names; write [{names!r}].")
        self.names = ("*",) if names is None else tuple(dict.fromkeys(names))
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"{owner}: keys must be strings, not {name!r}; views go in on_flush=[...].")
        starred = {name: re.escape(name).replace(r"\*", ".*") for name in self.names if "*" in name}
        self._patterns = {name: re.compile(pattern, re.DOTALL) for name, pattern in starred.items()}
        self._order = {name: position for position, name in enumerate(self.names)}
        self._declarations: dict[str, str | None] = {}

    def declaration(self, key: str) -> str | None:
        """Return the declared name that admits a key, if there is one."""
        if key not in self._declarations:
            self._declarations[key] = next(self.matches(key), None)
        return self._declarations[key]

    def matches(self, key: str) -> Iterator[str]:
        """Iterate over all the declared names that admit a key, its own name first."""
        if key in self._order:
            yield key
        if isinstance(key, str):
            yield from (name for name, pattern in self._patterns.items() if pattern.fullmatch(key))

    def require(self, key: str, owner: str) -> None:
        """Raise unless a key is declared."""
        if self.declaration(key) is None:
            raise UndeclaredKeyError(
                f"{owner}: {key!r} is not among the declared keys; {_suggest(key, self.names)} "
                "Add it to the Log's keys, or give none to take every key."
            )

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the step and the declared values, in the order declared."""
        order = {key: self._order[name] for key in values if (name := self.declaration(key)) is not None}
        if "step" in values:
            order["step"] = -1
        return {key: values[key] for key in sorted(order, key=order.__getitem__)}


class MissingKeys:
    """Warns, once each, of declared keys that stay empty while a Trainer logs others."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._awaited = dict.fromkeys(name for name in keys.names if name not in POSITION)
        self._seen: set[str] = set()
        self._stages_run: set[str] = set()
        self._first_epoch: float | None = None

    def note(self, values: Mapping[str, Any], stage: str | None = None) -> None:
        """Count these keys as arrived, and the stage that they come from as run."""
        if not self._awaited:
            return
        if stage is not None:
            self._stages_run.add(stage)
        for key in values.keys() - self._seen:
            self._seen.add(key)
            for name in self._keys.matches(key):
                self._awaited.pop(name, None)

    def epoch(self, epoch: float) -> None:
        """Look for typos as soon as a whole epoch has passed, and not only at the end of a long run."""
        if self._first_epoch is None:
            self._first_epoch = epoch
        elif epoch > self._first_epoch:
            self._first_epoch = float("inf")
            self.warn(typos_only=True)

    def warn(self, *, typos_only: bool) -> None:
        """Name the missing keys, but not those of a stage that has logged nothing, such as `test/loss`."""
        logged = sorted(self._seen - POSITION)
        stages = self._stages_run.union(*map(_stages, logged))
        ignored = [key for key in logged if self._keys.declaration(key) is None]
        missing = {name: _guess(name, ignored) for name in self._awaited if _stages(name) <= stages}
        missing = {name: guess for name, guess in missing.items() if guess or not typos_only}
        if missing and logged:
            self._awaited = dict.fromkeys(name for name in self._awaited if name not in missing)
            names = ", ".join(f"{name!r}{guess}" for name, guess in missing.items())
            warnings.warn(
                f"Log: nothing has been logged under {names}. The keys logged so far are {logged}; "
                "correct the Log's keys, or give none to take every key.",
                stacklevel=2,
            )


def _stages(key: str) -> frozenset[str]:
    return _STAGES.intersection(re.split(r"[\W_]", key))


def _suggest(key: str, candidates: Iterable[str]) -> str:
    return suggest(repr(key), map(repr, candidates))


def _guess(key: str, candidates: Iterable[str]) -> str:
    """Return a remark on the candidates that look like the key, or nothing if none does."""
    advice = _suggest(key, candidates)
    return f" ({advice})" if advice.endswith("?") else ""
