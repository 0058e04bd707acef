"""Whole sequences as a schedule of chunks, for Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any, Literal

from ..data.indices import check_count
from ..data.loading.module import EpochDataModule
from ..engine import Engine
from .carry import Carry
from .loading.lane_sampler import Settings
from .loading.loader import ChunkLoader
from .loading.source import SequenceSource
from .stateful.network import takes_reset


class SequenceDataModule(EpochDataModule):
    """Lays sequences into lanes and cuts them into contiguous, time-major `Chunk`s.

    A lane takes its next sequence as soon as its own ends, and every position comes exactly once in an
    epoch. Sequences are shuffled, chunks never, and every epoch has the same number of them.

    A sequence is `{"input": (T, ...), "target": (T, ...)}`, or `{"input": (T, ...), "label": ...}` to be
    scored at its last step only, with an optional boolean `"mask"` (T,) of the steps to score. Inputs and
    targets may be mappings of several arrays. They are read slice by slice, so they may be memory maps.
    A subclass may set `self.train`, `self.val`, `self.test`, `self.predict` and `self.lengths` in `setup`.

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
            starts without context, so validation and test do that only with "always". In training, the
            cuts and the chunks' boundaries move from epoch to epoch.
        warmup: With `stream`, a piece first runs through this many of the steps before it, unscored.
        lengths: The training sequences' lengths, or lengths by stage, as `{"train": ..., "val": ...}`. They
            spare the one scan that reads each sequence.
        num_workers: Processes that load ahead; each has some of the lanes.
        persistent_workers: Keep them from epoch to epoch.
        pin_memory: Put chunks into pinned memory, if there is a CUDA device.
        refill: "step" starts a sequence anywhere in a chunk, and "chunk" only at a chunk's start. "auto"
            takes "chunk" if the network's `forward` has no `reset`, except for long labelled sequences under
            an engine or a `Carry`: those end with a chunk, so that the label's gradient reaches far.
            It also keeps "chunk" in a resumed run that began so.

    Example:
        >>> sequences = [{"input": [1, 2, 3]}, {"input": [4]}, {"input": [5]}]
        >>> data = tnl.SequenceDataModule(sequences, lanes=2, chunk=2, shuffle=False)
        >>> [chunk.input.T.tolist() for chunk in data.train_dataloader()]
        [[[1, 2], [4, 5]], [[3, 0]]]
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
        warmup: int = 0,
        lengths: Any = None,
        num_workers: int = 0,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        refill: Literal["auto", "step", "chunk"] = "auto",
    ) -> None:
        super().__init__(shuffle, num_workers, persistent_workers, pin_memory, seed)
        if stream not in (True, False, "always"):
            raise ValueError(f"SequenceDataModule: stream is {stream!r}; use True, False or 'always'.")
        if refill not in ("auto", "step", "chunk"):
            raise ValueError(f"SequenceDataModule: refill is {refill!r}; use 'auto', 'step' or 'chunk'.")
        name = type(self).__name__
        self.lanes, self.chunk = check_count(name, "lanes", lanes, 1), check_count(name, "chunk", chunk, 1)
        self.stream, self.refill, self.warmup = stream, refill, check_count(name, "warmup", warmup)
        self.lengths = lengths
        stages = {"train": train, "val": val, "test": test, "predict": predict}
        if any(given is not None for given in stages.values()):
            self.use(stages, lengths)

    def use(self, stages: Mapping[str, Any], lengths: Any = None) -> None:
        """Set several stages' datasets and their lengths, and check them.

        Args:
            stages: The datasets by stage, as `{"train": ..., "val": ...}`.
            lengths: As in the constructor.
        """
        self.lengths = lengths
        if stray := [stage for stage in self._lengths_by_stage() if stages.get(stage) is None]:
            raise ValueError(
                f"SequenceDataModule: `lengths` is given for {stray}, but no such data; key it by stage."
            )
        for stage, given in stages.items():
            setattr(self, stage, given)
            self._sources_of(stage)

    def _lengths_by_stage(self) -> Mapping[str, Any]:
        lengths = self.lengths
        return lengths if isinstance(lengths, Mapping) else {} if lengths is None else {"train": lengths}

    def _new_source(self, stage: str, name: str, given: Any) -> SequenceSource:
        lengths = self._lengths_by_stage().get(stage)
        return SequenceSource(
            stage, given, lengths.get(name) if isinstance(lengths, Mapping) else lengths, self.num_workers
        )

    def _new_loader(self, source: SequenceSource) -> ChunkLoader:
        always = self.stream == "always" and source.stage != "predict"
        cut = bool(self.stream) if source.stage == "train" else always
        mid_chunk, align_labels = self.refill != "chunk", False
        if self.refill == "auto" and self.trainer is not None:
            # An engine names its network; in another module it is the module itself or a child.
            module: Any = self.trainer.lightning_module
            networks = [module.network] if hasattr(module, "network") else [module, *module.children()]
            # Any network can go on as a run that refilled by chunks, whose epochs then keep their length.
            began_by_chunks = self.resumed_from and self.resumed_from.layout.get("refill") == "chunk"
            mid_chunk = any(map(takes_reset, networks)) and not began_by_chunks
            # These clear a lane inside a chunk for any network. Other code may look at the first step alone.
            align_labels = isinstance(module, Engine) or any(
                isinstance(each, Carry) for each in vars(module).values()
            )
        settings = Settings(
            self.lanes, self.chunk, mid_chunk, cut, self.warmup if cut else 0, align_labels and not mid_chunk
        )
        return ChunkLoader(self, source, settings)
