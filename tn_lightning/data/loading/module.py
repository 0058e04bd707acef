"""What DataModule and SequenceDataModule share: stages, the seed and the part of a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..._internal.distributed import all_gather
from ..._internal.pickling import ByValue
from ..indices import check_count
from .loader import Closables, EpochLoader, Source

FORMAT = 1
"""The version of a data module's part of a checkpoint."""

STAGES = ("train", "val", "test", "predict")

Loaders = EpochLoader | dict[str, EpochLoader]


class _NoLoaders(CombinedLoader):
    """Lightning skips a loop over these. It would take an empty list for one empty loader, and warn."""

    flattened: Sequence[Any] = ()  # type: ignore[assignment]


class EpochDataModule(LightningDataModule):
    """A LightningDataModule whose loaders are EpochLoaders.

    Attributes:
        train: The training data, or None. A subclass may set it, and `val`, `test` and `predict`, in `setup`.
        seed: The seed given, or else torch's own, as `seed_everything` sets it.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None

    def __init__(self, *, shuffle: bool, num_workers: int, seed: int | None) -> None:
        super().__init__()
        self.shuffle = shuffle
        self.num_workers = self.count("num_workers", num_workers, least=0)
        self.seed, self._seed_given = torch.initial_seed() if seed is None else int(seed), seed is not None
        self.resuming = 0
        self._sources: dict[str, dict[str, Source]] = {}
        self._loaders = Closables()

    def _new_source(self, stage: str, name: str, given: Any) -> Source:
        raise NotImplementedError

    def _new_loader(self, source: Any) -> EpochLoader:
        raise NotImplementedError

    def count(self, name: str, value: Any, least: int = 1) -> int:
        """Check an argument that counts something."""
        return check_count(type(self).__name__, name, value, least)

    @property
    def feeds(self) -> dict[str, dict[str, Source]]:
        """The sources by stage and name."""
        return {stage: self._sources_of(stage) for stage in STAGES}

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
            same = (name := str(key)) in known and known[name].given is given
            sources[name] = known[name] if same else self._new_source(stage, name, given)
        self._sources[stage] = sources
        return sources

    def _loaders_of(self, stage: str) -> Loaders:
        loaders = {name: self._new_loader(source) for name, source in self._sources_of(stage).items()}
        if not loaders:
            raise ValueError(f"{type(self).__name__} has no {stage} data; pass `{stage}=` when you build it.")
        self._loaders.update(loaders.values())
        self.seed = all_gather(self.seed, next(iter(loaders.values())).shard.world)[0]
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

    def _layout(self) -> dict[str, Any]:
        return {"shuffle": self.shuffle, **self._new_loader(self._sources_of("train")[""]).layout()}

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, and the layout of the epoch that the Trainer's position refers to."""
        untrained = self.train is None or (self.trainer and self.trainer.fit_loop.total_batch_idx < 0)
        return {"format": FORMAT, "seed": self.seed, "layout": {} if untrained else self._layout()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the checkpoint's seed; when training resumes, refuse data that is laid out differently."""
        if state_dict["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint's data state has format {state_dict['format']}, and this release reads up "
                f"to {FORMAT}; upgrade tn-lightning."
            )
        if not self._seed_given:
            self.seed = state_dict["seed"]
        if not state_dict["layout"] or (self.trainer and self.trainer.state.fn != "fit"):
            return
        self.resuming = 2
        then, now = (
            {"seed": state_dict["seed"], **state_dict["layout"]},
            {"seed": self.seed, **self._layout()},
        )
        if changes := [
            f"{key} was {then[key]} and is {now.get(key)}" for key in then if then[key] != now.get(key)
        ]:
            raise ValueError(
                f"{type(self).__name__}: cannot resume, since {'; '.join(changes)}. Restore these settings, "
                "or start from the weights alone: build the engine with `load_from_checkpoint(path, "
                "network=..., criterion=...)` and fit without `ckpt_path`."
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
