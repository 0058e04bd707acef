"""A run is its whole config and its split: the command never takes one experiment for another."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.cli.support import SMALL_LSTM, saved

LINE = ("run", "classifier.yaml")
FOLDER = Path("lightning_logs/classifier/version_0")

OTHER_EXPERIMENTS = {
    "trainer.gradient_clip_val": 0.01,
    "trainer.precision": "bf16-mixed",
    "trainer.accumulate_grad_batches": 2,
    "trainer.limit_train_batches": 1,
    "trainer.val_check_interval": 1,
    "trainer.min_epochs": 2,
    "trainer.callbacks": "histograms",
    "trainer.devices": 2,
    "data.test": "${datasets.parts.val}",
    "datasets.parts.1.shuffle.seed": 1,
}


def test_a_resume_refuses_whatever_may_change_the_result(command):
    line = (*LINE, "--trainer.limit_train_batches", 1.0)
    command(*line)
    before = (FOLDER / "config.yaml").read_bytes()
    for key, value in OTHER_EXPERIMENTS.items():
        named = "data.batch_size" if key == "trainer.devices" else key
        for start in (line, ("run", FOLDER)):
            refusal = command(*start, f"--{key}", value, "--trainer.max_epochs", 3, "--resume").mistake
            assert refusal.startswith(named) and f"{FOLDER} is another experiment" in refusal
    assert list(FOLDER.parent.iterdir()) == [FOLDER] and (FOLDER / "config.yaml").read_bytes() == before


def test_a_resume_takes_what_cannot_change_the_result(command):
    first = command(*LINE)
    flags = "--trainer.log_every_n_steps 2 --trainer.accumulate_grad_batches 1 --trainer.devices 1"
    again = command(*LINE, *flags.split(), "--checkpoint.every_steps", 3, "--logs", "text", "--resume")
    assert (again.path("Checkpoint"), again.path("test/loss")) == (
        FOLDER / "checkpoints/last.ckpt",
        first.path("test/loss"),
    )


def test_a_run_of_another_length_never_reports_the_old_result(command):
    command(*LINE)
    assert "current_epoch=2" in command(*LINE, "--trainer.max_epochs", 1, "--resume").mistake
    for steps in (4, 10):
        assert "already at step 10" in command(*LINE, "--trainer.max_steps", steps, "--resume").mistake


def test_another_batch_size_goes_on_in_a_new_run_with_the_optimizer(command):
    command(*LINE)
    longer = command(*LINE, "--data.batch_size", 40, "--trainer.max_epochs", 3, "--ckpt_path", FOLDER)
    checkpoint = saved(longer.path("Checkpoint"))
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 12


def test_a_run_is_extended_with_another_batch_size_from_an_epochs_end_only(command):
    command(*LINE)
    other = (*LINE, "--resume", "--data.batch_size", 40)
    assert "another experiment" in command(*other).mistake
    assert "another experiment" in command("test", *LINE[1:], *other[3:], "--trainer.max_epochs", 3).mistake
    longer = command(*other, "--trainer.max_epochs", 3)
    checkpoint = saved(longer.path("Checkpoint"))
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 12
    assert "data.batch_size: was 16 and is 40" in longer.out and longer.path("Config").parent == FOLDER

    command(*LINE, "--trainer.max_steps", 3)
    assert "inside an epoch" in command(*other[:-1], 8, "--trainer.max_steps", 9).mistake
    assert command(*other, "--trainer.max_epochs", 4).path("Config").parent == FOLDER


def test_more_data_that_no_split_touches_is_trained_on(command):
    line = (*LINE, "--data.train", "${datasets.source}", "--data.val", "null", "--data.test", "null")
    command(*line)
    with np.load("points.npz") as arrays:
        more = {name: np.concatenate([array, array[:60]]) for name, array in arrays.items()}
    np.savez("points.npz", **more)
    assert (
        saved(command(*line, "--resume", "--trainer.max_epochs", 3).path("Checkpoint"))["global_step"] == 24
    )


def test_nothing_of_another_run_is_executed(command):
    mine = command(*LINE)
    theirs = FOLDER.with_name("version_1")
    shutil.copytree(FOLDER, theirs)
    (theirs / "marker.py").write_text("open('ran', 'w').close()")
    config = yaml.safe_load((theirs / "config.yaml").read_text())
    config["model"]["network"] = {"class_path": "marker.Net"}
    (theirs / "config.yaml").write_text(yaml.dump(config | {"import_from": [str(theirs.absolute())]}))
    FOLDER.with_name("version_2").mkdir()
    FOLDER.with_name("version_2").joinpath("config.yaml").write_text("[")
    for line in (
        ("test", "--config", "classifier.yaml", "--ckpt_path", FOLDER),
        ("test", "--config", "classifier.yaml"),
        ("test", FOLDER),
        (*LINE, "--resume"),
    ):
        assert command(*line).path("test/loss") == mine.path("test/loss")
    assert not Path("ran").exists() and "marker" not in sys.modules


def test_a_seedless_split_is_tested_as_its_run_made_it_or_refused(command):
    config = Path("classifier.yaml")
    config.write_text(config.read_text().replace("shuffle: {seed: 0}", "shuffle"))
    trained = command(*LINE, "--seed_everything", 1)
    assert "seed_everything: was 1 and is 0" in command("test", "--config", config).mistake
    assert "another split" in command("test", "--config", config, "--ckpt_path", FOLDER).mistake
    assert command("test", FOLDER).path("test/loss") == trained.path("test/loss")


def test_a_file_in_another_row_order_is_refused_and_a_new_one_is_tested(command):
    command(*LINE)
    with np.load("points.npz") as arrays:
        np.savez("new.npz", **{name: array[:7] for name, array in arrays.items()})
        np.savez("reversed.npz", **{name: array[::-1] for name, array in arrays.items()})
    assert command("test", FOLDER, "--data.test", "{class_path: npz, path: new.npz}").path("test/loss")
    Path("reversed.npz").replace("points.npz")
    for line in ((*LINE, "--resume"), (*LINE, "--resume", "--trainer.max_epochs", 3), ("test", FOLDER)):
        assert "another split" in command(*line).mistake


@pytest.mark.parametrize("documents", ["paragraphs", "stream"])
def test_a_changed_corpus_is_refused_and_another_file_is_tested_whole(command, documents):
    line = ("run", "char-lstm", *SMALL_LSTM, "--data.documents", documents, "--trainer.max_steps", 2)
    run, text = command(*line).path("Config").parent, Path("text.txt")
    text.write_text(f"the cat sat\n\n{text.read_text()}")
    for again in (("test", run), ("validate", run), (*line, "--resume")):
        assert "another split" in command(*again).mistake
    assert "--data.test" in command("test", run).mistake
    text.rename("other.txt")
    assert command("test", run, "--data.test", "other.txt").path("test/loss")


RANDOM_SPLIT = """
import lightning, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset, random_split

class Data(lightning.LightningDataModule):
    def setup(self, stage):
        with np.load("points.npz") as arrays:
            points = TensorDataset(torch.tensor(arrays["input"]).float(), torch.tensor(arrays["target"]))
        self.train, self.test = random_split(points, [0.8, 0.2])
        with open("splits.txt", "a") as file:
            print(self.test.indices, file=file)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=16, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=16)

class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""


def test_a_setup_that_splits_at_random_splits_alike_for_every_stage(command):
    Path("own.py").write_text(RANDOM_SPLIT)
    line = (*LINE, "--data", "own.Data")
    assert command(*line).path("test/loss") == command("test", FOLDER).path("test/loss")
    assert command(*line, "--resume", "--trainer.max_epochs", 3).status == 0
    splits = Path("splits.txt").read_text().splitlines()
    assert len(splits) == 5 and len(set(splits)) == 1


@pytest.mark.parametrize("flags", [(), ("--model", "own.Plain")], ids=["engine", "plain"])
def test_it_warns_of_a_restarted_epoch_only_where_that_is_true(command, flags):
    Path("own.py").write_text(RANDOM_SPLIT)
    line = ("fit", "classifier.yaml", "--data", "own.Data", *flags, "--resume", "--trainer.max_steps")
    command(*line, 3)
    resumed = command(*line, 8)
    assert resumed.status == 0 and ("before the epoch ended" in resumed.err) == bool(flags)
