"""Rebuild a run's engine and data module from its checkpoint, without the training data."""

import contextlib
import copy
import io
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from .. import registry
from .._internal import rng
from ..config.errors import blame
from ..config.experiment import Experiment
from ..config.nodes import REFERENCE
from ..config.tree import CLASS, leaves, merge
from ..config.yaml_files import dump, parse, read
from ..data.datamodule import DataModule
from ..recurrent.datamodule import SequenceDataModule
from .checkpoints import load_weights, read_checkpoint
from .folder import NoRunError, RunFolder, checkpoint_at

_KEY = "tn_lightning_references"
_MODEL_KINDS = ("engines", "networks", "criteria", "optimizers", "schedulers", "meters")
_PLAIN = (bool, int, float, str, list, tuple, dict, torch.Tensor)


def load(run: str | os.PathLike[str]) -> LightningModule:
    """Return the engine of a run of the command, on the CPU, with its weights and in evaluation mode.

    The training data is not read. The run's config imports the code that it names, so trust it as a script.

    Args:
        run: A run's folder, `ROOT/NAME` for the newest run of that name, or a checkpoint. One that was copied
            out of its run will do if its model is made of installed plugins alone.

    Returns:
        The engine. Call it as its network, or give it to a Trainer.

    Raises:
        ValueError: If there is no such run, or its checkpoint is damaged.

    Example:
        >>> from tn_lightning.cli import main
        >>> main("run char-lstm --trainer.max_steps 1 --model.network.hidden 8".split())
        epoch 0 ...
        >>> engine = tnl.load("lightning_logs/char-lstm")
        >>> scores, state = engine(torch.zeros(5, 1, dtype=torch.long))
        >>> scores.shape[:2], engine.training
        (torch.Size([5, 1]), False)
    """
    with _opened(run, _model_config(run)) as (experiment, saved, path):
        needed = {each.partition(".")[0] for each in _references(experiment) - experiment.referred.keys()}
        if "data" in needed:
            restore_data(experiment, saved, None)
        engine: LightningModule = experiment.get("model")
        dtypes = _floating_types(saved["state_dict"])
        if len(dtypes) == 1 and dtypes != _floating_types(engine.state_dict()):  # As after "64-true".
            engine.to(*dtypes)
        engine.on_load_checkpoint(saved)
        load_weights(engine, saved, path)
    return engine.eval()


def load_data(
    run: str | os.PathLike[str], predict: str | os.PathLike[str] | None = None
) -> LightningDataModule:
    """Return a run's data module with what it has learnt from the training data, such as a vocabulary.

    Args:
        run: As for `load`.
        predict: The path of new input, for a data module that takes one. A Trainer can then predict on it.

    Returns:
        The data module. One without a `from_trained` method reads its training data again.
    """
    changes = {} if predict is None else {"data": {"predict": os.fspath(predict)}}
    with _opened(run, merge(read(RunFolder.at(run).config), changes)) as (experiment, saved, _):
        restore_data(experiment, saved, None if predict is None else "predict")
        return experiment.get("data")


def _model_config(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a run's config, or else a checkpoint's own, if that can choose no code and no file."""
    try:
        return read(RunFolder.at(run).config)
    except NoRunError:
        stored = read_checkpoint(path).get(_KEY, {}) if (path := Path(run).expanduser()).is_file() else {}
        config = _model_part(parse(stored.get("config", "{}"), str(run)))
        if "model" not in config or not _is_self_contained(config, {*stored["values"], *stored["arrays"]}):
            raise
        return config


def _model_part(config: dict[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in ("seed_everything", "values", "model") if name in config}


def _is_self_contained(config: dict[str, Any], stored: set[str]) -> bool:
    """Return whether a config has no import path, only a model's plugins, and only stored references."""
    plugins = {entry.name for entry in registry.entries() if entry.kind in _MODEL_KINDS}
    for key, text in leaves(config):
        if isinstance(text, str):
            paths = {path for _, path in REFERENCE.findall(text) if not path.startswith("values.")}
            if (
                paths - stored
                or "." in REFERENCE.sub("", text)
                or (key.endswith(CLASS) and text not in plugins)
            ):
                return False
    return True


@contextlib.contextmanager
def _opened(
    run: str | os.PathLike[str], config: dict[str, Any]
) -> Iterator[tuple[Experiment, dict[str, Any], Path]]:
    saved = read_checkpoint(path := checkpoint_at(run))
    folders = [os.getcwd(), config.get("provenance", {}).get("directory", os.getcwd())]
    config |= {"trainer": {}, "logs": []}  # So that their modules need not be there.
    with rng.seeded(0):  # Puts the generators back, also if a module draws as it is imported.
        experiment = Experiment(merge(config, {"import_from+": folders}))
        restore_references(experiment, saved)
        with experiment.applied():
            for seed in rng.seeders().values():  # Unlike `torch.manual_seed`, these leave an idle GPU alone.
                seed(experiment.seed)
            yield experiment, saved, path


def restore_data(experiment: Experiment, saved: dict[str, Any], stage: str | None) -> None:
    """Set an experiment's data module to one that reads only what a stage needs, if its class allows."""
    unused = {"predict": ("train", "val", "test"), None: ("train", "val", "test", "predict")}.get(stage, ())
    make = experiment.partial("data", without=unused)
    if make is None:
        return
    if hasattr(make.func, "from_trained") and (state := saved.get(make.func.__qualname__)):
        with blame("data"):
            experiment.referred["data"] = make.func.from_trained(state, stage, *make.args, **make.keywords)
    elif stage == "predict" and make.func in (DataModule, SequenceDataModule):
        with blame("data"):
            experiment.referred["data"] = make()


def restore_references(experiment: Experiment, saved: dict[str, Any]) -> None:
    """Have the model's references into the data stand for what they did in training."""
    stored = saved.get(_KEY, {})
    experiment.referred |= stored.get("values", {})
    for path, (items, dtype) in stored.get("arrays", {}).items():
        experiment.referred[path] = np.array(items, dtype)[()]


class References(Callback):
    """Stores in each checkpoint the model's config, and what references such as `${data.size}` stood for."""

    def __init__(self, experiment: Experiment) -> None:
        config = dump(_model_part(experiment.dump()))
        self.stored: dict[str, Any] = {"config": config, "values": {}, "arrays": {}}
        for path in _references(experiment):
            value = experiment.referred.get(path, self)
            if isinstance(value, np.ndarray | np.generic):
                kind, value = "arrays", (value.tolist(), value.dtype.str)
            else:
                kind = "values"
            if _is_loadable(value):
                self.stored[kind][path] = copy.deepcopy(value)  # The network may train a tensor in place.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self.stored


def _references(experiment: Experiment) -> set[str]:
    """Return the paths into the data that the model refers to, directly or through `values`."""
    config = experiment.dump()
    texts = [text for _, text in leaves([config["model"], config.get("values")]) if isinstance(text, str)]
    paths = {match[2] for text in texts for match in REFERENCE.finditer(text) if not match[1]}
    return {path for path in paths if path.partition(".")[0] in ("data", "datasets")}


def _is_loadable(value: object) -> bool:
    if not isinstance(value, _PLAIN) and value is not None:
        return False
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _floating_types(weights: dict[str, object]) -> set[torch.dtype]:
    return {
        each.dtype for each in weights.values() if isinstance(each, torch.Tensor) and each.is_floating_point()
    }
