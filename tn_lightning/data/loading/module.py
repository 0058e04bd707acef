"""What DataModule and SequenceDataModule share: stages, the seed and the part of a checkpoint."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..._internal.distributed import in_process_group
from ..._internal.pickling import ByValue
from ..._internal.splits import Fingerprint, check_splits, record_splits
from ..indices import check_count
from .epoch import FORMAT, shard_of
from .loader import EpochLoader
from .position import Resume
from .sharing import agree
from .source import ClosingSet, Source

STAGES = ("train", "val", "test", "predict")

# The stages whose splits matter to each of the Trainer's methods.
_SCORED: dict[Any, tuple[str, ...]] = {
    "fit": STAGES[:3],
    "validate": ("val",),
    "test": ("test",),
    "predict": (),
}

Loaders = EpochLoader | dict[str, EpochLoader]


class _NoLoaders(CombinedLoader):
    """Lightning skips a loop over these. It would take an empty list for one empty loader, and warn."""

    flattened: Sequence[Any] = ()  # type: ignore[assignment]


class EpochDataModule(LightningDataModule):
    """A LightningDataModule whose loaders are EpochLoaders.

    Attributes:
        train: The training data, or None. A subclass may set it, and `val`, `test` and `predict`, in `setup`.
        resumed_from: Where the training data stood in the checkpoint that a `fit` has loaded.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None

    def __init__(
        self, shuffle: bool, num_workers: int, persistent_workers: bool, pin_memory: bool, seed: int | None
    ) -> None:
        super().__init__()
        self.shuffle, self.pin_memory, self.persistent_workers = shuffle, pin_memory, persistent_workers
        self.num_workers = check_count(type(self).__name__, "num_workers", num_workers)
        self._seed_given = seed is not None
        self._seed = torch.initial_seed() if seed is None and "PL_GLOBAL_SEED" in os.environ else seed
        self.resumed_from: Resume | None = None
        self._earlier_splits: list[Fingerprint] = []
        self._sources: dict[str, dict[str, Source]] = {}
        self._loaders = ClosingSet()

    @property
    def seed(self) -> int:
        """The seed given, or else torch's own, as `seed_everything` sets it."""
        if self._seed is None:
            self._seed = torch.initial_seed()
        return int(self._seed)

    def _new_source(self, stage: str, name: str, given: Any) -> Source:
        raise NotImplementedError

    def _new_loader(self, source: Any) -> EpochLoader:
        raise NotImplementedError

    def _named(self, stage: str) -> Mapping[Any, Any]:
        """Return a stage's datasets by name; a single one has the empty name."""
        given = getattr(self, stage)
        if not isinstance(given, Mapping):
            return {} if given is None else {"": given}
        if stage == "train" or "input" in given:
            raise TypeError(
                f"{type(self).__name__}: `{stage}` is a mapping, which names several evaluation sets. For "
                "fields that share their first axis use tnl.TensorDataset, and for one sample a list of one."
            )
        return given

    def _sources_of(self, stage: str) -> dict[str, Source]:
        known, sources = self._sources.get(stage, {}), {}
        for key, given in self._named(stage).items():
            same = (name := str(key)) in known and known[name].given is given and not known[name].resized()
            sources[name] = known[name] if same else self._new_source(stage, name, given)
        self._sources[stage] = sources
        return sources

    def _all_sources(self, *stages: str) -> list[Source]:
        return [source for stage in stages for source in self._sources_of(stage).values()]

    def _fingerprints(self, *stages: str) -> list[Fingerprint]:
        return [each for source in self._all_sources(*stages) for each in source.fingerprints]

    def _loaders_of(self, stage: str) -> Loaders:
        self.compare_processes()
        loaders = {name: self._new_loader(source) for name, source in self._sources_of(stage).items()}
        if not loaders:
            raise ValueError(
                f"{type(self).__name__} has no {stage} data; pass `{stage}=` when you build it, or set "
                f"`self.{stage}` in `setup`."
            )
        self._loaders.update(loaders.values())
        return loaders.get("", loaders)

    def train_dataloader(self) -> Any:
        """Return the training loader, whose passes are successive epochs."""
        return self._loaders_of("train")

    @property
    def val_dataloader(self) -> Callable[[], Any] | None:  # type: ignore[override]
        """The hook that returns the validation loader, or a mapping of them by name.

        Without validation data it returns no loaders to a `fit`, or is None for a module that has no
        `validation_step` either. Lightning warns if only one of the two hooks exists.
        """
        trainer = self.trainer
        unused = (
            self.val is None and trainer and not is_overridden("validation_step", trainer.lightning_module)
        )
        return None if unused else self._val_dataloader

    def _val_dataloader(self) -> Loaders | _NoLoaders:
        fitting = self.trainer and self.trainer.state.fn == "fit" and self.trainer.state.stage
        return _NoLoaders([]) if self.val is None and fitting else self._loaders_of("val")

    def test_dataloader(self) -> Any:
        """Return the test loader, or a mapping of them by name."""
        return self._loaders_of("test")

    def predict_dataloader(self) -> Any:
        """Return the prediction loader, or a mapping of them by name."""
        return self._loaders_of("predict")

    def compare_processes(self, *more: Source) -> None:
        """Take the first process's seed and draws, and refuse data that differs between the processes.

        They exchange something only the first time that they see a dataset, so that later one of them can
        ask for a loader alone.
        """
        world = shard_of(self.trainer).world
        if world == 1 or not in_process_group():
            return
        sources = [each for each in dict.fromkeys([*self._all_sources(*STAGES), *more]) if not each.agreed]
        if sources:
            self._seed = agree(type(self).__name__, sources, self.seed, world)
        for source in sources:
            self._new_loader(source).synchronize()

    def restore_seed(self, seed: int) -> None:
        """Take a checkpoint's seed, unless one was given."""
        if not self._seed_given:
            self._seed = seed

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the splits behind the data, and the position of training."""
        splits = record_splits(self._fingerprints("train"), self._fingerprints("val", "test"))
        splits += [each for each in self._earlier_splits if each not in splits]
        state = {"format": FORMAT, "seed": self.seed, "splits": splits, "position": None, "bookmarks": []}
        for source in self._all_sources("train"):
            if (resume := self.resumed_from) is None or resume.outdated:
                position = (loader := self._new_loader(source)).position()
                resume = Resume(position, loader.bookmarks(*position), source.attached)
            state |= {"stack": source.first_stack, "position": resume.position, "bookmarks": resume.bookmarks}
            state["seeks"] = resume.seeks
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a checkpoint's seed and position.

        Raises:
            ValueError: If the data holds a part of another split than the checkpoint was trained on.
        """
        if state_dict["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint's data state has format {state_dict['format']}, and this release reads up "
                f"to {FORMAT}; upgrade tn-lightning."
            )
        if state_dict["format"] == 1:
            layout = {"seed": state_dict["seed"], **state_dict["layout"]}
            bookmark = {"format": 1, "seed": state_dict["seed"], "layout": layout}
            state_dict = state_dict | {"splits": [], "position": None, "bookmarks": [bookmark]}
        task = self.trainer.state.fn if self.trainer and self.trainer.state.stage else "fit"
        if state_dict["splits"]:
            check_splits(state_dict["splits"], self._fingerprints(*_SCORED[task]))
        self.restore_seed(state_dict["seed"])
        if task == "fit":
            for source in self._all_sources("train") if "stack" in state_dict else ():
                source.adopt(state_dict["stack"])
            self._earlier_splits = state_dict["splits"]
            self.resumed_from = Resume(
                state_dict["position"], state_dict["bookmarks"], state_dict.get("seeks", False)
            )

    def teardown(self, stage: str) -> None:
        """End the passes that the Trainer left unfinished, and their workers."""
        self._loaders.close()

    def on_exception(self, exception: BaseException) -> None:
        """Leave no worker behind."""
        self._loaders.close()

    def __getstate__(self) -> dict[str, Any]:
        data = {stage: ByValue(getattr(self, stage)) for stage in STAGES}
        return {**vars(self), **data, "_sources": {}}
