"""Run folders of the first release open in every later one. Never write these fixtures again."""

import shutil
from pathlib import Path

import pytest

RUNS = Path(__file__).parents[1] / "fixtures" / "format-1" / "runs"


@pytest.fixture
def released(command, monkeypatch):
    shutil.copytree(RUNS, ".", dirs_exist_ok=True)
    Path("released_logs").rename("lightning_logs")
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
