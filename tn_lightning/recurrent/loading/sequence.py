"""One sample as a sequence, whose fields are sliced in time without being read whole."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._internal.arrays import MaskedError, as_array
from ...data.sources.table import is_frame

Path = tuple[str, ...]
"""Where a field stands in a chunk, as ("target",) or ("input", "words")."""

Form = dict[Path, tuple[tuple[int, ...], np.dtype]]
"""Each field's shape at one step, and its type in a chunk."""

Load = Callable[[list[int]], list["Sequence"]]

NO_PLACE_FOR_IT = (
    'which no chunk would hold. Put it into a mapping under "input" or "target", name it "mask" if it tells '
    "the steps to score, or remove it"
)

FIELDS = {"input", "target", "label", "mask"}


class Sequence:
    """A checked sample.

    Attributes:
        length: Its number of steps.
        steps: The fields that have a value at each step.
        label: The fields that have one value, which belongs to the last step.
        mask: Which steps to score, or None for all.
        others: For each of the sample's further fields, whether it has a number for each step.
    """

    __slots__ = ("index", "label", "length", "mask", "others", "steps")

    def __init__(self, sample: Any, index: int) -> None:
        self.index = index
        if not isinstance(sample, dict):
            sample = _as_mapping(sample)
        if "input" not in sample:
            raise self.error(
                f'has the keys {list(sample)}; it needs "input", and "target" or "label" to be scored'
            )
        if "target" in sample and "label" in sample:
            raise self.error('has both a "target" for each step and a "label" for the last; keep one')
        self.steps: dict[Path, Any] = {}
        self.label: dict[Path, Any] = {}
        try:
            _collect(sample["input"], ("input",), self.steps)
            if (target := sample.get("target")) is not None:
                _collect(target, ("target",), self.steps)
            elif (label := sample.get("label")) is not None:
                _collect(label, ("target",), self.label)
            self.mask = None if (mask := sample.get("mask")) is None else _array(mask)
        except MaskedError as error:
            raise self.error(
                'has masked entries; fill them, and leave their steps out of its "mask"'
            ) from error
        except (TypeError, ValueError, RuntimeError) as error:
            raise self.error(f"holds something other than numbers ({error}); encode it first") from error
        lengths = {field.shape[:1] for field in self.steps.values()}
        if self.mask is not None:
            lengths.add(self.mask.shape)
        if len(lengths) != 1 or () in lengths:
            timed = self.steps if self.mask is None else self.steps | {("mask",): self.mask}
            listed = ", ".join(f"{'.'.join(path)} {field.shape}" for path, field in timed.items())
            raise self.error(
                f"has the shapes {listed}, but time must be the first axis of each, and a mask's only one; "
                'one value for the whole sequence goes under "label"'
            )
        self.length: int = lengths.pop()[0]
        self.others: dict[str, bool] = {}
        if not FIELDS.issuperset(sample):
            self.others = {key: _has_steps(sample[key], self.length) for key in sample if key not in FIELDS}

    def error(self, complaint: str) -> ValueError:
        """Make an error that names this sequence."""
        return ValueError(f"SequenceDataModule: sequence {self.index} {complaint}.")

    def form(self) -> Form:
        """Describe the fields as a chunk holds them."""
        form = {path: _at_a_step(path, field.shape[1:], field.dtype) for path, field in self.steps.items()}
        for path, field in self.label.items():
            form[path] = _at_a_step(path, field.shape, field.dtype)
        return form

    def check(self, first: "Sequence", form: Form, length: int) -> None:
        """Refuse a sequence that has not the expected length, or not the `form` of the `first` sequence."""
        # A field of the whole sequence may happen to be as long as it is, but hardly in the first one too.
        if self.others and (
            lost := [key for key, steps in self.others.items() if steps and first.others.get(key, True)]
        ):
            raise self.error(f"has a value for each step in {lost}, {NO_PLACE_FOR_IT}")
        if self.length != length:
            raise self.error(
                f"has {self.length} steps, but {length} were planned; correct `lengths`, and keep random "
                "transforms from changing a sequence's length"
            )
        if (own := self.form()) != form:
            raise self.error(
                f"has {_describe(own)} at each step, but others have {_describe(form)}; make them alike"
            )


def measure(sample: Any, index: int) -> int:
    """Return a sample's length. The usual kind is spared the other checks, which come when it is loaded."""
    if type(sample) is dict:
        shape = getattr(sample.get("input"), "shape", None)
        if shape and ("target" not in sample or getattr(sample["target"], "shape", ())[:1] == shape[:1]):
            return shape[0]
    return Sequence(sample, index).length


def _has_steps(value: Any, length: int) -> bool:
    if isinstance(value, Mapping):
        return any(_has_steps(item, length) for item in value.values())
    try:
        return _array(value).shape[:1] == (length,)
    except (TypeError, ValueError, RuntimeError):  # A name, or the words as text.
        return False


def _as_mapping(sample: Any) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple) and len(sample) == 2:
        single = not isinstance(sample[1], Mapping) and np.ndim(sample[1]) == 0
        return {"input": sample[0], "label" if single else "target": sample[1]}
    return {"input": sample}


def _collect(value: Any, path: Path, fields: dict[Path, Any]) -> None:
    if type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in "biufc"):
        fields[path] = as_array(value)  # The usual kinds are spared all other checks.
    elif not isinstance(value, Mapping):
        fields[path] = _array(value)
    else:
        for key, item in value.items():
            _collect(item, (*path, key), fields)


def _array(value: Any) -> Any:
    """Return a NumPy view, or leave alone what is only read when sliced, as HDF5 and Zarr arrays are."""
    if isinstance(value, Tensor):
        return as_array(value)
    if is_frame(value):
        value = np.array(value)
    if not (hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)):
        return torch.as_tensor(value).numpy()
    if value.dtype.kind not in "biufc":
        raise TypeError(f"an array of {value.dtype}")
    return as_array(value) if isinstance(value, np.ndarray | np.generic) else value


@functools.lru_cache
def _at_a_step(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
    """Tokens and classes are often stored in few bits, but embeddings and criteria want int64."""
    tokens = dtype.kind in "iu" and (not shape or path[0] == "target")
    return shape, np.dtype(np.int64) if tokens else dtype.newbyteorder("=")


def _describe(form: Form) -> str:
    return ", ".join(f"{'.'.join(path)} {tuple(shape)} {dtype}" for path, (shape, dtype) in form.items())
