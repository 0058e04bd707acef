"""What the checks share: naming a promise, comparing nested values, and leaving no trace."""

import contextlib
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch

from .._internal.rng import seeded
from .._internal.tree import leaves
from ..config.process import seed_variables
from ..runs.console import quiet

T = TypeVar("T")


@contextlib.contextmanager
def promise(text: str) -> Iterator[None]:
    """Turn any error inside into an AssertionError that states what was promised."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"{text}, but: {cause}") from error


def require(condition: object, otherwise: str) -> None:
    """Assert, also under `python -O`."""
    if not condition:
        raise AssertionError(otherwise)


def same(got: object, wanted: object, *, exact: bool = True, where: str = "the value") -> None:
    """Compare nests of tensors, arrays and plain values, bit for bit or to float32's rounding."""
    ours, theirs = dict(leaves(got)), dict(leaves(wanted))
    for path in theirs | ours:
        at = where + "".join(f"[{key!r}]" for key in path)
        require(path in ours, f"{at} is missing")
        require(path in theirs, f"{at} should not be there")
        _same_leaf(ours[path], theirs[path], exact, at)


def _same_leaf(got: Any, wanted: Any, exact: bool, where: str) -> None:
    if not (_is_numeric(wanted) and _is_numeric(got)):
        require(np.all(got == wanted), f"{where} is {got!r:.80}, not {wanted!r:.80}")
        return
    got, wanted = (each if torch.is_tensor(each) else torch.tensor(np.array(each)) for each in (got, wanted))
    rtol, atol = (0, 0) if exact or not wanted.is_floating_point() else (1e-4, 1e-5)
    try:
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        raise AssertionError(f"{where} differs. {' '.join(str(error).split())}") from None


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor | float)


def pickled(value: T) -> T:
    """Return a copy made as one is that reaches a spawned process."""
    return pickle.loads(cloudpickle.dumps(value))


@contextlib.contextmanager
def sandbox() -> Iterator[Path]:
    """Yield an empty folder, with the generators seeded and Lightning quiet for the length of a check."""
    with tempfile.TemporaryDirectory() as folder, quiet(), seed_variables(0), seeded(0):
        warnings.filterwarnings("ignore", "GPU available but not used|.* does not have many workers")
        yield Path(folder)
