"""Order, sharding and position, shared by DataModule and SequenceDataModule.

An epoch is a pure function of the seed, its number and the process's shard. Nothing counts batches here:
a pass asks the Trainer where it stands when its first batch is wanted, and starts there.
"""

import functools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule, Trainer

from ..._internal.distributed import in_process_group, own_rank, world_size
from ..._internal.pickling import ByValue
from ..._internal.rng import derive_seed
from ..._internal.seekable import Bookmark
from ..indices import check_count

FORMAT = 1
"""The version of a data module's part of a checkpoint."""


class Shard(NamedTuple):
    """One process among all that train together."""

    rank: int
    world: int

    def share(self, count: int) -> slice:
        """Give this process's run of `count` items; the runs follow one another and differ by one at most."""
        each, spare = divmod(count, self.world)
        start = self.rank * each + min(self.rank, spare)
        return slice(start, start + each + (self.rank < spare))


class Feed(ABC):
    """The loader of one dataset on one process: each pass over it is an epoch."""

    def __init__(self, module: "FeedModule", stage: str, source: Any) -> None:
        self.module = module
        self.stage = stage
        self.source = source
        self.training = stage == "train"
        self._passes = 0
        self._sought: tuple[int, int] | None = None

    @abstractmethod
    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """Yield this process's batches of an epoch from number `start` on, loading no earlier one."""

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """Give the settings that must stay the same for a position in an epoch to keep its meaning."""

    @abstractmethod
    def is_filler(self, index: int) -> bool:
        """Tell whether a batch only keeps this process in step with others, and must not be counted."""

    @property
    def seed(self) -> int:
        """The seed of this stage's order and random transforms."""
        return derive_seed(self.module.seed, self.stage)

    @property
    def shuffled(self) -> bool:
        """Whether the order changes from epoch to epoch."""
        return self.training and self.module.shuffle

    def attach(self, trainer: Trainer) -> None:
        """Learn the Trainer, which a loader that was passed without its data module does not know."""
        self.module.trainer = trainer

    def bookmark(self, epoch: int, batch: int) -> Bookmark:
        """Return nothing more than the position, of which an epoch is a pure function."""
        return {}

    def seek(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        """Make the next pass start with batch number `batch` of an epoch."""
        self._sought = epoch, batch

    def __iter__(self) -> Generator[Any, None, None]:
        batches, self._sought = self._pass(self._sought), None
        _open_passes.setdefault(self.module, weakref.WeakSet()).add(batches)
        return batches

    def _pass(self, sought: tuple[int, int] | None) -> Generator[Any, None, None]:
        # Lightning calls iter() before it restores its counters, but this body runs only at next().
        trainer = self.module.trainer
        if sought is not None:
            epoch, start = sought
        elif not self.training:
            epoch, start = 0, 0
        elif trainer is not None and trainer.training:
            in_a_hook = trainer.lightning_module._current_fx_name is not None  # Then the pass is a user's.
            epoch, start = trainer.current_epoch, 0 if in_a_hook else trainer.fit_loop.batch_idx + 1
        else:
            epoch, start = self._passes, 0
            self._passes += 1
        yield from self.batches(epoch, start)

    def state_dict(self) -> dict[str, Any]:
        """Give the module's state, for a loader that was passed to `fit` without its module."""
        return self.module.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the module's state."""
        self.module.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "source": ByValue(self.source)}


class FeedModule(LightningDataModule):
    """A LightningDataModule whose loaders are Feeds. Subclasses make them with `set_feeds`."""

    def __init__(self, *, shuffle: bool, num_workers: int, seed: int | None) -> None:
        super().__init__()
        self.shuffle = shuffle
        self.num_workers = self.count("num_workers", num_workers, least=0)
        self.feeds: dict[str, dict[str, Feed]] = {}
        self._seed_given = seed is not None
        self._seed = torch.initial_seed() if seed is None and "PL_GLOBAL_SEED" in os.environ else seed

    @property
    def seed(self) -> int:
        """The seed given, or else torch's own, as `seed_everything` sets it."""
        if self._seed is None:
            self._seed = torch.initial_seed()
        return int(self._seed)

    @property
    def shard(self) -> Shard:
        """This process's place among those that share the data."""
        if self.trainer is not None:
            return Shard(self.trainer.global_rank, self.trainer.world_size)
        return Shard(own_rank(), world_size())

    def count(self, name: str, value: Any, least: int = 1) -> int:
        """Check an argument that counts something."""
        return check_count(type(self).__name__, name, value, least)

    def set_feeds(self, stage: str, given: Any, make: Callable[[str, Any], Feed]) -> None:
        """Make a stage's feeds from their names and datasets; a single one has the empty name."""
        if not isinstance(given, Mapping):
            given = {} if given is None else {"": given}
        elif stage == "train" or "input" in given:
            raise TypeError(
                f"{type(self).__name__}: `{stage}` is a mapping, which names several evaluation sets. For "
                "fields that share their first axis use tnl.TensorDataset, and for one sample a list of one."
            )
        self.feeds[stage] = {str(name): make(str(name), source) for name, source in given.items()}
        if stage == "val" and type(self).val_dataloader is FeedModule.val_dataloader:
            vars(self).pop("val_dataloader", None)
            if not given:
                # Lightning validates if the method is overridden, and takes this for the inherited one.
                missing = functools.partial(self._loaders, "val")
                vars(self)["val_dataloader"] = functools.wraps(LightningDataModule.val_dataloader)(missing)

    def train_dataloader(self) -> Any:
        """Give the training loader, whose passes are successive epochs."""
        return self._loaders("train")

    def val_dataloader(self) -> Any:
        """Give the validation loader, or a mapping of them by name."""
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        """Give the test loader, or a mapping of them by name."""
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        """Give the prediction loader, or a mapping of them by name."""
        return self._loaders("predict")

    def _loaders(self, stage: str) -> Feed | dict[str, Feed]:
        feeds = self.feeds.get(stage)
        if not feeds:
            raise ValueError(f"{type(self).__name__} has no {stage} data; pass `{stage}=` when you build it.")
        if self.shard.world > 1 and in_process_group():
            seeds = [self.seed]
            torch.distributed.broadcast_object_list(seeds)
            self._seed = seeds[0]
        return feeds.get("", feeds)

    def state_dict(self) -> dict[str, Any]:
        """Give the seed, and the layout of the epoch that the Trainer's position refers to."""
        feed = self.feeds.get("train", {}).get("")
        untrained = self.trainer is not None and self.trainer.fit_loop.total_batch_idx < 0
        layout = {} if feed is None or untrained else {"shuffle": self.shuffle, **feed.layout()}
        return {"format": FORMAT, "seed": self.seed, "layout": layout}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the checkpoint's seed; when training resumes, refuse data that is laid out differently."""
        if state_dict["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint's data state has format {state_dict['format']}, and this release reads up "
                f"to {FORMAT}; upgrade tn-lightning."
            )
        if not self._seed_given:
            self._seed = state_dict["seed"]
        if not state_dict["layout"] or (self.trainer is not None and self.trainer.state.fn != "fit"):
            return
        then = {"seed": state_dict["seed"], **state_dict["layout"]}
        now = {"seed": self.seed, "shuffle": self.shuffle, **self.feeds["train"][""].layout()}
        changes = [
            f"{key} was {then[key]} and is {now.get(key)}" for key in then if then[key] != now.get(key)
        ]
        if changes:
            raise ValueError(
                f"{type(self).__name__}: cannot resume, since {'; '.join(changes)}. Restore these settings, "
                "or start from the weights alone: build the engine with `load_from_checkpoint(path, "
                "network=..., criterion=...)` and fit without `ckpt_path`."
            )

    def teardown(self, stage: str) -> None:
        """End the passes that the Trainer left unfinished, and their workers."""
        for batches in list(_open_passes.pop(self, ())):
            batches.close()

    def on_exception(self, exception: BaseException) -> None:
        """Leave no worker behind."""
        self.teardown("")


# Kept outside the modules, since a generator cannot be pickled.
_open_passes: "weakref.WeakKeyDictionary[FeedModule, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()
