"""Whole sequences as a schedule of chunks, for Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any, Literal

from ..data.loading.module import EpochDataModule
from .carry import takes_reset
from .loader import ChunkLoader, Sequences


class SequenceDataModule(EpochDataModule):
    """Lays sequences into lanes and cuts them into contiguous, time-major `Chunk`s.

    A lane takes its next sequence as soon as its own ends, and every position comes exactly once in an
    epoch. Sequences are shuffled, chunks never, and every epoch has the same number of them.

    A sequence is `{"input": (T, ...), "target": (T, ...)}`, or `{"input": (T, ...), "label": ...}` to be
    scored at its last step only, with an optional boolean `"mask"` (T,) of the steps to score. Inputs and
    targets may be mappings of several arrays. They are read slice by slice, so they may be memory maps.

    Args:
        train: A list or a map-style dataset of sequences.
        val: The same, or a mapping of several by name.
        test: As `val`.
        predict: As `val`; these sequences need no target.
        lanes: Sequences that run side by side, in each process.
        chunk: Steps in a chunk, which is as far back as a gradient reaches.
        shuffle: Whether training takes a new order in each epoch.
        seed: By default the seed of `seed_everything`. It is saved in checkpoints.
        stream: True cuts training sequences longer than a chunk across the lanes, to fill them all. A piece
            starts without context, so validation and test do that only with "always".
        lengths: The training sequences' lengths, or lengths by stage, as `{"train": ..., "val": ...}`. They
            spare the one scan that reads each sequence.
        num_workers: Processes that load ahead; each has some of the lanes.
        refill: "step" starts a sequence anywhere in a chunk, and "chunk" only at a chunk's start. "auto"
            takes "chunk" if the network's `forward` has no `reset`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        lanes: int,
        chunk: int,
        shuffle: bool = True,
        seed: int | None = None,
        stream: bool | Literal["always"] = False,
        lengths: Any = None,
        num_workers: int = 0,
        refill: Literal["auto", "step", "chunk"] = "auto",
    ) -> None:
        super().__init__(shuffle=shuffle, num_workers=num_workers, seed=seed)
        if stream not in (True, False, "always"):
            raise ValueError(f"SequenceDataModule: stream is {stream!r}; use True, False or 'always'.")
        if refill not in ("auto", "step", "chunk"):
            raise ValueError(f"SequenceDataModule: refill is {refill!r}; use 'auto', 'step' or 'chunk'.")
        self.lanes, self.chunk = self.count("lanes", lanes), self.count("chunk", chunk)
        self.stream, self.refill = stream, refill
        self.use({"train": train, "val": val, "test": test, "predict": predict}, lengths)

    def use(self, stages: Mapping[str, Any], lengths: Any = None) -> None:
        """Take the datasets, by stage. A subclass that builds them late calls this from `setup`."""
        lengths = lengths if isinstance(lengths, Mapping) else {} if lengths is None else {"train": lengths}
        if stray := [stage for stage in lengths if stages.get(stage) is None]:
            raise ValueError(
                f"SequenceDataModule: `lengths` is given for {stray}, but no such data; key it by stage."
            )
        self.lengths = lengths
        for stage, given in stages.items():
            setattr(self, stage, given)
            self._sources_of(stage)

    def _new_source(self, stage: str, name: str, given: Any) -> Sequences:
        lengths = self.lengths.get(stage)
        return Sequences(stage, given, lengths.get(name) if isinstance(lengths, Mapping) else lengths)

    def _new_loader(self, source: Sequences) -> ChunkLoader:
        stage = source.stage
        cut = bool(self.stream) if stage == "train" else self.stream == "always" and stage != "predict"
        return ChunkLoader(self, source, self.lanes, self.chunk, cut=cut, mid_chunk=self._refills_mid_chunk())

    def _refills_mid_chunk(self) -> bool:
        if self.refill != "auto" or self.trainer is None:
            return self.refill != "chunk"
        # An engine names its network; in another module it is the module itself or a child.
        module: Any = self.trainer.lightning_module
        return any(
            map(takes_reset, [module.network] if hasattr(module, "network") else [module, *module.children()])
        )
