"""Which column of a table is what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .cells import kind_of
from .source import Source

_USUAL = {"time": "ds", "target": "y", "id": "unique_id"}
_KINDS: dict[str, list[tuple[str, ...]]] = {
    "time": [("date",), ("whole number",)],
    "target": [("number", "whole number")],
    "id": [("text",)],
}


@dataclass(frozen=True)
class Columns:
    """Columns' names by their roles. None stands for one that is yet to be found, or for no id.

    Attributes:
        covariates: Each one's role, by its name.
        categorical: The covariates that are labels. Once found, that includes all that hold text.
    """

    id: str | None = None
    time: str | None = None
    target: str | None = None
    covariates: dict[str, str] = field(default_factory=dict)
    categorical: list[str] = field(default_factory=list)

    @classmethod
    def given(
        cls, id: str | None, time: str | None, target: str | None, *lists: Sequence[str] | str
    ) -> "Columns":
        """Take the user's names; the lists are those of static, past, future and categorical covariates."""
        *by_role, categorical = ([each] if isinstance(each, str) else list(each) for each in lists)
        pairs = [
            (name, role)
            for role, names in zip(("static", "past", "future"), by_role, strict=True)
            for name in names
        ]
        _refuse_twice([name for name, _ in pairs])
        if stray := set(categorical) - dict(pairs).keys():
            raise ValueError(f"{min(stray)!r} is given as categorical, but not as static, past or future.")
        return cls(id, time, target, dict(pairs), categorical)

    def find(self, source: Source) -> "Columns":
        """Return all names as the table spells them, with those that its types leave in no doubt."""
        covariates = {_spelt(source, name, role): role for name, role in self.covariates.items()}
        found = {role: _spelt(source, name, role) for role in _USUAL if (name := getattr(self, role))}
        taken = [*found.values(), *covariates]
        _refuse_twice(taken)
        free = [name for name in source.columns if name not in taken]
        for role, usual in _USUAL.items():
            if role not in found and (names := [name for name in free if name.lower() == usual]):
                found[role] = free.pop(free.index(names[0]))
        kinds = {name: kind_of(source, name) for name in free} if len(found) < len(_USUAL) else {}
        # A column without a name is a frame's index, or stands under a title or in a file with no header.
        free = [
            name
            for name in free
            if not re.fullmatch(r"column\d+|[-+\d., ]+", name) or kinds.get(name) == "date"
        ]
        for role in (each for each in _USUAL if each not in found):
            fitting = ([name for name in free if kinds[name] in wanted] for wanted in _KINDS[role])
            names = next(filter(None, fitting), [])
            if role == "id" and len(names) > 1:
                names = [name for name in names if source.varies(name)]
            if len(names) == 1 and any(map(str.isalpha, names[0])):
                found[role] = free.pop(free.index(names[0]))
            elif role != "id":
                cure = _cure(source, role, names if len(names) > 1 else None)
                raise source.error(f"leaves in doubt which column is the {role}. {cure}")
        labels = {_spelt(source, name, "categorical") for name in self.categorical}
        categorical = [
            name for name in covariates if name in labels or kind_of(source, name) in ("text", "date")
        ]
        return Columns(found.get("id"), found["time"], found["target"], covariates, categorical)


def _refuse_twice(names: list[str]) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The column {twice[0]!r} is given twice; each has one role.")


def _spelt(source: Source, name: str, role: str) -> str:
    """Return the column of a name, in any letter case."""
    for column in source.columns:
        if column.casefold() == name.strip().casefold():
            return column
    raise source.error(f"has no column {name!r}. {_cure(source, role)}")


def _cure(source: Source, role: str, fitting: list[str] | None = None) -> str:
    header = " If that is not the header, add one, or give the number of lines above it as --data.skip."
    names = ", ".join(repr(name[:40]) for name in (fitting or list(source.columns))[:20])
    return f"Give --data.{role} one of {names}.{header * source.is_csv}"
