"""Repeatable passes over a stream, of which none disturbs another, and where training stands in it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..._internal.rng import derive_seed, seeded
from ..behind import dataset_behind
from .epoch import Epoch
from .sharing import Sharing
from .source import Source
from .stream import Stream


class Snapshot(NamedTuple):
    """A stream between two steps of an epoch.

    Attributes:
        state: What `Stream.state` returned.
        step: The number of steps so far.
        checksum: The sum of their items' checksums.
        ended: Whether the stream has run out.
    """

    state: Any
    step: int = 0
    checksum: int = 0
    ended: bool = False


class Cursor:
    """One pass over a stream. The global generators are seeded for each step, and put back after it."""

    def __init__(self, stream: Stream, epoch: Epoch, snapshot: Snapshot) -> None:
        self.stream, self.epoch, self.snapshot = stream, epoch, snapshot
        self._items: Iterator[Any] | None = None
        self._token, self._seed = object(), epoch.order_seed()

    def move_to(self, snapshot: Snapshot) -> None:
        """Go on from another snapshot of a stream that has a state."""
        self.snapshot, self._token = snapshot, object()

    def take(self, count: int) -> list[Any]:
        """Return the items of the next step, which are fewer at the end."""
        (state, step, checksum, ended), taken = self.snapshot, []
        if count and not ended:
            with seeded(derive_seed(self._seed, step) if step else self._seed):
                taken = self._read(count)
                state, ended = self.stream.state(), len(taken) < count
        self.snapshot = Snapshot(state, step + 1, checksum, ended)
        return taken

    def _read(self, count: int) -> list[Any]:
        stream = self.stream
        if stream.reader is not self._token:
            stream.reader = self._token
            stream.restore(self.snapshot.state)
            self._items = None if stream.stateful else self._items
        if self._items is None:
            self._items = stream.open(self.epoch)
        taken = list(islice(self._items, count))
        # An epoch starts from the state in which the last one stopped. If that is its end, some streams
        # start again when they are opened once more, and the others when they get their first state back.
        for rewind in (False, True):
            if not taken and stream.stateful and self.snapshot.step == 0:
                if rewind:
                    stream.restore(stream.initial_state)
                self._items = stream.open(self.epoch)
                taken = list(islice(self._items, count))
        return taken


class StreamSource(Source):
    """An iterator or DataLoader, and where training stands in it.

    Attributes:
        sharing: How the processes share it.
        longest: The most items that any process has, if it shards itself and tells its length.
        start: The number of the latest training epoch, and the stream's state at its start.
        snapshots: The latest steps of that epoch.
    """

    def __init__(self, stage: str, stream: Stream) -> None:
        if isinstance(stream.given, Iterator):
            raise TypeError(
                f"DataModule: `{stage}` is a {type(stream.given).__name__}, which is empty after one epoch; "
                "give a dataset, or an object whose `__iter__` starts again."
            )
        super().__init__(stage, stream.given, dataset_behind(stream.given), None)
        self.stream = stream
        self.sharing = Sharing.REPLICATED
        self.longest: int | None = None
        self.start: tuple[int, Any] | None = None
        self.snapshots: dict[int, Snapshot] = {}

    def state_at_start(self, epoch: int) -> Any:
        """Return the state in which a training epoch starts, which is that in which the last one stopped."""
        initial = self.stream.initial_state  # It must be taken before anything is read.
        if self.start is None:
            return initial
        return self.start[1] if self.start[0] == epoch else self.snapshots[max(self.snapshots)].state
