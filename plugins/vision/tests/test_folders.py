import os
import pickle
from pathlib import Path

import pytest
import torch

import tn_lightning as tnl
from tnl_vision import ImageDataModule, ImageFolder


@pytest.fixture
def tree(paint):
    """Write files under `set`. Each is as grey as its place in the list."""

    def write(*names):
        for grey, name in enumerate(names):
            paint(Path("set", name), grey)
        return Path("set")

    return write


def contents(dataset):
    return [(round(float(sample["input"].max()) * 255), int(sample["target"])) for sample in dataset]


def test_images_are_found_at_any_depth_and_clutter_is_not(tree):
    images = ["cat/a.JPEG", "cat/b.Png", "cat/more/c.jpg", "dog/a.TIF"]
    clutter = ["cat/._a.JPEG", "cat/.ipynb_checkpoints/b.png", ".git/x.png", "__MACOSX/cat/a.png", "._dog"]
    dataset = ImageFolder(tree(*images, *clutter, "cat/Thumbs.db", "dog/notes.txt", "README.md"))
    assert dataset.classes == ["cat", "dog"]
    assert contents(dataset) == [(0, 0), (1, 0), (2, 0), (3, 1)]
    assert list(dataset.files) == [os.path.abspath(f"set/{name}") for name in images]


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Training", "Test"), ("seg_train", "seg_valid")]
)
def test_a_split_that_lacks_a_class_keeps_the_numbers_of_training(tree, train, val):
    root = tree(*(f"{train}/{name}/1.png" for name in ("ant", "bee", "cow")), f"{val}/cow/1.png")
    assert contents(ImageFolder(root / val)) == [(3, 2)]
    assert contents(ImageDataModule(root).datasets["test" if val == "Test" else "val"]) == [(3, 2)]


def test_accents_match_between_systems(tree):
    root = tree("train/a/1.png", "train/caf\u00e9/1.png", "val/cafe\u0301/1.png")
    assert contents(ImageFolder(root / "val")) == [(2, 1)]


def test_given_classes_fix_the_numbers(tree):
    assert contents(ImageFolder(tree("a/1.png", "b/1.png"), classes=["b", "z", "a"])) == [(0, 2), (1, 0)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            ["train/a/1.png", "train/b/1.png", "val/B/1.png"],
            r"val has the classes \['B'\], which .*train lacks",
        ),
        (["a/1.png", "b/1.png", "stray.png"], "stray.png is in no class folder"),
        (["train/a/1.png", "train/b/1.png", "val/1.png"], "1.png is in no class folder"),
        (["a/1.png", "b/notes.txt"], "b has no images"),
        (["notes.txt"], "set has no images"),
        (["train2017/1.png", "val2017/1.png"], "holds the splits"),
        (["images/a/1.png", "images/b/1.png"], "only the class 'images'"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "look like the val set"),
        (["train/a/1.png", "train/b/1.png", "dev/a/1.png"], "dev has images but is not named like train"),
    ],
)
def test_a_layout_that_would_mislabel_or_lose_images_is_refused(tree, names, message):
    with pytest.raises(ValueError, match=message):
        ImageDataModule(tree(*names))


def test_a_class_may_be_called_train(tree):
    assert ImageDataModule(tree("car/1.png", "train/1.png"), holdout=0).classes == ["car", "train"]


def test_the_training_folder_brings_its_counterparts_but_no_unlabelled_test_set(tree):
    root = tree("train/a/1.png", "train/b/1.png", "val/b/1.png", "test/1.png", "extra/a/1.png")
    datasets = ImageDataModule(root / "train").datasets
    assert {stage: contents(each) for stage, each in datasets.items()} == {
        "train": [(0, 0), (1, 1)],
        "val": [(2, 1)],
    }


def test_links_are_followed_but_not_round_a_loop(tree, paint):
    root = tree("a/1.png")
    paint(Path("elsewhere/1.png"), 9)
    (root / "b").symlink_to(Path("elsewhere").absolute())
    (root / "a" / "again").symlink_to((root / "a").absolute())
    assert contents(ImageFolder(root)) == [(0, 0), (9, 1)]


def test_a_linked_subfolder_is_read_once_and_a_link_upwards_never(tree, paint):
    root = tree("a/1.png", "b/1.png")
    paint(Path("elsewhere/deep/1.png"), 9)
    for name, target in (("more", "elsewhere"), ("same", "elsewhere/deep"), ("up", root)):
        (root / "a" / name).symlink_to(Path(target).absolute())
    assert contents(ImageFolder(root)) == [(0, 0), (9, 0), (1, 1)]


def test_balancing_filtering_and_splitting_decode_nothing(tree, opened):
    dataset = ImageFolder(tree(*(f"a/{n}.png" for n in range(9)), "b/1.png"))
    balanced = dataset.shuffle().balance("target")
    rare = dataset.filter(lambda target: target == 1, key="target")
    dataset.split({"one": 0.9, "other": 0.1}, groups="target")
    assert not opened
    assert balanced[:]["target"].bincount().tolist() == [5, 5] and contents(rare) == [(9, 1)]
    assert len(opened) == 11


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_named_through_a_loader(tree, workers):
    root = tree("a/1.png", "b/broken.png")
    (root / "b" / "broken.png").write_bytes(b"")
    data = tnl.DataModule(train=ImageFolder(root), batch_size=2, num_workers=workers)
    with pytest.raises(OSError, match=r"Cannot read the image .*b.broken.png"):
        list(data.train_dataloader())


def test_a_pickled_dataset_reads_from_another_working_folder(tree, paint):
    root = tree("a/1.png")
    paint(root / "b" / "1.png", 7, size=(3, 9))
    dataset = pickle.loads(pickle.dumps(ImageFolder(root, size=(2, 5))))
    os.chdir(root)
    assert torch.equal(dataset[:]["input"], torch.tensor([0, 7]).view(2, 1, 1, 1).expand(2, 3, 2, 5) / 255)
