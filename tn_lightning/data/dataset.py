"""The base class of all datasets: what a source writes, the read protocol, and the chaining verbs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch.types import Device
from torch.utils.data import Dataset as TorchDataset

from .. import data  # The wrappers derive from Dataset, so they are looked up when a verb is called.
from .._internal.arrays import as_tensor, is_numeric
from .._internal.splits import Fingerprint
from .awaiting import await_each
from .collate import Merge
from .copying import copy_sample
from .indices import Indices, check_indices
from .nests import map_fields, rows, shaped_like
from .request import ReadRequest

if TYPE_CHECKING:
    from .wrappers.batch import Perm, Policy
    from .wrappers.tracing import Order

VERBS = (
    *("shuffle", "split", "split_time", "transform", "filter", "sample", "balance", "concat", "batch"),
    "unchecked",
)
"""The methods that wrap a dataset in one more layer, and leave it unchanged."""


class NoSuchMethod(AttributeError):
    """`exec` found no layer with the method."""


class Dataset(TorchDataset):
    """Samples by index, from 0. A subclass writes `size` and `get`, and is then a torch dataset too.

    `get` may be `async def`; the requests of one batch are then all issued before any is awaited. A source
    that reads many samples faster than one at a time also overrides `get_batch`. A dataset that stands on
    another derives from `WrapperDataset`.

    Attributes:
        batched: Whether each sample is already a batch.

    Example:
        >>> class Squares(tnl.Dataset):
        ...     def size(self):
        ...         return 5
        ...
        ...     def get(self, index):
        ...         return index**2
        >>> list(Squares().filter(lambda square: square > 0).batch(3))
        [tensor([1, 4, 9]), tensor([16])]
    """

    batched: bool = False

    _height: int = 0  # the layers above the source, by which each has its own seeds
    _in_random_order: bool = False
    _awaits: ClassVar[bool] = False
    _has_newer_get: ClassVar[bool] = False  # The `read_request` that it inherits would pass its `get` by.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        nearest = next(vars(base) for base in cls.__mro__ if {"get", "read_request"} & vars(base).keys())
        cls._has_newer_get = "read_request" not in nearest
        cls._awaits = inspect.iscoroutinefunction(cls.get)

    def size(self) -> int:
        """Return the number of samples."""
        raise NotImplementedError(f"{type(self).__name__} must define `size()` and `get(index)`.")

    def get(self, index: int) -> Any:
        """Return one sample. `dataset[index]` does the same, and checks the index first."""
        if type(self).read_request is Dataset.read_request:
            raise NotImplementedError(f"{type(self).__name__} must define `size()` and `get(index)`.")
        index = index + self.size() if index < 0 else index
        return self.read_request(ReadRequest(np.array([index], np.int64), "views"))[0]

    def get_batch(self, indices: Indices) -> Any:
        """Return the samples at `indices`, collated into one batch.

        Every wrapper passes the call down, so the source is asked once. An override receives the indices
        as an int64 array, and row k of its result must be the sample `get(indices[k])`.
        """
        return self._answer_without_get_batch(ReadRequest(check_indices(indices, self)))

    def read_request(self, request: ReadRequest) -> Any:
        """Answer a request for samples. All reads of a stack pass through this method of each layer.

        By default it calls `get` for each index. An override asks the dataset beneath with
        `request.read(dataset)`, and runs code that may draw random numbers with `request.map` or
        `request.call`, which seed it.

        Args:
            request: The indices, the form of the answer, and the seeds.

        Returns:
            A batch or a list of samples, as `request.form` says. `request.deliver(samples)` makes either.
        """
        if self._awaits:
            return request.deliver(await_each(self.get, request, self._height))
        return request.deliver(request.map(self, self.get, request.indices.tolist()))

    def for_epoch(self, seed: int) -> Dataset:
        """Return the dataset as one training epoch reads it, with what changes per epoch drawn from `seed`.

        The result has the same length, and the dataset itself is unchanged.
        """
        return self

    def split_fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint of each split behind the dataset, for a checkpoint to keep and compare."""
        return data.fingerprints.of_splits(self)

    def to(self, device: Device) -> Dataset:
        """Return the same stack with its in-memory tensors on a device, where batches are then gathered."""
        raise TypeError(
            f"{type(self).__name__} is not in memory, so it cannot be kept on {device}; read it into a "
            "TensorDataset first, as in `TensorDataset(dataset[:])`."
        )

    def exec(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call the method `name` on the first layer of the stack that has it, from the top."""
        method = getattr(self, name, None)
        return method(*args, **kwargs) if callable(method) else self._pass_down(name, *args, **kwargs)

    def shuffle(
        self, seed: int | None = None, *, size: int | None = None, replacement: bool = False
    ) -> data.ShuffleDataset:
        """Put the samples, or `size` of them, in a random order. See `ShuffleDataset`."""
        return data.ShuffleDataset(self, size, replacement, seed=seed)

    def split(
        self, partitions: Mapping[str, float], *, groups: Any = None, order: Order | None = None
    ) -> data.SplitDataset:
        """Cut the dataset into named parts, by counts or fractions. See `SplitDataset`."""
        return data.SplitDataset(self, partitions, groups=groups, order=order)

    def split_time(self, partitions: Mapping[str, float], warmup: int = 0) -> dict[str, data.PeriodDataset]:
        """Cut each series into named periods, with `warmup` unscored steps in front. See `PeriodDataset`."""
        return {name: data.PeriodDataset(self, partitions, name, warmup=warmup) for name in partitions}

    def transform(
        self,
        fn: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]],
        key: Any = None,
        *,
        batched: bool = False,
        random: bool = False,
    ) -> data.TransformDataset:
        """Apply a function to each sample, or to its field `key`. See `TransformDataset`."""
        return data.TransformDataset(self, fn, key, batched=batched, random=random)

    def filter(
        self, fn: Callable[[Any], Any], key: Any = None, *, batched: bool = False
    ) -> data.FilterDataset:
        """Keep the samples for which `fn` is true. See `FilterDataset`."""
        return data.FilterDataset(self, fn, key, batched=batched)

    def sample(
        self, sampler: Callable[[Any, int], int] | Any, size: int | None = None, *, seed: int | None = None
    ) -> data.ResampleDataset:
        """Make sample i the one at `sampler(dataset, i)`. See `ResampleDataset`."""
        return data.ResampleDataset(self, sampler, size, seed=seed)

    def balance(
        self,
        key: Any = None,
        distribution: Any = None,
        *,
        labels: Any = None,
        weights: Any = None,
        size: int | None = None,
        order: Order | None = None,
        seed: int | None = None,
    ) -> data.BalanceDataset:
        """Draw the classes equally often, or by a distribution. See `BalanceDataset`."""
        return data.BalanceDataset(
            self, key, distribution, labels=labels, weights=weights, size=size, order=order, seed=seed
        )

    def concat(self, *others: Any, other: Any = None) -> data.ConcatDataset:
        """Put another dataset, or several, or a list of them, after this one. See `ConcatDataset`."""
        added: list[Any] = []
        for given in others if other is None else (*others, other):
            listed = isinstance(given, list | tuple) and all(isinstance(each, TorchDataset) for each in given)
            added += given if listed else [given]
        if type(self) is data.ConcatDataset:  # A chain of calls makes one layer, not one for each dataset.
            return self._extended(added)
        return data.ConcatDataset([self, *added])

    def batch(
        self,
        size: int,
        policy: Policy = "include-last",
        *,
        perm: Perm | None = None,
        merge: Merge | Mapping[Any, Merge] | None = None,
        filter: Callable[[Any], Any] | None = None,
    ) -> data.BatchDataset:
        """Make each sample a batch of `size` samples. See `BatchDataset`."""
        return data.BatchDataset(self, size, perm=perm, merge=merge, policy=policy, filter=filter)

    def unchecked(self) -> Dataset:
        """Return the same samples without their splits' fingerprints, so that any checkpoint takes them.

        It is for a part of data that the model has never seen, which a checkpoint cannot tell from its own
        data after a change.
        """
        return data.fingerprints.Unchecked(self)

    def __len__(self) -> int:
        return self.size()

    def __getitem__(self, index: Any) -> Any:
        """Return a sample, or a batch for a slice or a sequence of indices."""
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
        if self._awaits:
            return ReadRequest(np.array([index % size]), "views").read(self)[0]
        return self.get(index % size)

    def __getitems__(self, indices: Indices) -> list[Any]:
        """Return a list of samples; torch's DataLoader calls this once per batch."""
        return ReadRequest(check_indices(indices, self), "samples").read(self)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.size()))

    def __add__(self, other: Any) -> Any:
        return self.concat(other)

    def __repr__(self) -> str:
        details = [f"{self.size():,} {'batches' if self.batched else 'samples'}", *self._repr_details()]
        children = self._children()
        below = [f"  {line}" for child in children[:8] for line in repr(child).splitlines()]
        below += [f"  ... and {len(children) - 8} more"] * (len(children) > 8)
        return "\n".join([f"{type(self).__name__}({', '.join(details)})", *below])

    def _answer(self, request: ReadRequest) -> Any:
        """Answer a request, through a subclass's `get_batch` unless only views are wanted."""
        if request.form == "views" or not self._has_own_get_batch():
            return self._answer_without_get_batch(request)
        batch = map_fields(_as_collated, copy_sample(request.call(self, self.get_batch, request.indices)))
        if request.form == "batch":
            return batch
        if "_example" not in vars(self):
            # Collating turns numbers and arrays into tensors; one sample shows what to turn them back into.
            self._example = self._answer_without_get_batch(request.part(slice(1)))[0]
        return rows(shaped_like(self._example, batch), len(request.indices))

    def _answer_without_get_batch(self, request: ReadRequest) -> Any:
        return Dataset.read_request(self, request) if self._has_newer_get else self.read_request(request)

    def _has_own_get_batch(self) -> bool:
        return getattr(self.get_batch, "__func__", None) is not Dataset.get_batch

    # The library's own sources and wrappers override the rest.

    def _children(self) -> Sequence[Dataset]:
        return ()

    def _rewrap(self, change: Callable[[Dataset], Dataset]) -> Dataset:
        """Return a copy of this layer over the changed layers beneath; a source is not copied."""
        return self

    def _narrowed_to(self, key: Any) -> Dataset:
        """Return a dataset whose samples have the field `key`, and as little else to read as possible."""
        return self

    def _raw_reader(self) -> Callable[[int], Any] | None:
        """Return a function from an index to what a source stores for it, if no user's code need run."""
        return None

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        raise NoSuchMethod(f"No layer of the dataset, down to {type(self).__name__}, has a method {name!r}.")

    def _repr_details(self) -> Sequence[str]:
        return ()


def _as_collated(field: Any) -> Any:
    return as_tensor(field) if isinstance(field, np.ndarray) and is_numeric(field) else field


def narrowed(dataset: Dataset, key: Any) -> Dataset:
    """Return a dataset that reads little but the field `key`. A subclass's own code may need the others."""
    return dataset if dataset._has_newer_get or dataset._has_own_get_batch() else dataset._narrowed_to(key)


def as_dataset(source: Any) -> Dataset:
    """Return a Dataset as it is, and wrap anything else that has samples by index.

    Args:
        source: A list, a tensor or array, a data frame or series, or a map-style torch or Hugging Face
            dataset.

    Example:
        >>> tnl.data.as_dataset(torch.utils.data.TensorDataset(torch.arange(4))).batch(2)[1]
        (tensor([2, 3]),)
    """
    return source if isinstance(source, Dataset) else data.torch_adapter.adapt(source)
