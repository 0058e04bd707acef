"""The loader of an iterator or DataLoader, which cannot be indexed."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

from ..._internal.checksum import checksum
from ..._internal.distributed import all_gather
from ..._internal.rng import derive_seed, seeded
from ..._internal.seekable import Bookmark
from ..._internal.tree import leaves
from ..collate import collate
from .batches import Batching
from .cursor import Cursor, Snapshot, StreamSource
from .epoch import Batches, Epoch
from .loader import EpochLoader, Owner
from .position import FROM_THE_WEIGHTS
from .sharing import SAY_HOW, Sharing, find_sharing
from .stream import pack_state, unpack_state

# A bookmark may be for the batch in use, while Lightning has fetched the next.
_SNAPSHOTS_KEPT = 3


class IterableLoader(EpochLoader):
    """Shares an iterator's items among the processes, and checks that each sample comes once."""

    source: StreamSource

    def __init__(self, module: Owner, source: StreamSource, batching: Batching, sharded: bool | None) -> None:
        super().__init__(module, source)
        self.batching, self.sharded = batching, sharded

    @property
    def _readers(self) -> int:
        """The number of processes that take their batches from this process's items."""
        self.module.compare_processes(self.source)
        return 1 if self.source.sharing is Sharing.SHARDED else self.shard.world

    def layout(self) -> dict[str, Any]:
        world = self.shard.world
        return {"total batch size": self.batching.stride(world), "shards": world // self._readers}

    def synchronize(self) -> None:
        source, stream, world = self.source, self.source.stream, self.shard.world
        if not stream.stateful:  # A DataLoader's generators may have been seeded by rank.
            stream.initial_state = all_gather(stream.initial_state, world)[0]

        def read(steps: int) -> tuple[list[int], bool]:
            cursor = Cursor(stream, self.epoch(0), Snapshot(stream.initial_state))
            items = (item for _ in range(steps) for item in cursor.take(self.batching.stride(world)))
            return [checksum(item, self.batching.size is None) for item in items], cursor.snapshot.ended

        if self.sharded or stream.has_distributed_sampler:
            source.sharing = Sharing.SHARDED
        else:
            source.sharing = (
                Sharing.DISPATCHED if self.sharded is False else find_sharing(read, world, source.stage)
            )
        if source.sharing is Sharing.SHARDED:
            source.longest = max(all_gather(stream.size() or 0, world))

    def batches(self, epoch: Epoch, start: int, main: bool) -> Batches:
        source, stream = self.source, self.source.stream
        if not epoch.redraw:  # Evaluation and `overfit_batches` repeat the first pass.
            epoch = epoch._replace(number=0)
        first = Snapshot(source.state_at_start(epoch.number) if epoch.redraw else stream.initial_state)
        wanted, following = map(source.snapshots.get, (start, start + 1)) if start else (first, None)
        cursor = Cursor(stream, epoch, first)
        if main:
            source.start, source.snapshots = (epoch.number, first.state), {start: wanted or first}
        # A user's pass may run on one process alone, which must not wait for the others.
        together = (main or not self.training) and (
            source.sharing is Sharing.DISPATCHED or self._is_held_by_trainer()
        )
        if together:
            source.first_filler = None
        peers = epoch.shard.world if together else 1
        for step, own, spare in self._steps_from(start, cursor, wanted, following, peers):
            if main:  # The step that finds the end is no batch, but may change the state.
                snapshot = cursor.snapshot if own or spare else cursor.snapshot._replace(step=step)
                source.snapshots[snapshot.step] = snapshot
                source.snapshots.pop(snapshot.step - _SNAPSHOTS_KEPT, None)
            if not own and not spare:
                return
            if not own and source.first_filler is None:
                source.first_filler = step
            yield self.pinned(self._collate(own or spare, epoch, step))

    def _steps_from(
        self, start: int, cursor: Cursor, wanted: Snapshot | None, following: Snapshot | None, peers: int
    ) -> Iterator[tuple[int, list[Any], list[Any]]]:
        """Yield the number of each step from `start` on, and what `_step` returns.

        A stream with a state jumps there. Any other is read up to it, and so is one whose state turns out to
        leave something out, as Hugging Face's does its shuffle buffer.

        Args:
            start: The first step.
            cursor: At the epoch's start.
            wanted: Where the saved run stood at `start`.
            following: Where it stood a step later, if it had read that far.
            peers: The processes that take part.
        """
        first, readers, stream = cursor.snapshot, self._readers, cursor.stream

        def all_agree(verdict: bool) -> bool:
            return all(all_gather(verdict, peers))

        def walk() -> bool:
            while cursor.snapshot.step < start:
                self._step(cursor, readers, peers)
            return wanted is None or wanted.checksum == cursor.snapshot.checksum

        if start and wanted and stream.stateful:
            cursor.move_to(wanted)
            taken = self._step(cursor, readers, peers)
            if all_agree(following is None or following.checksum == cursor.snapshot.checksum):
                yield start, *taken
            else:
                cursor.move_to(first)
                if not all_agree(walk()):  # Its samples are random, so the difference meant nothing.
                    cursor.move_to(wanted)
        elif start and not walk() and not stream.has_known_order:
            raise ValueError(
                f"DataModule: cannot resume inside an epoch, since the first {start} batches of `train` "
                "are not those that were trained on. Let it draw from the global generators only, or give it "
                f"`state_dict` and `load_state_dict`; or resume from an epoch's end, or {FROM_THE_WEIGHTS}."
            )
        while True:
            yield cursor.snapshot.step, *self._step(cursor, readers, peers)

    def _is_held_by_trainer(self) -> bool:
        if (trainer := self.running_trainer) is None:
            return True
        held = getattr(trainer, "train_dataloader" if self.training else f"{self.source.stage}_dataloaders")
        return any(each is self for _, each in leaves(held))

    def _step(self, cursor: Cursor, readers: int, peers: int) -> tuple[list[Any], list[Any]]:
        """Return this process's items of the next step, and one to repeat if only others have any."""
        sharing, shard, count = self.source.sharing, cursor.epoch.shard, self.batching.stride(readers)
        stream, dispatched = cursor.stream, sharing is Sharing.DISPATCHED and peers > 1
        taken = cursor.take(0 if dispatched and shard.rank else count)
        if dispatched:
            taken = all_gather(taken, peers)[0]
        checked = shard.world > 1 or (self.training and (stream.stateful or not stream.has_known_order))
        sums = [checksum(item, self.batching.size is None) for item in taken] if checked else []
        cursor.snapshot = cursor.snapshot._replace(checksum=cursor.snapshot.checksum + sum(sums))
        if self.batching.drop_last and len(taken) < count:
            taken = []
        if sharing is Sharing.SHARDED:
            return taken, self._spare(taken, cursor.snapshot, peers)
        if sharing is Sharing.REPLICATED and any(each != sums for each in all_gather(sums, peers)):
            raise ValueError(
                f"DataModule: `{self.source.stage}` began alike on all processes, but differs between them "
                f"at batch {cursor.snapshot.step - 1}. {SAY_HOW}"
            )
        return taken[shard.share(len(taken))], taken[-1:]

    def _spare(self, taken: list[Any], snapshot: Snapshot, peers: int) -> list[Any]:
        """Keep processes with shards of their own in step, until the last has run out."""
        counts, totals = zip(*all_gather((len(taken), snapshot.checksum), peers), strict=True)
        last = not any(counts) or (isinstance(self, Sized) and snapshot.step == len(self))
        if last and peers > 1 and len(set(totals)) == 1 and self.sharded is None:
            raise ValueError(
                f"DataModule: `{self.source.stage}` seemed to shard itself, but has given every process the "
                "same samples, in other orders. Pass sharded=False."
            )
        return [] if all(counts) else max(all_gather(taken[-1:], peers), key=len)

    def _collate(self, items: list[Any], epoch: Epoch, step: int) -> Any:
        if self.batching.size is None:
            return items[0]
        if self.batching.collate_fn is None:
            return collate(items)
        with seeded(derive_seed(epoch.seed, epoch.number, "collate", step, epoch.shard.rank)):
            return self.batching.collate_fn(items)

    def bookmarks(self, epoch: int, batch: int) -> list[Bookmark]:
        return all_gather(self.bookmark(epoch, batch), self.shard.world)

    def bookmark(self, epoch: int, batch: int) -> Bookmark:
        source = self.source
        if source.start is None:
            return super().bookmark(epoch, batch)
        start = source.state_at_start(epoch if self.epoch(epoch).redraw else 0)
        stream = {"layout": self.layout(), "start": start}
        for name, step in {"mark": batch, "following": batch + 1}.items():
            snapshot = source.snapshots.get(step) if batch else None
            stream[name] = snapshot and snapshot._asdict()
        return {**super().bookmark(epoch, batch), "stream": pack_state(stream)}

    def go_to(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        super().go_to(epoch, batch, bookmarks)
        source, sharded = self.source, self._readers < self.shard.world
        start, snapshot, following = source.stream.initial_state, None, None
        if saved := bookmarks and bookmarks[self.shard.rank % len(bookmarks) if sharded else 0].get("stream"):
            saved, layout = unpack_state(saved), self.layout()
            if source.stream.stateful and saved["layout"]["shards"] != layout["shards"]:
                raise ValueError(
                    f"DataModule: `train` has saved the states of {saved['layout']['shards']} shards, and "
                    f"now has {layout['shards']}. Resume on as many processes, or {FROM_THE_WEIGHTS}."
                )
            if saved["layout"].get("data size") == layout.get("data size"):  # Other data starts afresh.
                start, snapshot = saved["start"], saved["mark"] and Snapshot(**saved["mark"])
                following = Snapshot(**saved["following"]) if batch and saved.get("following") else None
        if snapshot and not batch:  # The saved epoch has ended there, and the next one starts from it.
            start, snapshot = snapshot.state, None
        snapshot = snapshot or Snapshot(start)
        source.start, source.snapshots = (
            (epoch, start),
            {each.step: each for each in (snapshot, following) if each},
        )


class SizedIterableLoader(IterableLoader):
    """An IterableLoader whose source knows its length."""

    def __len__(self) -> int:
        readers = self._readers
        return self.batching.steps(self.source.longest or self.source.stream.size() or 0, readers)

    def layout(self) -> dict[str, Any]:
        return {**super().layout(), "data size": self.source.longest or self.source.stream.size()}
