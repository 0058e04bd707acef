"""Send closures, tensors and memory maps to other processes."""

import contextlib
import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from .arrays import ARRAYS, SMALL_BYTES, raw_bytes
from .files import Location, locate


class ByValue:
    """Stands for a value in a `__getstate__`, and unpickles as that value, closures included.

    Modules, tensors and loggers that a closure refers to are left to the enclosing pickle, so that it
    still refers to the network that is trained and not to a copy of it. A memory map is mapped again.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(self.value)
        return _load, (file.getvalue(), pickler.shared)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and (location := locate(value)):
            return Location.open, (location,)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        from lightning.pytorch import LightningDataModule, Trainer
        from lightning.pytorch.loggers import Logger

        if not isinstance(value, nn.Module | Tensor | Trainer | LightningDataModule | Logger):
            return None
        self.shared.append(value)
        return len(self.shared) - 1


def _load(data: bytes, shared: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    return Unpickler(io.BytesIO(data)).load()


class Parcel:
    """A value pickled by cloudpickle, apart from its large tensors, which travel in shared memory.

    torch shares every tensor, at the cost of a file and a socket connection each; for an ordinary batch,
    copying the bytes is several times faster. A large memory map travels as its place in its file.
    """

    def __init__(self, value: Any) -> None:
        stream = io.BytesIO()
        packer = _Packer(stream, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Tensor] = []
        packer.shared = self.shared
        packer.dump(value)
        self.pickled = stream.getvalue()

    def open(self) -> Any:
        """Give the value."""
        return _Unpacker(io.BytesIO(self.pickled), self.shared).load()


class _Packer(cloudpickle.Pickler):
    shared: list[Tensor]

    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is Tensor
            and value.is_cpu
            and value.layout is torch.strided
            and not value.requires_grad
        ):
            if value.nbytes <= SMALL_BYTES:
                return _from_bytes, (raw_bytes(value), value.dtype, tuple(value.shape))
            # Sharing a view would move all that it is a view of.
            whole = value.untyped_storage().nbytes() <= value.nbytes and value.untyped_storage().resizable()
            self.shared.append(value if whole or value.is_shared() else _shared_copy(value))
            return _shared, (len(self.shared) - 1,)
        if isinstance(value, np.ndarray) and value.nbytes > SMALL_BYTES and (location := locate(value)):
            return Location.open, (location,)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, shared: list[Tensor]) -> None:
        super().__init__(stream)
        self.shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is _shared else found


def _shared(number: int) -> Tensor:
    """Stand in a pickle for the lookup of a shared tensor, which `_Unpacker` puts in its place."""
    raise pickle.UnpicklingError(f"Shared tensor {number} can be had only through `Parcel.open`.")


def _shared_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format).share_memory_().copy_(tensor)


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


D = TypeVar("D")


def sends_closures(kind: type[D]) -> type[D]:
    """Let a dataset class's lambdas and closures reach the workers that torch's own DataLoader spawns."""
    ForkingPickler.register(kind, _reduce_dataset)
    return kind


def _reduce_dataset(dataset: Any) -> tuple[Any, ...]:
    return object.__new__, (type(dataset),), _sendable(vars(dataset))


def _sendable(value: Any) -> Any:
    """Put the functions that pickle refuses into parcels. All else stays in the enclosing pickle."""
    if type(value) is dict:
        return {key: _sendable(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_sendable, value))
    return _Opened(value) if callable(value) and _ClosureFinder().finds_one(value) else value


class _ClosureFinder(pickle.Pickler):
    """Walks a value as pickle does, to see whether it holds a lambda, or a local function or class."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found = False

    def finds_one(self, value: Any) -> bool:
        with contextlib.suppress(Exception):  # Other faults are for the enclosing pickle to solve or report.
            self.dump(value)
        return self.found

    def persistent_id(self, value: Any) -> int | None:
        self.found |= isinstance(value, FunctionType | type) and "<" in value.__qualname__
        return 0 if self.found or isinstance(value, ARRAYS) else None


class _Opened:
    """Unpickles as the value itself, having travelled in a parcel."""

    def __init__(self, value: Any) -> None:
        self.parcel = Parcel(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel.open, (self.parcel,)
