"""One run of a config, from its folder to its report."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from .. import registry
from .._internal.distributed import is_rank_zero
from ..config.errors import ConfigError, blame, blame_layers
from ..config.experiment import Experiment, Saving
from ..config.tree import as_list, merge
from ..data.loading.module import EpochDataModule
from ..log import Log
from ..recipes import Recipe
from . import processes
from .console import say
from .folder_lock import claim
from .hyperparameters import Hyperparameters
from .progress import Progress
from .resume import find_run, find_trained
from .saver import Saver, Stopped
from .start import Start, prepare

_DEFAULT_ROOT = "lightning_logs"
_DEFAULTS = {"devices": 1, "enable_model_summary": False}


class Run:
    """Builds an experiment, gives it a folder and a Trainer, and runs its stages.

    Args:
        command: "run", "fit", "validate", "test" or "predict".
        base: A recipe's config, or defaults.
        changes: The user's files and flags, in order.
        resume: Whether to continue an earlier run, if there is one.
    """

    trainer: Trainer

    def __init__(
        self, command: str, base: dict[str, Any], changes: list[dict[str, Any]], resume: bool = False
    ) -> None:
        self.command, self.training = command, command in ("run", "fit")
        self.experiment = Experiment(functools.reduce(merge, changes, merge({}, base)))
        name, root = self.experiment.get("name"), self.experiment.setting("default_root_dir")
        if name in ("", ".", "..") or Path(name).name != name:
            raise ConfigError(f"name: {name!r} is not allowed; give a folder's name, without a path.")
        self.parent = Path(root or _DEFAULT_ROOT).expanduser() / (
            name if self.training else f"{name}-{command}"
        )
        asked = self.experiment.dump()
        self.earlier = find_run(self.parent, changes, asked) if resume else None
        self._trained = None if self.training else find_trained(self.parent.with_name(name), changes, asked)
        if self.earlier is not None:
            self.experiment = Experiment(self.earlier.config)
        recipe = self.experiment.get("recipe")
        with blame("recipe"):
            self.recipe: Recipe = registry.load("recipes", recipe)() if recipe else Recipe()

    def execute(self) -> None:
        """Do what the command says."""
        earlier = self.earlier.folder if self.earlier else None
        with claim(self.parent, earlier, self._has_begun) as self.folder, blame_layers():
            self.experiment.log_dir = str(self.folder.path)
            self.engine, self.data = self.experiment.build()
            start = prepare(self.experiment, self.earlier, self._trained)
            self.trainer = self._trainer(start)
            if not self.training:
                source = start.checkpoint or self.experiment.get("weights")
                self._say(f"Weights: {source or 'untrained, since there is no run of this network yet'}")
                self._evaluate(self.command, start.checkpoint)
            elif not start.finished:
                self._fit(start)
            if self.command == "run" and self._has_test_data():
                self._evaluate("test", start.checkpoint if start.finished else None)
            if self.trainer.is_global_zero:
                self._report()
            self.trainer.strategy.barrier()

    def _has_begun(self) -> bool:
        stepped = self.training and hasattr(self, "trainer") and self.trainer.global_step > 0
        return stepped or (hasattr(self, "folder") and any(self.folder.path.rglob("*.ckpt")))

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            say(text)

    def _trainer(self, start: Start) -> Trainer:
        launched = processes.launcher_settings(self.experiment.setting("strategy"))
        given = self.experiment.settings("trainer") | launched
        with blame("data"):
            planned = _DEFAULTS | (self.recipe.plan(given, self.data) if self.training else {})
        planned = {name: value for name, value in planned.items() if name not in given}
        resolved = merge(self.experiment.dump(), {"trainer": planned | launched})

        settings: dict[str, Any] = planned | given
        callbacks = [*as_list(settings.get("callbacks")), Hyperparameters(resolved)]
        wants_bar = settings.get("enable_progress_bar") is not False and not settings.get("barebones")
        if wants_bar and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks.append(Progress())
        if self.training and settings.get("enable_checkpointing") is not False:
            saving = Saving(**self.experiment.settings("checkpoint"))
            restarted = self.earlier is not None and start.checkpoint is None
            callbacks.append(Saver(self.folder, saving, resolved if self.earlier else None, restarted))
        settings |= {"logger": self._loggers(settings.get("logger")) or False, "callbacks": callbacks}
        settings["default_root_dir"] = self.folder.path
        with blame("trainer"):
            trainer = Trainer(**settings)
        if self.earlier is None and is_rank_zero():
            self.folder.save_config(resolved)
        return trainer

    def _loggers(self, given: Any) -> list[Any]:
        if given is None or given is True:
            place = (self.parent.parent, self.parent.name, self.folder.version)
            given = TensorBoardLogger(*place, default_hp_metric=False)
        views = self.experiment.get("logs")
        return as_list(given or None) + ([Log(on_flush=views, save_dir=self.folder.path)] if views else [])

    def _fit(self, start: Start) -> None:
        if start.checkpoint is not None:
            self._say(f"Resuming from {start.checkpoint}, at step {start.step}.")
        if self.earlier is not None and self.earlier.own_settings:
            self._say(f"From its saved config: {' '.join(self.earlier.own_settings)}")
        try:
            self.trainer.fit(self.engine, datamodule=self.data, ckpt_path=start.checkpoint, weights_only=True)
        except Stopped:
            self._say(f"\nStopped at step {self.trainer.global_step} and saved {self.folder.last}.")
            self._say("Add --resume to the same command to go on.")
            self.trainer.strategy.barrier()
            raise
        except ValueError as error:
            if start.checkpoint is not None and self.trainer.global_step == 0:  # The checkpoint was refused.
                error.add_note(f"A new run with --weights {start.checkpoint} takes the weights alone.")
            raise

    def _has_test_data(self) -> bool:
        if isinstance(self.data, EpochDataModule) and self.data.train is not None:
            return self.data.test is not None
        absent = (LightningDataModule.test_dataloader, LightningModule.test_dataloader)
        return type(self.engine if self.data is None else self.data).test_dataloader not in absent

    def _evaluate(self, stage: str, checkpoint: str | None) -> None:
        options: dict[str, Any] = {"datamodule": self.data, "ckpt_path": checkpoint, "weights_only": True}
        if stage == "predict":
            predictions = self.trainer.predict(self.engine, **options)
            if self.trainer.is_global_zero:
                torch.save(predictions, self.folder.path / "predictions.pt")
            self._say(f"Predictions: {self.folder.path / 'predictions.pt'}")
            return
        results = getattr(self.trainer, stage)(self.engine, verbose=False, **options)
        for name, value in {name: value for each in results for name, value in each.items()}.items():
            self._say(f"{name}: {value:.6g}")

    def _report(self) -> None:
        if self.command == "run" and (report := self.recipe.report(self.engine, self.data)):
            say(f"\n{report}\n")
        if checkpoint := self.folder.newest_checkpoint():
            if checkpoint == self.folder.last:
                self.folder.previous.unlink(missing_ok=True)
            say(f"Checkpoint: {checkpoint}")
        for logger in self.trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                say(f"TensorBoard logs: {os.fspath(logger.log_dir)}")
        say(f"Config: {self.folder.config}")
