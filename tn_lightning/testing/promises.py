"""What the checks share: naming a promise, comparing nested values, and leaving no trace."""

import contextlib
import dataclasses
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._internal import rng
from ..runs.console import LIGHTNING_LOGGERS, hush_lightning

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextlib.contextmanager
def promise(text: str) -> Iterator[None]:
    """Turn any error inside into an AssertionError that states what was promised."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"{text}, but: {cause}") from error


def require(condition: Any, otherwise: str) -> None:
    """Assert, also under `python -O`."""
    if not condition:
        raise AssertionError(otherwise)


def same(got: Any, wanted: Any, *, exact: bool = True, where: str = "the value") -> None:
    """Compare nests of tensors, arrays and plain values, bit for bit or to float32's rounding."""
    if dataclasses.is_dataclass(wanted) and type(got) is type(wanted):
        got, wanted = vars(got), vars(wanted)
    if isinstance(wanted, Mapping):
        keys = list(got) if isinstance(got, Mapping) else type(got).__name__
        require(set(keys) == set(wanted), f"{where} has the keys {keys}, not {list(wanted)}")
        for key in wanted:
            same(got[key], wanted[key], exact=exact, where=f"{where}[{key!r}]")
    elif isinstance(wanted, list | tuple) and isinstance(got, list | tuple):
        require(len(got) == len(wanted), f"{where} has {len(got)} items, not {len(wanted)}")
        for number, pair in enumerate(zip(got, wanted, strict=True)):
            same(*pair, exact=exact, where=f"{where}[{number}]")
    elif _is_numeric(wanted) and _is_numeric(got):
        got, wanted = (
            each if torch.is_tensor(each) else torch.tensor(np.array(each)) for each in (got, wanted)
        )
        rtol, atol = (0, 0) if exact or not wanted.is_floating_point() else (1e-4, 1e-5)
        try:
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            raise AssertionError(f"{where} differs. {' '.join(str(error).split())}") from None
    else:
        require(np.all(got == wanted), f"{where} is {got!r:.80}, not {wanted!r:.80}")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor | float)


@contextlib.contextmanager
def sandbox() -> Iterator[Path]:
    """Give an empty folder, seed the generators and quieten Lightning; afterwards, undo all that."""
    cpu = torch.device("cpu")
    states = rng.capture(cpu)
    levels = {name: logging.getLogger(name).level for name in LIGHTNING_LOGGERS}
    variables = {name: os.environ.pop(name) for name in _SEED_VARIABLES if name in os.environ}
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            hush_lightning()
            for message in ("GPU available but not used", ".* does not have many workers"):
                warnings.filterwarnings("ignore", message)
            rng.seed(0)
            yield Path(folder)
    finally:
        rng.restore(states, cpu)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        for name in _SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)
