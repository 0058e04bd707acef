"""Progress bars for long work, shown on a terminal only."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

DELAY_SECONDS = 0.5


class _Bar(tqdm):
    monitor_interval = 0  # no watcher thread


def bar(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm | None:
    """Return a bar that appears once the work has taken a while, or None away from a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        return None
    return _Bar(items, desc=description, delay=DELAY_SECONDS, leave=False, unit=" samples", **options)


def progress(items: Iterable[T], description: str, **options: Any) -> Iterable[T]:
    """Walk the items under such a bar."""
    shown = bar(description, items, **options)
    return items if shown is None else shown
