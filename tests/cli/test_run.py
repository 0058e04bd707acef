"""Whole runs of configs and of the char-lstm recipe."""

import contextlib
import io
import json
import math
import shutil
import sys
import warnings
from importlib import metadata
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import tn_lightning as tnl
from tests.cli.support import SMALL_LSTM, assert_same_weights, curves, finish, saved, start
from tests.support import events
from tn_lightning.config import read
from tn_lightning.recipes.char_lstm.recipe import CharLSTM
from tn_lightning.recipes.schedule import warmup_cosine
from tn_lightning.testing.resume import QUIET


def test_the_default_recipe_trains_reports_and_prints_no_noise():
    outcome = finish(
        start("run", "char-lstm", "--trainer.max_steps", "30", "--trainer.default_root_dir", "a b")
    )
    assert (outcome.status, outcome.err) == (0, "")
    assert "30/30" in outcome.out and "LSTM backend: " in outcome.out and "Sample:\n" in outcome.out
    assert "\x1b" not in outcome.out and "it/s" not in outcome.out and outcome.out.count("  val/loss ") == 6
    assert "Tip" not in outcome.out and "Warning" not in outcome.out
    logs = outcome.path("TensorBoard logs")
    assert logs == Path("a b/char-lstm/version_0")
    assert list(logs.rglob("*.ckpt")) == [outcome.path("Checkpoint")]
    assert saved(outcome.path("Checkpoint"))["global_step"] == 30
    scalars = curves(logs)
    assert {
        f"{stage}/{name}" for stage in ("train", "val", "test") for name in ("loss", "perplexity")
    } <= set(scalars)
    assert "hp_metric" not in scalars
    assert len(scalars["val/loss"]) == 6 and scalars["val/loss"][-1][1] < scalars["val/loss"][0][1] - 0.2
    assert scalars["test/perplexity"][0][1] == pytest.approx(math.exp(scalars["test/loss"][0][1]), rel=1e-4)
    assert b"model.network.hidden" in b"".join(each.read_bytes() for each in logs.glob("events*"))


@pytest.mark.parametrize("steps", [1, 10])
def test_words_train_for_any_number_of_steps_and_generate(command, steps):
    checkpoint = command(
        "run", "char-lstm", *SMALL_LSTM, "--data.symbols", "words", "--trainer.max_steps", steps
    )
    line = ("generate", checkpoint.path("Checkpoint"), "--prompt", "the cat", "--length", 30, "--seed", 1)
    text = command(*line).out
    assert text.startswith("the cat") and set(text.split()) <= set(Path("text.txt").read_text().split())
    assert command(*line).out == text


def test_users_text_never_reaches_the_terminal_as_a_control_sequence(command):
    Path("text.txt").write_text("\n\n".join(["\x1b[2J\x1b]0;title\x07 \x9b0m \u202e é"] * 80), "utf-8")
    outcome = command(
        "run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps=6", "--trainer.enable_progress_bar=false"
    )
    for text in (outcome.out, command("generate", outcome.path("Checkpoint"), "--prompt", "\x1b[2J").out):
        assert r"\x1b" in text and not set(text) & set("\x1b\x07\x9b\u202e")
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as narrow:
        command("generate", outcome.path("Checkpoint"), "--prompt", "é", "--length", 0)
    assert narrow.buffer.getvalue().strip() == rb"\xe9"


class _Batches:
    def __init__(self, count):
        self.train_dataloader = lambda: range(count)


def test_the_recipe_fits_its_length_to_the_text_and_validates_early_on_a_large_one():
    plan = CharLSTM().plan
    assert plan({}, _Batches(10))["max_steps"] == 120
    assert plan({}, _Batches(10**6))["val_check_interval"] <= 500
    assert plan({"max_epochs": 1}, _Batches(10**6))["val_check_interval"] == 500
    for limit in ({"max_epochs": 50}, {"max_steps": 10**5}):
        assert "max_steps" not in plan(limit, _Batches(100))
    assert "check_val_every_n_epoch" not in plan({"val_check_interval": 0.5}, _Batches(100))


@pytest.mark.parametrize("total", [1, 2, 10, 200])
def test_the_schedule_rises_to_its_peak_and_falls_to_its_floor(total):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, rates = warmup_cosine(optimizer, total), []
    for _ in range(total):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    peak = total // 10
    assert rates[peak] == pytest.approx(2) and rates[-1] == pytest.approx(0.04 if total > 1 else 2)
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(
        rates[peak:], reverse=True
    )


def test_a_config_trains_as_the_same_experiment_in_python_does(command):
    checkpoint = command("fit", "--config", "classifier.yaml", "--seed_everything", 7).path("Checkpoint")
    arrays = np.load("points.npz")
    samples = tnl.TensorDataset({"input": arrays["input"].astype("f4"), "target": arrays["target"]})
    arrays.close()
    parts = samples.shuffle(seed=0).split({"train": 0.8, "val": 0.1, "test": 0.1})
    torch.manual_seed(7)
    network = torch.nn.Linear(4, 3)
    engine = tnl.OptimEngine(network, torch.nn.CrossEntropyLoss(), lambda each: torch.optim.Adam(each, 0.1))
    data = tnl.DataModule(parts["train"], parts["val"], batch_size=16, seed=7)
    lightning.Trainer(**QUIET, max_epochs=2, enable_checkpointing=False).fit(engine, data)
    torch.testing.assert_close(saved(checkpoint)["state_dict"], engine.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("line", [("classifier.yaml",), ("char-lstm", *SMALL_LSTM)], ids=["file", "recipe"])
def test_the_saved_config_has_seed_and_versions_and_reproduces_the_run(command, line):
    first = command("run", *line, "--seed_everything", 5, "--trainer.max_steps", 9)
    config = read(first.path("Config"))
    assert config["seed_everything"] == 5 and config["model"]["optimizer"]["eps"] == 1e-8
    assert config["provenance"]["packages"]["torch"] == metadata.version("torch")
    second = command("run", first.path("Config"))
    assert second.path("Checkpoint") != first.path("Checkpoint")
    assert_same_weights(first.path("Checkpoint"), second.path("Checkpoint"))
    assert ("Sample:" in second.out) == ("char-lstm" in line)
    with pytest.raises(AssertionError):
        assert_same_weights(
            first.path("Checkpoint"),
            command("run", first.path("Config"), "--seed_everything", 6).path("Checkpoint"),
        )


def test_a_printed_config_runs_as_the_flags_do_and_printing_writes_nothing(command):
    line = ("run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps", 4)
    Path("printed.yaml").write_text(command(*line, "--print_config").out)
    assert not Path("lightning_logs").exists()
    assert_same_weights(command(*line).path("Checkpoint"), command("run", "printed.yaml").path("Checkpoint"))


def test_swapping_the_dataset_or_a_meter_is_one_line(command):
    np.savez("zeros.npz", input=np.zeros((50, 4)), target=np.zeros(50, int))
    config = Path("classifier.yaml")
    config.write_text(config.read_text().replace("path: points.npz", "path: zeros.npz"))
    assert "test/error@1: 0\n" in command("run", config, "--model.meters.error.topk", "[1, 2]").out
    config.write_text(config.read_text().replace("error: class-error", "surprise: perplexity"))
    assert "test/surprise: 1." in command("run", config).out


def test_validate_test_and_predict_use_the_checkpoint(command):
    trained = command("run", "classifier.yaml")
    given = ("--config", trained.path("Config"), "--ckpt_path", trained.path("Checkpoint"))
    assert command("test", *given).path("test/loss") == trained.path("test/loss")
    last = curves(trained.path("TensorBoard logs"))["val/loss"][-1][1]
    assert float(str(command("validate", *given).path("val/loss"))) == pytest.approx(last, rel=1e-4)
    predictions = saved(
        command("predict", *given, "--data.predict", "${datasets.source}").path("Predictions")
    )
    weights = saved(trained.path("Checkpoint"))["state_dict"]
    with np.load("points.npz") as arrays:
        wanted = torch.tensor(arrays["input"]).float() @ weights["network.weight"].T + weights["network.bias"]
    torch.testing.assert_close(torch.cat(predictions), wanted)
    assert "does not fit" in command("test", *given, "--model.network.out_features", 5).mistake


def test_evaluation_without_a_checkpoint_takes_the_run_of_that_experiment_and_says_so(command):
    assert "Weights: untrained" in command("test", "--config", "classifier.yaml").out
    first = command("run", "classifier.yaml")
    second = command("run", "classifier.yaml", "--model.optimizer.lr", 0.001)
    for config, run in (("classifier.yaml", first), (second.path("Config"), second)):
        tested = command("test", "--config", config)
        assert (tested.path("Weights"), tested.path("test/loss")) == (
            run.path("Checkpoint"),
            run.path("test/loss"),
        )
    refusal = command("test", "classifier.yaml", "--model.optimizer.lr", 0.001, "--model.network.bias", "no")
    assert "model.network.bias: was True and is False" in refusal.mistake


def test_a_flag_that_the_file_leaves_at_its_default_still_tells_runs_apart(command):
    line = ("run", "classifier.yaml")
    plain, varied = command(*line), command(*line, "--model.optimizer.weight_decay", 0.5)
    assert command("test", "classifier.yaml").path("Weights") == plain.path("Checkpoint")
    longer = command(*line, "--trainer.max_epochs", 3, "--model.optimizer.eps", 0.5)
    for flags in ((), ("--trainer.max_epochs", 3)):
        resumed = command(*line, *flags, "--resume")
        assert resumed.path("Checkpoint") == plain.path("Checkpoint")
    for run in (plain, longer):
        shutil.rmtree(run.path("Config").parent)
    assert "model.optimizer.weight_decay: was 0.5 and is 0" in command(*line, "--resume").mistake
    named = command("run", varied.path("Config").parent, "--resume")
    assert named.path("Checkpoint") == varied.path("Checkpoint")


def test_a_runs_folder_stands_for_its_checkpoint(command):
    line = ("run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps")
    older, newer = command(*line, 1), command(*line, 5)
    folder = older.path("Config").parent
    for path, run in ((folder, older), (folder.parent, newer), (older.path("Checkpoint"), older)):
        assert command("test", path).path("test/loss") == run.path("test/loss")
        texts = [command("generate", each, "--seed", 0).out for each in (path, run.path("Checkpoint"))]
        assert texts[0] == texts[1]


@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_line_an_epoch_with_a_bar_only_on_a_terminal(command, monkeypatch, terminal, validated):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    flags = ["--trainer.enable_progress_bar", "true", *["--data.val", "null"] * (not validated)]
    outcome = command("fit", "classifier.yaml", *flags)
    assert ("\r" in outcome.out) == terminal and "v_num" not in outcome.out
    scalars = curves(outcome.path("TensorBoard logs"))
    scalars["train/loss"] = scalars["train/epoch_loss"]
    names = ["train/loss", *["val/error", "val/loss"] * validated]
    for epoch in range(2):
        figures = "  ".join(f"{name} {scalars[name][epoch][1]:.4g}" for name in names)
        assert f"epoch {epoch}  step {5 * epoch + 5}/10  {figures}\n" in outcome.out
    assert outcome.out.count("  step ") == 2


def test_a_bar_ends_its_line_before_a_mistake_is_printed(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    flags = ["--trainer.enable_progress_bar=true", "--trainer.num_sanity_val_steps=0"]
    lines = command("fit", "classifier.yaml", *flags, "--model.network.in_features=5").out.split("\n")
    assert "Epoch 0" in lines[-3] and lines[-2].startswith("tn-lightning: Linear(") and not lines[-1]


def test_a_long_epoch_is_not_silent_in_a_log_file(command, monkeypatch):
    monkeypatch.setattr("tn_lightning.runs.progress._MOST_SILENT_SECONDS", -1)
    assert "epoch 0  step 3/10" in command("fit", "classifier.yaml", "--trainer.enable_progress_bar=true").out


def test_a_saved_config_finds_the_modules_that_lay_beside_the_original(command):
    Path("study").mkdir()
    Path("study/beside.py").write_text("import torch\ndef network(): return torch.nn.Linear(4, 3)")
    Path("study/mine.yaml").write_text("model: {network: beside.network}")
    first = command("run", "classifier.yaml", "--config", "study/mine.yaml")
    del sys.modules["beside"]
    assert command("run", first.path("Config")).path("test/loss") == first.path("test/loss")


def test_a_checkpoint_of_the_command_opens_in_python(command):
    checkpoint = command("run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps", 2).path("Checkpoint")
    weights = saved(checkpoint)["state_dict"]
    network = tnl.registry.load("networks", "language-model")(len(weights["network.head.bias"]), 8, 16)
    engine = tnl.TBPTTEngine.load_from_checkpoint(checkpoint, network=network, criterion=None)
    torch.testing.assert_close(engine.state_dict(), weights)


@pytest.mark.parametrize("name", ["2024", "my text [1].txt", "caf\udce9.txt", "null.txt", "a: b"])
def test_any_file_name_will_do(command, name):
    Path("text.txt").rename(name)
    first = command("run", "char-lstm", *SMALL_LSTM, "--data.path", name, "--trainer.max_steps", 1)
    assert read(first.path("Config"))["data"]["path"] == name


def test_hooks_logs_and_a_best_checkpoint_come_from_the_config(command):
    outcome = command(
        *("run", "classifier.yaml", "--logs", "[{class_path: json, path: '${log_dir}/log.jsonl'}, text]"),
        *("--trainer.callbacks", "[{class_path: model-checkpoint, monitor: val/loss, filename: best}]"),
    )
    folder = outcome.path("Config").parent
    records = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert sum("val/loss" in record for record in records) == 2 and "val/loss" in outcome.out
    assert sorted(each.name for each in folder.rglob("*.ckpt")) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.logger false",
        "--trainer.fast_dev_run true",
        "--trainer.enable_checkpointing false",
        "--trainer.logger lightning.pytorch.loggers.CSVLogger --trainer.logger.save_dir csv",
        "--data.test null",
        "--trainer.max_steps 0",
        "--trainer.limit_test_batches 0",
        "--trainer.max_time 00:00:00:30",
    ],
)
def test_the_trainers_own_switches_work(command, flags):
    outcome = command("run", "classifier.yaml", *flags.split())
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.path("Config").exists()


PLAIN = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, size: int = 2):
        super().__init__()
        self.layer = torch.nn.Linear(size, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 3), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""


def test_a_config_that_lightning_cli_wrote_trains_to_the_same_weights(command, monkeypatch):
    Path("plain.py").write_text(PLAIN)
    monkeypatch.syspath_prepend(".")
    flags = "--model plain.Model --model.size 3 --seed_everything 3 --trainer.max_epochs 1"
    flags += " --trainer.accelerator cpu"
    monkeypatch.setattr(sys, "argv", ["cli", "fit", *flags.split(), "--trainer.log_every_n_steps", "1"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    with warnings.catch_warnings(action="ignore"):  # About its own use of jsonargparse.
        theirs = LightningCLI()
    ours = command("fit", "--config", "lightning_logs/version_0/config.yaml")
    torch.testing.assert_close(saved(ours.path("Checkpoint"))["state_dict"], theirs.model.state_dict())


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--help", "log-server"),
        ("--version", "tn-lightning 0."),
        ("run --help", "char-lstm"),
        ("run char-lstm --help", "symbols: characters"),
        ("generate --help", "--prompt"),
        ("plugins list", "class-error"),
        ("plugins list --json", '"name": "adam"'),
        ("plugins new mine --kind meter", "pip install"),
        ("log-server --help", "--port"),
    ],
)
def test_help_and_lists_import_neither_torch_nor_lightning(line, shown):
    outcome = finish(start(*line.split(), PYTHONPROFILEIMPORTTIME="1"))
    imported = {row.rpartition("|")[2].strip().partition(".")[0] for row in outcome.err.splitlines()}
    assert outcome.status == 0 and shown in outcome.out
    assert "tn_lightning" in imported and not imported & {"torch", "lightning", "numpy"}


def test_a_checkpoint_is_a_run_where_its_config_is_near(command, monkeypatch):
    trained = command("run", "classifier.yaml", "--datasets.source.path", Path("points.npz").absolute())
    shutil.copy(trained.path("Checkpoint"), "last.ckpt")
    assert "belongs to no run" in command("test", "last.ckpt").mistake
    assert "No such file" in command("test", "lightning_logs/absent").mistake
    shutil.copy(trained.path("Config"), "config.yaml")
    assert command("test", "last.ckpt").path("test/loss") == trained.path("test/loss")
    monkeypatch.chdir(trained.path("Checkpoint").parent)
    assert command("test", "last.ckpt").path("test/loss") == trained.path("test/loss")


def test_every_setting_that_tells_runs_apart_is_a_hyperparameter(command):
    flags = ("--model.network.bias", "false", "--trainer.limit_train_batches", 3, "--seed_everything", 4)
    logs = command("fit", "classifier.yaml", *flags).path("TensorBoard logs")
    content = events(logs).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    values = parse_session_start_info_plugin_data(content).hparams
    assert "model.network.bias" in values and not values["model.network.bias"].number_value
    assert values["trainer.limit_train_batches"].number_value == 3
    assert values["seed_everything"].number_value == 4 and "trainer.enable_progress_bar" not in values


LATE = """
import torch, tn_lightning as tnl

class Late(tnl.DataModule):
    def setup(self, stage):
        points = tnl.TensorDataset({"input": torch.zeros(8, 4), "target": torch.zeros(8).long()})
        setattr(self, "train" if stage == "fit" else stage, points)
"""


def test_test_data_that_is_made_in_setup_is_tested(command):
    Path("late.py").write_text(LATE)
    assert command("run", "classifier.yaml", "--data", "{class_path: late.Late, batch_size: 4}").path(
        "test/loss"
    )
