"""The request that travels down a stack of datasets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .collate import collate
from .copying import copy_sample
from .seeding import Seeding

if TYPE_CHECKING:
    from .dataset import Dataset

Form = Literal["batch", "samples", "views"]


class ReadRequest(NamedTuple):
    """Which samples are wanted of a dataset, and in which form. See `Dataset.read_request`.

    Attributes:
        indices: The samples' indices, as an int64 array. They are in range.
        form: `"batch"` for one collated batch and `"samples"` for a list of samples, both of which the
            caller may edit; `"views"` for a list whose arrays may be unread views of the source's.
        seeding: The seeds of the epoch. Without them, users' code draws from the generators as they are.
        positions: Each sample's position in the epoch, if there is `seeding`.

    Example:
        >>> import numpy as np
        >>> request = tnl.data.ReadRequest(np.array([2, 0]), "batch")
        >>> request.read(tnl.TableDataset([10, 11, 12]))
        tensor([12, 10])
    """

    indices: np.ndarray
    form: Form = "batch"
    seeding: Seeding | None = None
    positions: np.ndarray = np.empty(0, np.int64)

    def read(self, dataset: Dataset) -> Any:
        """Return a dataset's answer, for which its own `get` or `get_batch` is used if it has one."""
        return dataset._answer(self)

    def at(self, indices: np.ndarray) -> ReadRequest:
        """Return the request for as many other indices, such as those of the same samples one layer down."""
        return ReadRequest(indices, self.form, self.seeding, self.positions)

    def part(self, which: np.ndarray | slice) -> ReadRequest:
        """Return the request for some of the samples."""
        positions = self.positions[which] if self.seeding else self.positions
        return ReadRequest(self.indices[which], self.form, self.seeding, positions)

    def as_form(self, form: Form) -> ReadRequest:
        """Return the request for the same samples in another form."""
        return ReadRequest(self.indices, form, self.seeding, self.positions)

    def map(self, layer: Dataset, fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Call a function on one item for each sample, with the generators seeded for that sample.

        Args:
            layer: The dataset that makes the calls. Each layer of a stack has its own seeds.
            fn: The function. Its errors get a note with the sample's index.
            items: One for each index.

        Returns:
            The function's results.
        """
        results: list[Any] = []
        try:
            if self.seeding is None:
                for item in items:
                    results.append(fn(item))
            else:
                seed_for = self.seeding.seeder(layer._height)
                for item, position in zip(items, self.positions.tolist(), strict=True):
                    seed_for(position)
                    results.append(fn(item))
        except Exception as error:
            if len(results) < len(self.indices):
                index = self.indices[len(results)]
                error.add_note(f"Raised in {type(layer).__name__} for the sample at index {index}.")
            raise
        return results

    def call(self, layer: Dataset, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Return `fn(batch)`, with the generators seeded once for all the samples."""
        if self.seeding is not None:
            self.seeding.seeder(layer._height)(self.positions.item(0))
        return fn(batch)

    def deliver(self, samples: list[Any], *, copy: bool = True) -> Any:
        """Return a list of samples in the form that is wanted.

        Args:
            samples: One for each index.
            copy: False if they are copies already, and share no memory with a source.
        """
        if self.form == "batch":
            return collate(samples)
        return [copy_sample(sample) for sample in samples] if copy and self.form == "samples" else samples
