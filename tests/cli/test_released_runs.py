"""Run folders of each release open in every later one. Never write these fixtures again."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.cli.support import SMALL_LSTM, saved
from tn_lightning.config import read
from tn_lightning.runs import load

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["format-1", "format-2"])
def released(command, monkeypatch, request):
    """Each release has run the same two experiments, on the files beside the first one's runs."""
    inputs = shutil.ignore_patterns("released_logs")
    shutil.copytree(FIXTURES / "format-1" / "runs", ".", ignore=inputs, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / request.param / "runs" / "released_logs", "lightning_logs")
    monkeypatch.setenv("TN_LIGHTNING_PLUGINS", "")
    return command


def loss_of(outcome):
    assert outcome.status == 0, outcome.err
    (line,) = (line for line in outcome.out.splitlines() if line.startswith("test/loss: "))
    return float(line.split()[1])


@pytest.mark.parametrize(("name", "loss"), [("classifier", 0.627202), ("char-lstm", 2.30574)])
def test_a_released_run_tests_as_it_did(released, name, loss):
    assert loss_of(released("test", f"lightning_logs/{name}/version_0")) == pytest.approx(loss, abs=1e-4)


def test_a_released_run_goes_on_from_inside_an_epoch_as_it_did(released):
    outcome = released("run", "classifier.yaml", "--resume", "--trainer.max_steps", 10)
    assert "version_0/checkpoints/last.ckpt, at step 7" in outcome.out
    assert loss_of(outcome) == pytest.approx(0.502733, abs=1e-4)


def test_a_released_run_generates_what_it_did(released):
    flags = ("--prompt", "the cat", "--length", 40, "--seed", 1)
    assert released("generate", "lightning_logs/char-lstm", *flags).out.startswith(
        "the cat\n\nogtansa tdttgdoc"
    )


@pytest.mark.parametrize("name", ["classifier", "char-lstm"])
@pytest.mark.usefixtures("released")
def test_a_released_run_loads(name):
    weights = saved(f"lightning_logs/{name}/version_0/checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(load(f"lightning_logs/{name}").state_dict(), weights, rtol=0, atol=0)


def test_a_released_recipe_is_extended_by_its_own_command_line(released):
    fused = read(Path("lightning_logs/char-lstm/version_0/config.yaml"))["model"]["optimizer"]["fused"]
    flags = ("--trainer.max_steps", 24, "--resume")
    assert (
        "version_0/checkpoints/last.ckpt, at step 20" in released("run", "char-lstm", *SMALL_LSTM, *flags).out
    )
    folder = Path("lightning_logs/char-lstm/version_0")
    assert read(folder / "config.yaml")["model"]["optimizer"]["fused"] is fused
    assert saved(folder / "checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]["fused"] is fused


def test_a_new_run_of_a_recipe_is_fused_also_in_mixed_precision(command):
    flags = ("--trainer.max_steps", 2, "--trainer.precision", "bf16-mixed")
    checkpoint = saved(command("fit", "char-lstm", *SMALL_LSTM, *flags).path("Checkpoint"))
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["fused"] is True
