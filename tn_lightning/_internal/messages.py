"""Pieces of error messages."""

import difflib
import traceback
from collections.abc import Iterable

_MOST_LISTED = 20


def suggest(name: str, known: Iterable[str]) -> str:
    """Name what was probably meant, or else list what there is."""
    folded = {each.lower(): each for each in sorted(known)}
    if near := difflib.get_close_matches(name.lower(), folded):
        likeness = {each: difflib.SequenceMatcher(None, name.lower(), each).ratio() for each in near}
        best = [folded[each] for each in near if likeness[each] > likeness[near[0]] - 0.15]
        return f"did you mean {' or '.join(best)}?"
    listed = ", ".join(list(folded.values())[:_MOST_LISTED])
    more = f" and {len(folded) - _MOST_LISTED} more" if len(folded) > _MOST_LISTED else ""
    return f"choose from {listed}{more}." if folded else "there are none."


def modules_of(error: BaseException) -> list[str]:
    """List the modules that an error has passed through, innermost last.

    Pickling drops a traceback, so a worker process stores this list in the error as `worker_modules`.
    """
    here = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [*here, *getattr(error, "worker_modules", ())]
