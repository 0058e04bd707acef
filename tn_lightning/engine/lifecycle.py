"""Following the Trainer through batches, epochs and checkpoints, for one engine."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer

from .._internal import rng
from . import checkpoint, plateau, processes
from .gradient_weighting import Window
from .loops import Cursor, rewrite_counters, set_log_step
from .reporting import Reporter
from .stage import Stage
from .stages import Stages

if TYPE_CHECKING:
    from .engine import Engine


class Conductor(Callback):
    """Fires an engine's hooks outside the batch, and keeps its position, stages and logs.

    It is the Trainer's first callback rather than the module's own hooks, because Lightning writes
    checkpoints before it calls those. All that belongs to a batch or an epoch is done by then.

    Attributes:
        random_state: Restored generator states, held until the callbacks of the run's start are done.
    """

    # Lightning skips a hook that is None, and spends microseconds on each empty one.
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.stages = Stages(engine)
        self.cursor = Cursor()
        self.window = Window()
        self.reporter = Reporter(engine)
        self.random_state: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None
        self._step_before = 0

    @classmethod
    def install(cls, engine: "Engine") -> "Conductor":
        """Put a Conductor first among the Trainer's callbacks. Evaluation keeps that of an earlier `fit`."""
        trainer: Any = engine.trainer
        own = [each for each in trainer.callbacks if isinstance(each, cls) and each.engine is engine]
        conductor = own[0] if own and trainer.state.fn != "fit" else cls(engine)
        trainer.callbacks = [conductor, *(each for each in trainer.callbacks if not isinstance(each, cls))]
        return conductor

    @property
    def training(self) -> Stage:
        """The training stage."""
        return self.stages["train"][0]

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.engine.hooks.follow(trainer.callbacks)  # type: ignore[attr-defined]
        if trainer.world_size > 1:
            processes.unpad_evaluation(trainer)
        self.stages.pop("val" if stage == "validate" else stage, None)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.engine.hooks.follow([])
        processes.pad_evaluation(trainer)

    # Training.

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        state = self.stages.open("train")[0].state
        self.cursor = Cursor(trainer.current_epoch, total_batches=trainer.fit_loop.total_batch_idx + 1)
        self.reporter.start(resumed=self._loaded is not None)
        if self._loaded is not None:
            checkpoint.load(self, self._loaded)
            self._loaded = None
        state.epoch, state.t = self.cursor.epochs, self.cursor.total_batches
        state.optimizer = trainer.optimizers[0]
        self.engine.hooks.on_start.fire(state)

    def _resume_randomness(self) -> None:
        if self.random_state is not None:
            rng.restore(self.random_state, self.engine.device)
            self.random_state = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._resume_randomness()
        self.cursor = Cursor(trainer.current_epoch, in_epoch=True, total_batches=self.cursor.total_batches)
        state = self.stages.open("train")[0].state
        state.epoch = self.cursor.epochs
        self.engine.hooks.on_start_epoch.fire(state, state.epoch + 1)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._resume_randomness()
        self.reporter.clock.data_arrived()
        self._step_before = trainer.global_step
        set_log_step(trainer, self._step_before)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if self.window.close(trainer, optimizer):
            self.reporter.before_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        cursor, stage, step = self.cursor, self.training, trainer.global_step
        cursor.in_epoch, cursor.may_validate, cursor.batches = True, True, batch_idx + 1
        cursor.exhausted = trainer.is_last_batch or cursor.batches >= trainer.num_training_batches
        cursor.total_batches = stage.state.t = cursor.total_batches + 1
        self.reporter.clock.batch_done()
        if step > self._step_before:
            self.reporter.after_update(stage)
            if self.window.take_updated():
                self.engine.hooks.on_update.fire(stage.state, step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._resume_randomness()
        set_log_step(trainer, trainer.global_step)
        stage = self.training
        self.reporter.end_epoch(stage)
        # Lightning also comes here when a run stops early; that epoch ends when it is resumed.
        if self.cursor.exhausted or trainer.is_last_batch:
            plateau.step(trainer, "epoch", self.cursor.validated)
            self.cursor = Cursor(trainer.current_epoch + 1, total_batches=self.cursor.total_batches)
            stage.state.epoch = self.cursor.epochs
            self.engine.hooks.on_end_epoch.fire(stage.state, stage.state.epoch)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        checkpoint.refuse_diverged(self)
        self.reporter.finish()
        self.engine.hooks.on_end.fire(self.training.state)

    # Evaluation.

    def _start(self, trainer: Trainer, name: str) -> None:
        fitting = trainer.state.fn == "fit"
        self._resume_randomness()
        set_log_step(trainer, self.reporter.step)
        stages = self.stages.open(name)
        for stage in stages:
            stage.state.epoch, stage.state.t = trainer.current_epoch, 0
            stage.state.optimizer = trainer.optimizers[0] if fitting else None
        if not fitting:
            self.engine.hooks.on_start.fire(stages[0].state)

    def _end(self, trainer: Trainer, name: str) -> None:
        if trainer.sanity_checking:
            del self.stages[name]
            return
        stages = self.stages[name]
        if name == "predict":
            lists = trainer.predict_loop.predictions
            for stage, batches in zip(stages, lists if len(stages) > 1 else [lists], strict=True):
                batches[:] = self.engine.merge_predictions(stage.loader, stage.gather_predictions(batches))
        else:
            self.reporter.end_evaluation(stages)
        if trainer.state.fn != "fit":
            self.engine.hooks.on_end.fire(stages[0].state)
            return
        self.cursor.may_validate, self.cursor.validated = False, True
        self.training.state.val_meters = stages[0].state.meters
        if not self.cursor.exhausted:
            self.reporter.mid_epoch(self.training)
        plateau.step(trainer, "step", validated=True)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "val")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end(trainer, "val")

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "test")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end(trainer, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "predict")

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end(trainer, "predict")

    # Checkpoints.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, saved: dict[str, Any]) -> None:
        if self._loaded is not None:  # The run had nothing left to do.
            saved[checkpoint.KEY] = self._loaded
        elif "train" in self.stages:
            saved[checkpoint.KEY] = checkpoint.save(self)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, saved: dict[str, Any]) -> None:
        self.reporter.loaded_step = saved.get("global_step", 0)
        if trainer.state.fn == "fit" and checkpoint.KEY in saved:
            self._loaded = saved[checkpoint.KEY]
            rewrite_counters(saved, checkpoint.cursor_of(self._loaded))
