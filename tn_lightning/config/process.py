"""What a config sets in the process, each for the length of a block."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextlib.contextmanager
def importable(folders: Iterable[str]) -> Iterator[None]:
    """Put folders on `sys.path`: last, so as to hide no installed module."""
    added = [each for each in dict.fromkeys(map(os.path.abspath, folders)) if each not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in added]


@contextlib.contextmanager
def seed_variables(seed: int) -> Iterator[None]:
    """Set the environment as `seed_everything(seed, workers=True)` does."""
    before = {name: os.environ[name] for name in _SEED_VARIABLES if name in os.environ}
    os.environ.update(zip(_SEED_VARIABLES, (str(seed), "1"), strict=True))
    try:
        yield
    finally:
        for name in _SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)
