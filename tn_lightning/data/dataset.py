"""The base class of all datasets, with its chaining verbs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from .._internal.arrays import as_tensor, is_numeric
from .._internal.splits import Fingerprint
from .awaiting import await_each
from .collate import collate
from .indices import Indices, check_indices
from .nests import map_leaves, rows, shaped_like
from .seeding import PLAIN, Read
from .verbs import Verbs

if TYPE_CHECKING:
    from torch.types import Device


class NoSuchMethod(AttributeError):
    """`exec` found no layer with the method."""


class Dataset(Verbs, torch.utils.data.Dataset):
    """Samples by index, from 0. A subclass writes `size` and `get`, and is then a torch dataset too.

    `get` may be `async def`; the requests of one batch are then all issued before any is awaited. A source
    that reads many samples faster than one at a time also overrides `get_batch`.

    Attributes:
        batched: Whether each sample is already a batch.
    """

    batched: bool = False

    _awaits: ClassVar[bool] = False
    _stack_height: int = 0  # layers above the source
    _lends_views: bool = False  # `get` gives views of the dataset's own memory
    _gathers_rows: bool = False  # samples are exactly the rows of a batch, which is the cheaper to read
    _in_random_order: bool = False  # the order of the samples is a random one

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._awaits = inspect.iscoroutinefunction(cls.get)
        nearest = next(vars(base) for base in cls.__mro__ if {"get", "_fetch_samples"} & vars(base).keys())
        if "_fetch_samples" not in nearest:
            # A subclass has changed `get`, which the fast paths that it inherits would pass by.
            for name in ("_fetch_samples", "_fetch_batch", "_narrowed_to", "_gathers_rows"):
                setattr(cls, name, getattr(Dataset, name))
        if cls.get_batch is not Dataset.get_batch:
            cls._narrowed_to = Dataset._narrowed_to  # type: ignore[method-assign]

    def size(self) -> int:
        """Give the number of samples."""
        raise NotImplementedError(f"{type(self).__name__} must define `size()` and `get(index)`.")

    def get(self, index: int) -> Any:
        """Give one sample. `dataset[index]` does the same, and checks the index first."""
        raise NotImplementedError(f"{type(self).__name__} must define `size()` and `get(index)`.")

    def get_batch(self, indices: Indices) -> Any:
        """Give the samples at `indices`, collated into one batch.

        Every wrapper passes the call down, so the source is asked once. An override receives the indices
        as an int64 array, and row k of its result must be the sample `get(indices[k])`.
        """
        return self._fetch_batch(check_indices(indices, self), PLAIN)

    def to(self, device: Device) -> Dataset:
        """Give the same stack with its in-memory tensors on a device, where batches are then gathered."""
        raise TypeError(
            f"{type(self).__name__} is not in memory, so it cannot be kept on {device}; read it into a "
            "TensorDataset first, as in `TensorDataset(dataset[:])`."
        )

    def split_fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint of each split behind the dataset, for a checkpoint to keep and compare."""
        from .fingerprints import fingerprints

        return fingerprints(self)

    def exec(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call the method `name` on the first layer of the stack that has it, from the top."""
        method = getattr(self, name, None)
        if callable(method):
            return method(*args, **kwargs)
        return self._pass_down(name, *args, **kwargs)

    def __len__(self) -> int:
        return self.size()

    def __getitem__(self, index: Any) -> Any:
        """Give a sample, or a batch for a slice or a sequence of indices."""
        size = self.size()
        if type(index) is not int:
            if isinstance(index, slice):
                return self.get_batch(np.arange(*index.indices(size)))
            if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
                return self.get_batch(index)
            if isinstance(index, str):
                raise TypeError(
                    f"{type(self).__name__}: samples have numbers, not names such as {index!r}. Take a part "
                    "from a split before wrapping it, and a field from a sample or from `dataset[:]`."
                )
            index = operator.index(index)
        if not -size <= index < size:
            raise IndexError(f"{type(self).__name__}: index {index} is outside its {size} samples.")
        return self._read_one(index if index >= 0 else index + size)

    def __getitems__(self, indices: Indices) -> list[Any]:
        """Give a list of samples; torch's DataLoader calls this once per batch."""
        return self._read_samples(check_indices(indices, self), PLAIN)

    def __iter__(self) -> Iterator[Any]:
        for index in range(self.size()):
            yield self._read_one(index)

    def __add__(self, other: Any) -> Any:
        return self.concat(other)

    def __repr__(self) -> str:
        details = ", ".join(
            [f"{self.size():,} {'batches' if self.batched else 'samples'}", *self._repr_details()]
        )
        children = self._layers_below()
        below = [f"  {line}" for child in children[:8] for line in repr(child).splitlines()]
        below += [f"  ... and {len(children) - 8} more"] * (len(children) > 8)
        return "\n".join([f"{type(self).__name__}({details})", *below])

    # Layers read one another through the next three methods, which honour what a subclass has overridden.

    def _read_one(self, index: int) -> Any:
        return await_each(self.get, [index], PLAIN, 0)[0] if self._awaits else self.get(index)

    def _read_batch(self, indices: np.ndarray, read: Read) -> Any:
        if getattr(self.get_batch, "__func__", None) is Dataset.get_batch:
            return self._fetch_batch(indices, read)
        return map_leaves(_as_batched, read.each(self._stack_height, self.get_batch, [indices])[0])

    def _read_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        if read.lazy or getattr(self.get_batch, "__func__", None) is Dataset.get_batch:
            return self._fetch_samples(indices, read)
        if "_type_example" not in vars(self):
            # Collating turns numbers and arrays into tensors; one sample shows what to turn them back into.
            self._type_example = self._fetch_samples(indices[:1], read.part(slice(1)))[0]
        return rows(shaped_like(self._type_example, self._read_batch(indices, read)), len(indices))

    # Built-in layers override the rest.

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        return collate(self._fetch_samples(indices, read))

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        if self._awaits:
            return await_each(self.get, indices.tolist(), read, self._stack_height)
        return read.each(self._stack_height, self.get, indices.tolist(), indices)

    def _narrowed_to(self, key: Any) -> Dataset:
        """Give a dataset whose samples have the field `key`, and as little else to read as possible."""
        return self

    def _layers_below(self) -> Sequence[Dataset]:
        return ()

    def _rewrap(self, change: Callable[[Dataset], Dataset]) -> Dataset:
        """Give a copy of this layer over the changed layers beneath; a source is not copied."""
        return self

    def _for_epoch(self, seed: int) -> Dataset:
        """Give the stack with what changes per epoch drawn again."""
        return self

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        raise NoSuchMethod(f"No layer of the dataset, down to {type(self).__name__}, has a method {name!r}.")

    def _repr_details(self) -> Sequence[str]:
        return ()


def _as_batched(field: Any) -> Any:
    """Give a field from a user's `get_batch` as collating would have."""
    return as_tensor(field) if isinstance(field, np.ndarray) and is_numeric(field) else field


def as_dataset(source: Any) -> Dataset:
    """Give a Dataset as it is, and wrap a list, a tensor, or any map-style torch or Hugging Face dataset."""
    if isinstance(source, Dataset):
        return source
    from .sources.torch_adapter import adapt

    return adapt(source)
