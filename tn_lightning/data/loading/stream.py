"""A user's iterator or DataLoader: opening it for an epoch, and reading and setting its state."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..._internal import dataloaders
from ..._internal.rng import seeded
from ..._internal.tree import children, map_leaves
from .epoch import Epoch
from .iterator import DatasetIterator

_NUMPY = "numpy.ndarray"


class Stream:
    """An iterable whose state can be read and set: by its own methods, or as a DataLoader's generators.

    Attributes:
        stateful: Whether it has `state_dict` and `load_state_dict`.
        batched: Whether each item is taken for a batch.
        reader: Stands for the Cursor that has read last.
    """

    def __init__(self, given: Any) -> None:
        self.given = given
        self.stateful = hasattr(given, "state_dict") and hasattr(given, "load_state_dict")
        self.batched = (
            given.batched if isinstance(given, DatasetIterator) else not isinstance(given, IterableDataset)
        )
        self.reader: object = None
        self._samplers, self._generators = dataloaders.samplers(given), dataloaders.generators(given)

    @property
    def has_distributed_sampler(self) -> bool:
        """Whether it is known to give each process its own share."""
        return any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in self._samplers)

    @cached_property
    def has_known_order(self) -> bool:
        """Whether its order is known to follow from the seed and the state, whatever its samples draw."""
        return dataloaders.has_known_order(self.given) or isinstance(self.given, DatasetIterator)

    def size(self) -> int | None:
        """Return the number of items, if it tells."""
        try:
            return len(self._for_a_pass())
        except (TypeError, NotImplementedError):
            return None

    @cached_property
    def initial_state(self) -> Any:
        """The state from before the first pass."""
        with seeded(0):
            return self.state()

    def state(self) -> Any:
        """Return a copy of the state."""
        if self.stateful:
            return copy.deepcopy(self.given.state_dict())
        return [each.get_state() for each in self._generators]

    def restore(self, state: Any) -> None:
        """Put back what `state` returned."""
        if self.stateful:
            self.given.load_state_dict(copy.deepcopy(state))
            return
        for generator, saved in zip(self._generators, state, strict=False):
            generator.set_state(saved)

    def open(self, epoch: Epoch) -> Iterator[Any]:
        """Begin to iterate, from the present state."""
        if isinstance(self.given, DatasetIterator):
            return self.given.iter_epoch(epoch.number, epoch.seed)
        for each in (self.given, getattr(self.given, "dataset", None), *self._samplers):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch.number)
        return iter(self._for_a_pass())

    def _for_a_pass(self) -> Any:
        if self.stateful or not isinstance(self.given, DataLoader):
            return self.given
        # Persistent workers would carry their random state from pass to pass, so each pass has a copy.
        loader = copy.copy(self.given)
        if (
            type(batches := loader.batch_sampler) is BatchSampler
            and type(batches.sampler) is DistributedSampler
        ):
            dataloaders.unpad(sampler := copy.copy(batches.sampler))  # Fillers even out the processes.
            vars(loader)["batch_sampler"] = BatchSampler(sampler, batches.batch_size, batches.drop_last)
        return loader


def pack_state(state: Any) -> Any:
    """Return a state with primitives for its NumPy values, which a checkpoint cannot hold."""

    def pack(leaf: Any) -> Any:
        return (_NUMPY, leaf.tolist(), leaf.dtype.str) if isinstance(leaf, np.ndarray | np.generic) else leaf

    return map_leaves(pack, state)


def unpack_state(state: Any) -> Any:
    """Undo `pack_state`."""

    def packed(value: Any) -> bool:
        return type(value) is tuple and len(value) == 3 and isinstance(value[0], str) and value[0] == _NUMPY

    def unpack(leaf: Any) -> Any:
        return np.array(*leaf[1:])[()] if packed(leaf) else leaf

    return map_leaves(unpack, state, lambda value: None if packed(value) else children(value))
