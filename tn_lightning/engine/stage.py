"""Training, or the evaluation of one dataset: its loader, state, meters and loss."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from .._internal.distributed import all_gather
from .._internal.seekable import SeekableLoader
from ..meters import Meter
from ..meters.report import scalars
from .hooks import Hooks
from .loss import Weight
from .loss_totals import Entry, LossTotals, means
from .meter_inputs import MeterInputs, Update
from .own_step import OwnStep
from .samples import count_rows
from .state import State
from .tensorboard import Board


class Stage:
    """Training, or the evaluation of one dataset.

    A batch counts only at `commit`, so that a checkpoint from the middle of a batch holds nothing of it.

    Attributes:
        prefix: What its logged keys start with, as `val/` or `val/news/`.
        loader: The loader that it reads.
        has_own_step: Whether a subclass of the engine has written this stage's step.
        own_step: Follows that step through the running batch, until it calls the engine's.
        in_batch: Whether a batch has begun and is not committed.
        engine_stepped: Whether the engine's step has run on that batch.
    """

    def __init__(self, state: State, inputs: MeterInputs, has_own_step: bool) -> None:
        self.state, self.has_own_step = state, has_own_step
        self.prefix = f"{state.stage}/{state.dataset}/" if state.dataset else f"{state.stage}/"
        self.loader: Any = None
        self.seekable: SeekableLoader | None = None
        self.totals = LossTotals(must_be_finite=state.training)
        self.own_step: OwnStep | None = None
        self.in_batch = self.engine_stepped = False
        self._inputs = inputs
        self._entries: list[Entry] = []
        self._updates: list[Update] = []

    def open(self, loader: Any) -> None:
        """Start a pass over a loader, with empty meters. All processes must call this together."""
        if getattr(loader, "batched", None) is False:
            raise TypeError(
                "The Trainer was given a dataset of single samples; batch it with "
                "tnl.DataModule(train=dataset, batch_size=...)."
            )
        if loader is not self.loader:
            self.loader, self.seekable = loader, loader if isinstance(loader, SeekableLoader) else None
            if self.seekable is not None:
                self.seekable.attach(self.state.trainer)
        self.totals = LossTotals(must_be_finite=self.state.training)
        for meter in self.state.meters.values():
            meter.reset()

    def is_filler(self, index: int) -> bool:
        """Return whether a batch only keeps this process in step with others that still have data."""
        return self.seekable is not None and self.seekable.is_filler(index)

    def begin(self) -> None:
        """Start a batch."""
        self.in_batch, self.engine_stepped = True, False
        self._entries, self._updates = [], []

    def follow_own_step(self, hooks: Hooks, batch: Any) -> None:
        """Fire the hooks around a subclass's own step, if this stage has one."""
        if self.has_own_step:
            self.own_step = OwnStep(self.state, hooks, batch)

    def leave_own_step(self) -> None:
        """Stop following it."""
        if self.own_step is not None:
            self.own_step.close()
            self.own_step = None

    def hold_own_step(self, result: Any, step: int, index: int) -> bool:
        """Hold what a subclass's own step has returned, and return whether the batch was left to that."""
        own_step, state = self.own_step, self.state
        if own_step is None:
            return False
        self.leave_own_step()
        own_step.take(result)
        counts = not self.is_filler(index)
        state.weight = self.weight_of(*state.scored, state.sample) if counts else 0
        self.hold(step, state.loss, state.weight, measured=counts)
        return True

    def weight_of(self, output: Any, target: Any, sample: Any) -> Weight:
        """Return what a batch's loss is a mean over by default: its rows, less ignored targets."""
        return count_rows((output, sample)) if target is None else self.state.scorer.weight(output, target)

    def hold(self, step: int, loss: Weight | None, weight: Weight, measured: bool) -> None:
        """Keep a batch's share of the mean loss, and if `measured`, the parts and the meters' inputs."""
        state = self.state
        self._entries = [] if loss is None else [Entry("loss", loss, weight, step)]
        if measured:
            self._entries += [
                Entry(f"loss/{key}", part, state.weight, step) for key, part in state.parts.items()
            ]
            self._updates = self._inputs.updates(state)

    def commit(self) -> None:
        """Add what was held to the totals and the meters."""
        for entry in self._entries:
            self.totals.add(entry)
        for meter, arguments in self._updates:
            meter.update(*arguments)
        self.in_batch, self._entries, self._updates = False, [], []

    def pool(self) -> None:
        """Merge the meters over the processes after a pass, so that a hook may read them on one alone."""
        for meter in self.state.meters.values():
            if isinstance(meter, Meter) and self.state.trainer.world_size > 1:
                meter.sync()

    def metrics(self) -> dict[str, float]:
        """Return the mean losses and the meters' values over all processes, which must all call this."""
        self.totals.settle()
        metrics = means(all_gather(self.totals.epoch, self.state.trainer.world_size))
        for name, meter in self.state.meters.items():
            values = scalars(name, meter)  # A subclass's own step may have given a meter nothing.
            metrics |= {key: v for key, v in values.items() if not (self.has_own_step and math.isnan(v))}
        return {self.prefix + name: value for name, value in metrics.items()}

    def merge_predictions(self, batches: list[Any], indices: list[list[int]]) -> None:
        """Replace this process's predictions and their indices by those of all, in the dataset's order."""
        if self.seekable is not None:  # Only a data module's order is known; others' predictions stay apart.
            for own in (batches, indices):
                steps = itertools.zip_longest(*self.gather_batches(own))
                own[:] = [batch for step in steps for batch in step if batch is not None]

    def gather_batches(self, own: list[Any]) -> list[list[Any]]:
        """Return every process's list, which has one item for each batch, without the fillers' items."""
        kept = [item for index, item in enumerate(own) if not self.is_filler(index)]
        return all_gather(kept, self.state.trainer.world_size if self.seekable is not None else 1)

    # What a kind of engine adds.

    def step_metrics(self) -> dict[str, float]:
        """Return further values to log with the training loss."""
        return {}

    def draw(self, board: Board) -> None:
        """Add to TensorBoard after a pass. All processes must call this together."""
        board.meters(self.prefix, self.state.meters)

    def carried(self) -> Any:
        """Return what this process carries between training batches, as CPU tensors and primitives."""

    def load_carried(self, parts: list[Any]) -> None:
        """Restore what the processes of the saved run carried; their number may differ from this run's."""

    def close(self) -> None:
        """Free what only training needs."""


class Stages(dict[str, list[Stage]]):
    """By "train", "val", "test" and "predict": one Stage for each loader, made when it is first needed.

    Args:
        trainer: Has the loaders.
        new_stage: Makes a stage from its name and that of its dataset.
    """

    def __init__(self, trainer: Trainer, new_stage: Callable[[str, str], Stage]) -> None:
        super().__init__()
        self.trainer, self._new_stage = trainer, new_stage

    def __missing__(self, name: str) -> list[Stage]:
        return self.open(name)

    @property
    def train(self) -> Stage:
        """The training stage."""
        return self["train"][0]

    def make(self, name: str, datasets: Iterable[str]) -> list[Stage]:
        """Replace the stages of a name by empty ones."""
        self[name] = [self._new_stage(name, dataset) for dataset in datasets]
        return self[name]

    def open(self, name: str) -> list[Stage]:
        """Make the stages of a name ready for a pass over the Trainer's present loaders."""
        loaders = self.loaders(name)
        if name not in self or [stage.state.dataset for stage in self[name]] != list(loaders):
            self.make(name, loaders)
        for stage, loader in zip(self[name], loaders.values(), strict=True):
            stage.open(loader)
        return self[name]

    def loaders(self, name: str) -> dict[str, Any]:
        """Return the Trainer's loaders by their names; a single one has the empty name."""
        if name == "train":
            return {"": self.trainer.train_dataloader}
        loaders = getattr(self.trainer, f"{name}_dataloaders")
        if isinstance(loaders, Mapping):
            return {str(key): loader for key, loader in loaders.items()}
        if not isinstance(loaders, list | tuple):
            return {} if loaders is None else {"": loaders}
        return {str(index) if len(loaders) > 1 else "": loader for index, loader in enumerate(loaders)}
