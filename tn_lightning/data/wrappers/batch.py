"""Wrappers whose samples are batches."""

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from ..._internal.rng import derive_seed
from ..._internal.signatures import signature
from ..collate import Merge, collate
from ..copying import copy_objects
from ..dataset import Dataset, as_dataset
from ..indices import Indices, check_count
from ..request import ReadRequest
from ..transforms import is_pad
from .base import WrapperDataset
from .filter import FilterDataset
from .sampling import ResampleDataset, ShuffleDataset
from .tracing import is_stored

Policy = Literal["include-last", "skip-last", "divisible-only"]
Perm = Callable[[int], int] | Callable[[int, int], int] | Indices


def permuted(dataset: Dataset, perm: Perm, seed: int | None = None) -> ResampleDataset:
    """Reorder a dataset by indices, by a function of the index, or by one of the index and the size."""
    if not callable(perm):
        return ResampleDataset(dataset, perm)
    fn: Callable[..., int] = perm
    try:
        signature(fn).bind(0)
    except TypeError:
        return ResampleDataset(dataset, lambda below, index: fn(index, len(below)), seed=seed)
    except ValueError:  # a built-in without a signature
        pass
    return ResampleDataset(dataset, lambda _, index: fn(index), seed=seed)


class BatchDataset(WrapperDataset):
    """Sample i is the i-th batch of a dataset.

    Over a shuffled dataset, a data module deals the samples into new batches for each training epoch.
    Otherwise it keeps the batches, which may have been sorted by length, and shuffles only their order.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples per batch.
        perm: The order in which to take the samples: indices, or a function of the index, or of the index
            and the size.
        merge: Joins the list of one field's values, as `transforms.pad()` does; or a mapping from some
            fields to such functions. By default they are stacked.
        policy: What to do with a last, smaller batch: `"include-last"`, `"skip-last"`, or
            `"divisible-only"`, under which there must be none.
        filter: Keeps the samples for which it is true. They are found first, so batches stay full.

    Example:
        >>> words = tnl.TableDataset([[1, 2, 3], [4], [5, 6]])
        >>> words.batch(2, merge=tnl.transforms.pad())[0]
        tensor([[1, 2, 3],
                [4, 0, 0]])
    """

    batched = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        perm: Perm | None = None,
        merge: Merge | Mapping[Any, Merge] | None = None,
        policy: Policy = "include-last",
        filter: Callable[[Any], Any] | None = None,
    ) -> None:
        name = type(self).__name__
        if policy not in typing.get_args(Policy):
            raise ValueError(f"{name}: `policy` must be one of {typing.get_args(Policy)}; got {policy!r}.")
        self.batch_size = check_count(name, "batch_size", batch_size, least=1)
        self.merge, self.policy = merge, policy
        dataset = as_dataset(dataset)
        dataset = dataset if perm is None else permuted(dataset, perm)
        super().__init__(dataset if filter is None else FilterDataset(dataset, filter))
        self.size()

    def size(self) -> int:
        full, rest = divmod(self._below.size(), self.batch_size)
        if rest and self.policy == "divisible-only":
            raise ValueError(
                f"{type(self).__name__}: {self._below.size()} samples do not divide into batches of "
                f'{self.batch_size}; change the size, or use the policy "include-last" or "skip-last".'
            )
        return full + (rest > 0 and self.policy == "include-last")

    def map_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the indices of all the samples in these batches."""
        members = (indices[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
        return members[members < self._below.size()]

    def read_request(self, request: ReadRequest) -> Any:
        batches = [copy_objects(self._read_batch(request, row)) for row in range(len(request.indices))]
        return request.deliver(batches, copy=False)

    def for_epoch(self, seed: int) -> Self:
        def deal(below: Dataset) -> Dataset:
            below = below.for_epoch(seed)
            return (
                ShuffleDataset(below, seed=derive_seed(seed, "batches")) if below._in_random_order else below
            )

        return self._rewrap(deal)

    def _wrap(self, dataset: Dataset) -> None:
        super()._wrap(dataset)
        # Padding copies the samples anyway, so those that lie ready need no copy before it.
        self._pads_stored_samples = is_pad(self.merge) and is_stored(dataset)

    def _read_batch(self, request: ReadRequest, row: int) -> Any:
        start = request.indices.item(row) * self.batch_size
        indices = np.arange(start, min(start + self.batch_size, self._below.size()))
        # A sample's position in the epoch follows from that of its batch.
        first = request.positions.item(row) * self.batch_size if request.seeding else 0
        members = ReadRequest(indices, "batch", request.seeding, np.arange(first, first + len(indices)))
        if self.merge is None:
            return members.read(self._below)
        samples = members.as_form("views" if self._pads_stored_samples else "samples").read(self._below)
        if is_pad(self.merge):
            return collate(samples, self.merge)
        return members.call(self, lambda found: collate(found, self.merge), samples)

    def _repr_details(self) -> Sequence[str]:
        return (f"batch_size={self.batch_size}", self.policy)


class CoroutineBatchDataset(BatchDataset):
    """A BatchDataset over a source whose `get` is `async def`.

    All requests of a batch are issued before any is awaited, through whatever wrappers lie between. If one
    fails, the others are cancelled. The arguments are those of `BatchDataset`.

    Example:
        >>> class Remote(tnl.Dataset):
        ...     def size(self):
        ...         return 4
        ...
        ...     async def get(self, index):
        ...         return 10 * index
        >>> tnl.CoroutineBatchDataset(Remote(), 2)[1]
        tensor([20, 30])
    """
