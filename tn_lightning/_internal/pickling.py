"""Send closures, tensors and memory maps to other processes.

One pickler does it, inside whichever pickle is being written. It is cloudpickle's, which takes lambdas and
local classes. What must keep its identity, or has a way of its own to travel, it leaves to the outer pickle.
"""

import contextlib
import copy
import io
import pickle
import sys
from types import FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from .arrays import SMALL_BYTES, raw_bytes
from .files import Location, locate

T = TypeVar("T")


class Pickled(Generic[T]):
    """A value that is pickled at once, closures included, and unpickled by `load`.

    A large tensor travels in shared memory, and a large memory map as its position in its file.

    Args:
        value: What to send.
        keep: Classes whose instances are left to the outer pickle, which preserves their identity.
    """

    def __init__(self, value: T, keep: tuple[type, ...] = ()) -> None:
        stream = io.BytesIO()
        pickler = _Pickler(stream, keep)
        pickler.dump(value)
        self.data, self.shared, self.has_closure = stream.getvalue(), pickler.shared, pickler.has_closure

    def load(self) -> T:
        """Return the value."""
        return _Unpickler(io.BytesIO(self.data), self.shared).load()


class ByValue:
    """Stands for a value in a `__getstate__`, and unpickles as that value, closures included.

    A closure still refers to the network that is trained, and not to a copy of it. The same holds for
    tensors, Trainers, data modules and loggers.
    """

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled.load, (self._pickle(),)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(self.value, memo)

    def _pickle(self) -> Pickled:
        keep: tuple[type, ...] = (nn.Module, Tensor)
        if lightning := sys.modules.get("lightning.pytorch"):  # Datasets do without Lightning.
            keep += (lightning.Trainer, lightning.LightningDataModule, lightning.loggers.Logger)
        return Pickled(self.value, keep)


def sends_closures(kind: type[T]) -> type[T]:
    """Let the lambdas and closures among a class's attributes be pickled, as spawned workers need."""
    inherited = kind.__getstate__

    def get_state(self: T) -> object:
        return _with_closures(inherited(self))

    def shallow_copy(self: T) -> T:  # `copy.copy` would take the state above for the attributes.
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    kind.__getstate__, kind.__copy__ = get_state, shallow_copy  # type: ignore[assignment, attr-defined]
    return kind


def _with_closures(value: object) -> object:
    if type(value) is dict:
        return {key: _with_closures(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_with_closures, value))
    return _ByValueIfClosure(value) if callable(value) else value


class _ByValueIfClosure(ByValue):
    """A script's plain functions travel by name, as they may use globals that cannot be pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.suppress(Exception):  # Other faults are for the outer pickle to solve or report.
            if (pickled := self._pickle()).has_closure:
                return Pickled.load, (pickled,)
        return _same, (self.value,)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, keep: tuple[type, ...]) -> None:
        super().__init__(stream)
        self.keep = keep
        self.shared: list[object] = []
        self.has_closure = False

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, self.keep) or type(value).__module__.startswith("multiprocessing."):
            return self._share(value)
        if (
            type(value) is Tensor
            and value.is_cpu
            and value.layout is torch.strided
            and not value.requires_grad
        ):
            # torch shares a tensor at the cost of a file and a connection; a small one is faster to copy.
            if value.nbytes <= SMALL_BYTES:
                return _from_bytes, (raw_bytes(value), value.dtype, tuple(value.shape))
            return self._share(_without_base(value))
        if isinstance(value, np.ndarray) and value.nbytes > SMALL_BYTES and (location := locate(value)):
            return Location.open, (location,)
        if isinstance(value, ByValue):
            return _same, (value.value,)
        if isinstance(value, FunctionType | type) and "<" in value.__qualname__:  # <lambda> or <locals>
            self.has_closure = True
        return super().reducer_override(value)

    def _share(self, value: object) -> tuple[Any, ...]:
        self.shared.append(value)
        return _shared, (len(self.shared) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, shared: list[object]) -> None:
        super().__init__(stream)
        self.shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is _shared else found


def _shared(number: int) -> object:
    """Stand for a look-up in `Pickled.shared`. A `persistent_id` would cost a call for every number."""
    raise pickle.UnpicklingError(f"Shared object {number} can be had only through `Pickled.load`.")


def _same(value: T) -> T:
    return value


def _without_base(tensor: Tensor) -> Tensor:
    """Copy a view, since sharing it would move all that it is a view of."""
    storage = tensor.untyped_storage()
    if tensor.is_shared() or (storage.nbytes() <= tensor.nbytes and storage.resizable()):
        return tensor
    return torch.empty_like(tensor, memory_format=torch.contiguous_format).share_memory_().copy_(tensor)


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
