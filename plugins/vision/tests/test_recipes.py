import ast
import csv
import re
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from yaml import safe_load

import tn_lightning as tnl
import tnl_vision
from tn_lightning.cli import main
from tn_lightning.config import Experiment, merge, read
from tnl_vision import Coco, MnistFiles, SmallCNN, examples, read_idx
from tnl_vision.recipes import Mnist

QUIET = ["--trainer.enable_progress_bar", "false", "--trainer.accelerator", "cpu"]


def run(recipe, path, *flags):
    return main(["run", recipe, "--data.path", str(path), *QUIET, *flags])


def checkpoint(recipe, version=0):
    return Path("lightning_logs", recipe, f"version_{version}", "checkpoints", "last.ckpt")


def test_mnist_equals_the_papers_experiment_as_a_plain_loop(capsys):
    path = examples.write_mnist("set", 100)  # One batch an epoch, so the order does not matter.
    engine, data = Experiment(merge(read(Mnist.config_path()), {"data": {"path": str(path)}})).build()
    assert data.batch_size == 128
    linear = nn.Linear(144, 3)
    linear.load_state_dict(engine.network[1].state_dict())
    x, y, test_x, test_y = (
        torch.from_numpy(read_idx(path / f"{split}-{content}-ubyte.gz"))
        for split in ("train", "t10k")
        for content in ("images-idx3", "labels-idx1")
    )
    optimizer = torch.optim.SGD(linear.parameters(), lr=0.2)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(linear(x.flatten(1) / 256), y.long()).backward()
        optimizer.step()
    accuracy = (linear(test_x.flatten(1) / 256).argmax(1) == test_y).sum()

    assert run("mnist", path) == 0
    weight = torch.load(checkpoint("mnist"))["state_dict"]["network.1.weight"]
    torch.testing.assert_close(weight, linear.weight.detach())
    assert f"Test accuracy: {accuracy:.2f}%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("write", "figure", "least"),
    [
        (examples.write_mnist, "Test accuracy", 95),
        (examples.write_folders, "Validation accuracy", 95),
        (examples.write_coco, "Validation mean average precision", 0.95),
    ],
)
def test_convnet_learns_each_format_with_only_the_path_changed(write, figure, least, capsys):
    assert run("convnet", write("set"), "--data.batch_size", "8") == 0
    assert float(re.search(rf"{figure}: ([\d.]+)", capsys.readouterr().out)[1]) >= least


def test_the_saved_config_reproduces_an_augmented_run():
    assert run("convnet", examples.write_coco("set", 16), "--trainer.max_epochs", "2") == 0
    assert main(["run", "lightning_logs/convnet/version_0/config.yaml"]) == 0
    first, second = (torch.load(checkpoint("convnet", version))["state_dict"] for version in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_run_that_ends_before_any_validation_reports_no_figure(capsys):
    path = examples.write_folders("set", 12)
    assert run("convnet", path, "--data.batch_size", "4", "--trainer.max_steps", "1") == 0
    assert "nan" not in capsys.readouterr().out


def test_an_unreadable_image_is_named_in_one_line(capsys):
    path = examples.write_folders("set", 12)
    (path / "train" / "top" / "3.png").write_bytes(b"")
    assert run("convnet", path) != 0
    error = capsys.readouterr().err
    assert str(Path("top", "3.png")) in error.splitlines()[-1] and "Traceback" not in error


def test_a_checkpoint_is_refused_once_the_classes_have_changed(capsys):
    path = examples.write_folders("set", 12)
    assert run("convnet", path, "--trainer.max_epochs", "1") == 0
    config = "lightning_logs/convnet/version_0/config.yaml"
    validate = ["validate", "--config", config, "--ckpt_path", str(checkpoint("convnet"))]
    assert main(validate) == 0
    assert main(["test", *validate[1:]]) != 0 and "no labelled test split" in capsys.readouterr().err
    for stage in ("train", "val"):
        (path / stage / "top").rename(path / stage / "above")
    assert main(validate) != 0
    assert "Class 0 is 'bottom' in the checkpoint, but 'above' in this data" in capsys.readouterr().err


def test_a_held_out_split_is_refused_once_the_images_have_changed(capsys):
    path = examples.write_folders("set", 12)
    (path / "val").rename(path / "test")
    assert run("convnet", path, "--trainer.max_epochs", "1") == 0
    top = Path("moved/train/top")
    first, last = top / "0.png", top / "9.png"
    for change in (
        lambda: None,
        lambda: shutil.copy(first, top / "new.png"),
        lambda: first.rename(top / "z.png"),
        lambda: shutil.copy(last, first),
    ):
        shutil.rmtree("moved", ignore_errors=True)
        shutil.copytree(path, "moved")
        changed = change() is not None
        assert bool(main(["validate", "lightning_logs/convnet", "--data.path", "moved"])) == changed
        assert ("another split" in capsys.readouterr().err) == changed


def predict(recipe, *flags):
    before = set(Path().rglob("predictions.csv"))
    assert main(["predict", f"lightning_logs/{recipe}", *map(str, flags)]) == 0
    (file,) = set(Path().rglob("predictions.csv")) - before
    with open(file, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream)), torch.cat(torch.load(file.with_suffix(".pt")))


def test_new_images_are_predicted_without_the_training_data():
    path = examples.write_folders("set")
    for stage in ("train", "val"):
        (path / stage / "top").rename(path / stage / "=top")
    assert run("convnet", path, "--data.batch_size", "8") == 0
    shutil.rmtree(path)
    new = examples.write_folders("new", 10) / "val"
    rows, _ = predict("convnet", "--data.predict", new)
    assert [row["image"] for row in rows] == sorted(str(file.absolute()) for file in new.glob("*/*.png"))
    assert [row["class"] for row in rows] == ["bottom"] * 3 + ["middle"] * 3 + ["'=top"] * 4
    assert predict("convnet", "--data.path", new / "middle" / "1.png")[0][0]["class"] == "middle"


def test_new_images_are_scaled_as_in_training():
    path = examples.write_mnist("set", 10)
    assert run("mnist", path) == 0
    network = tnl.load("lightning_logs/mnist").network
    expected = network(MnistFiles(path, "test", divide_by=256)[:]["input"])
    torch.testing.assert_close(predict("mnist")[1], expected)
    Image.fromarray(read_idx(path / "t10k-images-idx3-ubyte.gz")[4]).convert("RGB").save("one.png")
    torch.testing.assert_close(
        predict("mnist", "--data.predict", "one.png", "--data.on_device", "true")[1], expected[4:5]
    )


def test_a_multi_label_prediction_lists_every_likely_class():
    path = examples.write_coco("set")
    assert run("convnet", path, "--data.batch_size", "8") == 0
    scenes = Coco(path / "annotations" / "instances_val.json", size=32)
    likely = tnl.load("lightning_logs/convnet").network(scenes[:]["input"]) > 0
    expected = [
        (file, name)
        for file, row in zip(scenes.files, likely, strict=True)
        for name in [name for name, on in zip(scenes.classes, row, strict=True) if on] or [""]
    ]
    rows, _ = predict("convnet", "--data.predict", path / "val")
    assert sorted((row["image"], row["class"]) for row in rows) == sorted(expected)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 5, 9), (3, 100, 70)])
def test_the_network_takes_any_size(shape):
    assert SmallCNN(shape[0], 7)(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", sorted(distribution("tn-lightning-vision").entry_points.names))
def test_every_plugin_passes_its_kinds_check(name):
    assert main(["plugins", "check", f"tn-lightning-vision:{name}"]) == 0


def test_only_the_public_api_is_imported():
    for file in Path(tnl_vision.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tn_lightning"):
                public = __import__(node.module, fromlist=["__all__"]).__all__
                assert {each.name for each in node.names} <= set(public), file


def test_the_readme_runs():
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text("utf-8"), re.S
    )
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("augment", ["random-affine", "[random-affine]", "{class_path: random-affine}"])
def test_an_augmentation_is_a_name_or_an_object_alone_or_in_a_list(augment):
    given = {"class_path": "images", "path": str(examples.write_mnist("set")), "augment": safe_load(augment)}
    data = Experiment({"data": given, "model": "lightning.LightningModule"}).get("data")
    assert "RandomAffine on 'input'" in repr(data.datasets["train"])
