"""`tnl.load` and `predict`, without the training data."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.support import SMALL_LSTM, process_state, saved
from tn_lightning.runs import load, load_data

SIZED = """
import numpy as np, torch, tn_lightning as tnl

class Points(tnl.TensorDataset):
    def __init__(self, path: str):
        with np.load(path) as arrays:
            input, target = arrays["input"].astype("f4"), arrays["target"]
        super().__init__({"input": input, "target": target})
        self.classes, self.mean = target.max() + 1, input.mean(0)
        self.weights = torch.tensor(1 / np.bincount(target)).float()

class Net(torch.nn.Linear):
    def __init__(self, mean, classes):
        super().__init__(len(mean), classes)
        self.mean = torch.from_numpy(mean)

    def forward(self, input):
        return super().forward(input - self.mean)
"""


def test_a_recipes_run_loads_and_predicts_without_its_corpus(command):
    trained = command("run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps", 3)
    checkpoint, folder = trained.path("Checkpoint"), trained.path("Config").parent
    Path("text.txt").unlink()
    before = process_state()
    for run in (folder, str(folder.parent), checkpoint, shutil.copy(checkpoint, "alone.ckpt")):
        engine = load(run)
        torch.testing.assert_close(engine.state_dict(), saved(checkpoint)["state_dict"], rtol=0, atol=0)
        assert not any(module.training for module in engine.modules())
    vocabulary = load_data(folder).vocabulary
    assert process_state() == before

    documents = ["the dog sat on a mat and a cat", "a cat"]
    Path("new.txt").write_text("\n\n".join(documents))
    wanted = [engine(torch.tensor([0, *vocabulary.encode(each)])[:, None])[0][:, 0] for each in documents]
    for flag in ("--data.predict", "--data.path"):
        torch.testing.assert_close(
            saved(command("predict", folder, flag, "new.txt").path("Predictions")), wanted
        )
    assert len(load_data(folder, "new.txt").predict) == 2


def test_what_a_model_took_from_its_datasets_is_kept(command, monkeypatch):
    Path("sized.py").write_text(SIZED)
    network = (
        "{class_path: sized.Net, mean: '${datasets.source.mean}', classes: '${datasets.source.classes}'}"
    )
    trained = command(
        *("run", "classifier.yaml", "--datasets.source", "{class_path: sized.Points, path: points.npz}"),
        *("--model.network", network, "--model.criterion.weight", "${datasets.source.weights}"),
    )
    folder, weights = (
        trained.path("Config").parent.absolute(),
        saved(trained.path("Checkpoint"))["state_dict"],
    )
    with np.load("points.npz") as arrays:
        points = torch.tensor(arrays["input"]).float()
    wanted = (points - points.mean(0))[:5] @ weights["network.weight"].T + weights["network.bias"]
    Path("points.npz").unlink()
    np.savez("new.npz", input=points[:5])
    predicted = command("predict", folder, "--data.predict", "{class_path: npz, path: new.npz}")
    torch.testing.assert_close(torch.cat(saved(predicted.path("Predictions"))), wanted)
    del sys.modules["sized"]
    monkeypatch.chdir(folder)
    torch.testing.assert_close(load(folder)(points[:5]), wanted)


def test_the_weights_keep_their_precision(command):
    checkpoint = command("fit", "classifier.yaml", "--trainer.precision", "64-true").path("Checkpoint")
    torch.testing.assert_close(load(checkpoint).state_dict(), saved(checkpoint)["state_dict"], rtol=0, atol=0)


def test_what_is_no_run_is_named(command):
    trained = command("fit", "classifier.yaml", "--model.criterion", "torch.nn.CrossEntropyLoss")
    shutil.copy(trained.path("Checkpoint"), "alone.ckpt")
    trained.path("Checkpoint").write_bytes(b"torn")
    causes = {
        "absent": "No such file",
        "alone.ckpt": "belongs to no run",
        "lightning_logs/classifier": "damaged",
    }
    for run, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            load(run)


@pytest.mark.parametrize(
    "criterion",
    [
        "marker.loss",
        "{class_path: marker.Loss}",
        "'${data.train}'",
        "{class_path: mse, reduction: {class_path: npz}}",
    ],
)
def test_a_checkpoint_alone_runs_nothing_that_it_names(command, criterion):
    checkpoint = saved(command("fit", "classifier.yaml").path("Checkpoint"))
    Path("marker.py").write_text("open('ran', 'w').close()")
    checkpoint["tn_lightning_references"]["config"] = (
        f"model: {{class_path: optim, network: relu, criterion: {criterion}}}"
    )
    torch.save(checkpoint, "alone.ckpt")
    with pytest.raises(ValueError, match="copy the run's config"):
        load("alone.ckpt")
    assert not Path("ran").exists()
