"""What a run starts from: nothing, some weights, or a whole checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import LightningDataModule, LightningModule

from .._internal import rng
from ..config.errors import blame
from ..config.experiment import Experiment
from .checkpoints import load_weights, read_checkpoint
from .folder import RunFolder, checkpoint_at
from .resume import EarlierRun, find_trained
from .trained import restore_data, restore_references


@dataclass
class Start:
    """A built experiment.

    Attributes:
        engine: The model, with the weights that it starts from.
        data: The data module.
        weights: The file that those are from.
        checkpoint: The same file, if the Trainer is to restore the rest of it too.
        step: That checkpoint's step.
    """

    engine: LightningModule
    data: LightningDataModule | None
    weights: Path | None = None
    checkpoint: Path | None = None
    step: int = 0


def prepare(experiment: Experiment, stage: str, earlier: EarlierRun | None, runs: Path) -> Start:
    """Build an experiment and load its weights, refusing files that do not fit it.

    Args:
        experiment: The config.
        stage: "fit", "validate", "test" or "predict".
        earlier: The run to resume, whose checkpoint comes before any that the config names.
        runs: The folder in which an evaluation looks for its run, if the config names no checkpoint.
    """
    sources = {key: experiment.get(key) for key in ("ckpt_path", "weights")}
    if earlier and earlier.folder.checkpoints():
        sources = {"--resume": earlier.folder.path}
    elif stage != "fit" and not any(sources.values()):
        sources = {"the newest run": find_trained(RunFolder.existing(runs), experiment)}
    key = next((key for key, source in sources.items() if source), None)
    if key is None:
        return Start(*experiment.build())

    with blame(key):
        path = checkpoint_at(sources[key])
        saved = read_checkpoint(path)
    if earlier:
        earlier.refuse_fixed_length(saved, path)
    rng.seed(experiment.seed)
    if stage == "predict":
        restore_references(experiment, saved)
    if stage != "fit":
        restore_data(experiment, saved, stage)
    data, engine = experiment.get("data"), experiment.get("model")
    load_weights(engine, saved, path)
    if key == "weights":
        return Start(engine, data, path)
    return Start(engine, data, path, path, saved.get("global_step", 0))
