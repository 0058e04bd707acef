"""One run of a config, from its folder to its report."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import registry
from .._internal import rng
from .._internal.distributed import is_rank_zero
from .._internal.tensorboard import forget_from, writers
from ..config.errors import ConfigError, blame, blame_layers
from ..config.experiment import Experiment, Saving
from ..config.tree import as_list, merge
from ..data.loading.module import EpochDataModule
from ..engine import Engine
from ..log import Log
from ..recipes import Recipe
from . import processes, trained
from .console import EPOCH_RESTARTS, say
from .folder import RunFolder, checkpoint_at
from .folder_lock import claim
from .hyperparameters import Hyperparameters
from .progress import Progress
from .resume import find_requeued, find_resumable
from .saver import Saver, StoppedAndSaved
from .signals import Signals
from .start import Start, prepare

_DEFAULT_ROOT = "lightning_logs"
_DEFAULTS = {"devices": 1, "enable_model_summary": False}


class Run:
    """Builds an experiment, gives it a folder and a Trainer, and runs its stages.

    Args:
        command: "run", "fit", "validate", "test" or "predict".
        config: The whole config.
        resume: True to continue the newest run of the experiment if there is one, or the run to continue.
        arguments: The command line, for the run's provenance.
    """

    folder: RunFolder
    start: Start
    trainer: Trainer

    def __init__(
        self,
        command: str,
        config: Mapping[str, Any],
        resume: bool | RunFolder = False,
        arguments: Sequence[str] = (),
    ) -> None:
        self.command, self.training, self.arguments = command, command in ("run", "fit"), list(arguments)
        self.experiment = Experiment(processes.as_launched(config))
        name, root = self.experiment.get("name"), self.experiment.setting("default_root_dir")
        if name in ("", ".", "..") or Path(name).name != name:
            raise ConfigError(f"name: {name!r} is not allowed; give a folder's name, without a path.")
        self.runs = Path(root or _DEFAULT_ROOT).expanduser() / name
        folders = [resume] if isinstance(resume, RunFolder) else RunFolder.existing(self.runs)
        self.earlier = find_resumable(folders, self.experiment) if resume else None
        if self.training and not resume and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
            self.earlier = find_requeued(folders, self.experiment)
        if self.earlier:
            self.experiment = self.earlier.continued(self.experiment)
        recipe = self.experiment.get("recipe")
        with blame("recipe"):
            self.recipe: Recipe = registry.load("recipes", recipe)() if recipe else Recipe()
        self._was_extended = bool((config.get("provenance") or {}).get("extended"))

    def execute(self) -> None:
        """Do what the command says.

        Raises:
            Stopped: After a signal.
        """
        parent = self.runs if self.training else self.runs.with_name(f"{self.runs.name}-{self.command}")
        with (
            Signals() as self.signals,
            claim(parent, self.earlier.folder if self.earlier else None, self._has_begun) as self.folder,
            self.experiment.applied(),
            blame_layers(),
        ):
            self.experiment.log_dir = str(self.folder.path)
            stage = "fit" if self.training else self.command
            self.start = prepare(self.experiment, stage, self.earlier, self.runs)
            self.engine, self.data = self.start.engine, self.start.data
            self._make_trainer()
            restore_generators = rng.save_point()
            if self.training:
                self._fit()
            else:
                _say(f"Weights: {self.start.weights or 'untrained, since no run has this name yet'}")
                self._evaluate(stage, self.start.checkpoint)
            restore_generators()  # A `setup` that splits at random runs again, and must split alike.
            if self.command == "run" and self._has_test_data():
                # Under SLURM, Lightning reads None as the hpc_ckpt file that an old folder may hold.
                resumed = self.earlier and self.start.checkpoint
                self._evaluate("test", checkpoint_at(self.folder.path) if resumed else None)
            if self.trainer.is_global_zero:
                self._report()
            self.trainer.strategy.barrier()

    def _has_begun(self) -> bool:
        stepped = self.training and hasattr(self, "trainer") and self.trainer.global_step > 0
        return stepped or (hasattr(self, "folder") and any(self.folder.path.rglob("*.ckpt")))

    def _make_trainer(self) -> None:
        given = self.experiment.settings("trainer")
        with blame("data"):
            planned = _DEFAULTS | (self.recipe.plan(given, self.data) if self.training else {})
        kept = self.earlier.planned if self.earlier else {}
        planned = {name: kept.get(name, value) for name, value in planned.items() if name not in given}
        self._config = merge(self.experiment.dump(), {"trainer": planned})
        self._planned = [*planned, *(name for name in given if name in kept and kept[name] == given[name])]
        settings: dict[str, Any] = planned | given | {"default_root_dir": self.folder.path}
        settings |= {"logger": self._loggers(settings) or False, "callbacks": self._callbacks(settings)}
        with blame("trainer"):
            self.trainer = Trainer(**settings)
        processes.check_rank(self.trainer)
        self.signals.take_over(self.trainer)
        if self.earlier is None and self.trainer.is_global_zero:
            self._save_config()

    def _callbacks(self, settings: Mapping[str, Any]) -> list[Callback]:
        callbacks = [*as_list(settings.get("callbacks")), Hyperparameters(self._config)]
        wants_bar = settings.get("enable_progress_bar") is not False and not settings.get("barebones")
        if wants_bar and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks.append(Progress())
        if self.training and settings.get("enable_checkpointing") is not False:
            saving = Saving(**self.experiment.settings("checkpoint"))
            stays_stopped = self.earlier is not None and not self.earlier.has_other_time
            saver = Saver(self.folder, saving, self.signals, self._begin, stays_stopped)
            callbacks += [trained.References(self.experiment), saver]
        return callbacks

    def _loggers(self, settings: Mapping[str, Any]) -> list[Logger]:
        given, folder = settings.get("logger"), self.folder.path
        if given is None or given is True:
            given = TensorBoardLogger(folder.parent, "", folder.name, default_hp_metric=False)
        views = self.experiment.get("logs")
        return as_list(given or None) + ([Log(on_flush=views, save_dir=folder)] if views else [])

    def _save_config(self) -> None:
        history = self.earlier.extensions(self.start.step) if self.earlier else []
        self.folder.save_config(
            self._config, arguments=self.arguments, planned=self._planned, extended=history
        )

    def _begin(self) -> None:
        """Make a continued run's folder this run's, now that its checkpoint has accepted the config."""
        if self.earlier is not None:
            self._save_config()
            for writer in writers(self.trainer) if self.start.checkpoint is None else ():
                forget_from(writer, 0)

    def _fit(self) -> None:
        trainer, checkpoint, step = self.trainer, self.start.checkpoint, self.start.step
        if checkpoint is not None:
            _say(f"Resuming from {checkpoint}, at step {step}.")
            if self.earlier and self.earlier.lengths:
                _say(f"Changed: {self.earlier.describe()}.")
        elif self._was_extended:
            _say("This config's run was extended; one of that length from the start may end otherwise.")
        if not (isinstance(self.engine, Engine) or isinstance(self.data, EpochDataModule)):
            warnings.filterwarnings("default", EPOCH_RESTARTS)
        try:
            trainer.fit(self.engine, datamodule=self.data, ckpt_path=checkpoint, weights_only=True)
        except StoppedAndSaved:
            _say(f"\nStopped at step {trainer.global_step} and saved {self.folder.last}.")
            _say("Add --resume to the same command to go on.")
            raise
        except ValueError as error:
            if checkpoint is not None and trainer.global_step == 0:  # The checkpoint was refused.
                error.add_note(f"A new run with --weights {checkpoint} takes the weights alone.")
            raise
        if self.earlier and trainer.global_step == step:
            self.earlier.refuse_if_past_its_end(trainer)
        if checkpoint is not None and trainer.global_step == step and trainer.should_stop:
            _say("That run was stopped early, and stays so. --ckpt_path without what stopped it trains on.")

    def _has_test_data(self) -> bool:
        data: Any = self.engine if self.data is None else self.data
        if type(data).test_dataloader is not EpochDataModule.test_dataloader:
            return is_overridden("test_dataloader", data)
        if data.test is None:
            data.setup("test")
        return data.test is not None

    def _evaluate(self, stage: str, checkpoint: Path | None) -> None:
        options: dict[str, Any] = {"datamodule": self.data, "ckpt_path": checkpoint, "weights_only": True}
        if stage == "predict":
            predictions = self.trainer.predict(self.engine, **options)
            if self.trainer.is_global_zero:
                say(f"Predictions: {self.recipe.write_predictions(predictions, self.data, self.folder.path)}")
            return
        results = getattr(self.trainer, stage)(self.engine, verbose=False, **options)
        for name, value in {name: value for each in results for name, value in each.items()}.items():
            _say(f"{name}: {value:.6g}")

    def _report(self) -> None:
        if self.command == "run" and (report := self.recipe.report(self.engine, self.data)):
            say(f"\n{report}\n")
        if self.folder.last.exists():
            self.folder.previous.unlink(missing_ok=True)
            say(f"Checkpoint: {self.folder.last}")
        for logger in self.trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                say(f"TensorBoard logs: {Path(logger.log_dir)}")
        say(f"Config: {self.folder.config}")


def _say(text: str) -> None:
    if is_rank_zero():
        say(text)
