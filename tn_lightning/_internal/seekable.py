"""The protocol in which the engine and the data modules' loaders meet."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch import Trainer

Bookmark = Mapping[str, Any]
"""What one process needs, beyond the numbers of the epoch and the batch, to find its position again."""


@runtime_checkable
class SeekableLoader(Protocol):
    """A loader that shards itself, and can start a pass at any batch of any epoch."""

    def __iter__(self) -> Iterator[Any]:
        """Start a pass: where `seek` has said, or else at the start of the Trainer's epoch."""

    def attach(self, trainer: Trainer) -> None:
        """Learn the Trainer, which a loader that was passed without its data module does not know."""

    def is_filler(self, batch_idx: int) -> bool:
        """Return whether a batch only keeps this process in step with others, and must not be counted."""

    def bookmark(self, epoch: int, batch: int) -> Bookmark:
        """Return this process's bookmark for going on with batch number `batch` of an epoch.

        It holds tensors and primitives only, and no other process takes part. The running pass has
        yielded `batch` batches, or up to two more: one in use, and one that Lightning has fetched ahead.
        With `batch` 0, that epoch may not have begun.
        """

    def seek(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        """Make the next `iter(self)` start with batch number `batch` of an epoch.

        Args:
            epoch: The epoch's number, from 0.
            batch: The number of batches to leave out.
            bookmarks: Those of the saved run's processes, by rank; none from a checkpoint of format 1.

        Raises:
            ValueError: If the data has changed so that the position has lost its meaning.
        """
