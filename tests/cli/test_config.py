"""From YAML and flags to objects."""

import copy
import dataclasses
import enum
import functools
import logging
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Literal

import pytest
import torch
import torchmetrics
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from torch import nn

import tn_lightning as tnl
from tests.cli.support import CLASSIFIER, curves, finish, start
from tn_lightning.config import ConfigError, Experiment, flags, merge, read, yaml_files
from tn_lightning.testing.resume import QUIET

pytestmark = pytest.mark.usefixtures("command")


class Colour(enum.Enum):
    red = 1


@dataclasses.dataclass
class Box:
    side: int
    label: str = "none"


class Typed(nn.Module):
    def __init__(
        self,
        text: str | None = None,
        rate: float = 0.5,
        either: int | str = 0,
        pair: tuple[int, float] = (0, 0.0),
        mode: Literal["a", "b"] = "a",
        folder: Path | None = None,
        colour: Colour | None = None,
        sizes: dict[str, list[int]] | None = None,
        box: Box | None = None,
        thing: Exception | None = None,
        predict: str | os.PathLike[str] | None = None,
        count: int = 0,
        truth: bool = True,
        switch=True,
        untyped=None,
    ):
        super().__init__()
        self.got = locals()


@pytest.fixture(autouse=True)
def _typed():
    tnl.registry.register("networks", "typed", Typed)
    yield
    tnl.registry.unregister("networks", "typed")


def experiment(*arguments):
    return Experiment(functools.reduce(merge, flags.changes(arguments), read("classifier.yaml")))


def engine(*arguments):
    return experiment(*arguments).build()[0]


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("text", "2024", "2024"),
        ("text", "no", "no"),
        ("text", "a: b # c", "a: b # c"),
        ("text", "[old] notes.txt", "[old] notes.txt"),
        ("text", "", ""),
        ("text", "null", None),
        ("text", "$${HOME}", "${HOME}"),
        ("text", "${values.n}-fold", "3-fold"),
        ("rate", "1e-3", 0.001),
        ("rate", "-2", -2.0),
        ("rate", "${values.n}", 3.0),
        ("either", "7", 7),
        ("either", "010", 10),
        ("either", "1:30", "1:30"),
        ("either", "auto", "auto"),
        ("pair", "[1, 2]", (1, 2.0)),
        ("mode", "b", "b"),
        ("folder", "a/b", Path("a/b")),
        ("colour", "red", Colour.red),
        ("sizes", "{a: [1]}", {"a": [1]}),
        ("untyped", "true", True),
        ("untyped", "0100", 100),
        ("untyped", "no", "no"),
        ("untyped", "2024_01", "2024_01"),
        ("predict", "new.txt", "new.txt"),
        ("count", "1_000", 1000),
        ("truth", "off", False),
        ("switch", "no", False),
        ("folder", "2024", Path("2024")),
    ],
)
def test_a_flag_becomes_the_type_of_its_argument_and_survives_saving(key, typed, value):
    first = experiment("--values.n", "3", "--model.network", "typed", f"--model.network.{key}={typed}")
    again = Experiment(yaml_files.parse(yaml_files.dump(first.dump()), ""))
    for each in (first, again):
        got = each.build()[0].network.got[key]
        assert (got, type(got)) == (value, type(value))
    assert again.dump() == first.dump()


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("rate", "fast"),
        ("rate", "true"),
        ("pair", "[1]"),
        ("mode", "c"),
        ("colour", "blue"),
        ("sizes", "{a: [x]}"),
    ],
)
def test_a_value_of_another_type_is_named_before_anything_is_built(key, typed):
    with pytest.raises(ConfigError, match=rf"^model\.network\.{key}\S*: .* is not allowed; give "):
        experiment("--model.network", "typed", f"--model.network.{key}", typed)


def test_the_objects_are_those_that_python_would_build():
    built, data = experiment("--model.criterion.weight", "[1, 2, 3]", "--model.scheduler", "plateau").build()
    torch.manual_seed(0)
    torch.testing.assert_close(built.network.state_dict(), nn.Linear(4, 3).state_dict())
    assert built.criterion.weight.tolist() == [1.0, 2.0, 3.0]
    trainer = Trainer(**QUIET, max_steps=1, enable_checkpointing=False)
    trainer.fit(built, data)
    (optimizer,) = trainer.optimizers
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 0.1)
    assert type(trainer.lr_scheduler_configs[0].scheduler) is torch.optim.lr_scheduler.ReduceLROnPlateau
    parts = tnl.registry.load("datasets", "npz")("points.npz").shuffle(seed=0)
    wanted = parts.split({"train": 0.8, "val": 0.1, "test": 0.1})["val"][:]
    torch.testing.assert_close(next(iter(data.val_dataloader())), wanted)


def test_swapping_an_object_drops_its_arguments_and_naming_it_again_keeps_them():
    assert experiment("--model.optimizer", "sgd").dump()["model"]["optimizer"]["lr"] == 0.001
    assert experiment("--model.optimizer", "adam").dump()["model"]["optimizer"]["lr"] == 0.1
    swapped = experiment("--model.optimizer", "sgd", "--model.optimizer.init_args.momentum", "0.9")
    assert swapped.dump()["model"]["optimizer"]["momentum"] == 0.9


def test_lists_take_positions_and_appends_and_null_takes_a_plugin_out():
    changed = experiment(
        *("--datasets.parts.1.shuffle.seed", "5", "--model.meters.error", "null"),
        *("--trainer.callbacks+", "histograms", "--trainer.callbacks+", "{class_path: histograms, every: 3}"),
        *("--trainer.callbacks.0.every", "7"),
    ).dump()
    assert changed["datasets"]["parts"][1]["shuffle"]["seed"] == 5
    assert changed["model"]["meters"] == {}
    assert [each["every"] for each in changed["trainer"]["callbacks"]] == [7, 3]


def test_a_stack_takes_every_form_of_verb():
    stack = """[
        '${datasets.source}', {concat: ['${datasets.source}']}, shuffle,
        {transform: {fn: {class_path: compose, functions: [torch.abs, torch.neg]}, key: input}}, {batch: 50}
    ]"""
    with pytest.raises(ConfigError, match=r"^data\.train\.1: give one verb"):
        experiment("--data.train", "['${datasets.source}', {transform: torch.neg, key: input}]")
    batches = list(experiment("--data.train", stack).build()[1].train_dataloader())
    assert [len(each["input"]) for each in batches] == [50] * 4
    assert all((each["input"] <= 0).all() for each in batches)


def test_a_named_dataset_is_built_once_and_only_if_it_is_used():
    calls = []
    source = tnl.registry.load("datasets", "npz")("points.npz")
    tnl.registry.register("datasets", "counted", lambda: calls.append(1) or source)
    try:
        engine("--datasets.source", "counted", "--datasets.spare", "{class_path: npz, path: absent.npz}")
    finally:
        tnl.registry.unregister("datasets", "counted")
    assert calls == [1]


def test_other_libraries_classes_and_functions_come_by_import_path():
    made = experiment(
        *("--model.meters.error", "{class_path: torchmetrics.Accuracy, task: multiclass, num_classes: 3}"),
        *("--model.criterion", "torch.nn.functional.cross_entropy", "--model.network", "torch.nn.Identity"),
    )
    assert made.build()[0].criterion is nn.functional.cross_entropy
    meters = made.partial("model").keywords["meters"]
    assert isinstance(meters["error"], torchmetrics.classification.MulticlassAccuracy)


def test_arguments_that_a_class_passes_to_its_parent_are_checked_too():
    network = "{class_path: lstm, input_size: 4, hidden_size: 3, %s: 2}"
    assert engine("--model.network", network % "num_layers").network.num_layers == 2
    with pytest.raises(ConfigError, match=r"^model\.network\.num_layer: .* did you mean num_layers"):
        experiment("--model.network", network % "num_layer")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n# café\n{text.rstrip()}".encode(),
    ],
)
def test_a_file_as_editors_save_it_reads_alike(save):
    Path("other.yaml").write_bytes(save(CLASSIFIER))
    assert read("other.yaml") == read("classifier.yaml")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a config"),
        (b"- a", "not a config"),
        (b"a: 1\nb: 2\na: 3", "line 3: .*the key a comes twice"),
        (b"a:\n\tb: 1", "line 2: not valid YAML"),
        (b"a: caf\xe9", "save it as UTF-8"),
        (b"a: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        (b"a: &a [*a]", "50 levels"),
        (
            "\n".join(["k0: &k0 [0]", *(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(40))]).encode(),
            "200,000",
        ),
        (
            "\n".join(
                ["k0: &k0 {a: 0}", *(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}" for n in range(40))]
            ).encode(),
            "200,000",
        ),
        (b"a: &a " + b"x" * 10**5 + b"\nb: [" + b"*a, " * 10**3 + b"]", "1 MiB"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    Path("bad.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"^bad\.yaml.*{cause}"):
        read("bad.yaml")
    assert not Path("ran").exists()


@given(
    st.one_of(
        st.text(),
        st.from_regex(r"[-+0-9.eE:_xo]{1,6}", fullmatch=True),
        st.sampled_from(["no", "On", "0o17", "08", "1_000", "2024-01-31", "~", "<<", "=", "-.5", True, None]),
        st.floats(allow_nan=False),
        st.integers(),
    )
)
def test_any_plain_value_is_written_so_that_it_reads_back(value):
    text = yaml_files.dump({"key": value, "provenance": {}})
    for config in (yaml_files.parse(text, ""), yaml_files.parse(text.replace("provenance", "x"), "")):
        assert (config["key"], type(config["key"])) == (value, type(value))
    assert yaml.safe_load(text)["key"] == value


def test_the_config_in_the_manual_runs(command):
    manual = (Path(__file__).parents[2] / "docs" / "configs.md").read_text("utf-8")
    Path("classifier.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    outcome = command("run", "classifier.yaml", "--trainer.accelerator", "cpu")
    assert "test/error@2" in outcome.out
    assert '"val/error@1"' in (outcome.path("Config").parent / "log.jsonl").read_text()


def test_a_plain_mapping_makes_a_dataclass_and_any_other_object_asks_for_its_class():
    typed = ("--model.network", "typed")
    made = experiment(*typed, "--model.network.box.side", "3")
    assert made.build()[0].network.got["box"] == Box(3)
    assert Experiment(made.dump()).build()[0].network.got["box"] == Box(3)
    with pytest.raises(ConfigError, match=r"model\.network\.box\.sied: .*did you mean side"):
        experiment(*typed, "--model.network.box.sied", "3")
    with pytest.raises(ConfigError, match=r"model\.network\.thing: .*needs a class_path"):
        experiment(*typed, "--model.network.thing.side", "3")


SCALARS = {
    "0100": 100,
    "-08": -8,
    "0o17": 15,
    "0x1F": 31,
    "1e-3": 0.001,
    "1E3": 1000.0,
    "-.5": -0.5,
    "1.": 1.0,
    ".inf": float("inf"),
    "True": True,
    "false": False,
    "~": None,
    "": None,
    **{
        text: text for text in ("no", "Yes", "on", "OFF", "1_000", "1:30", "2024-01-31", "0b11", "=", "1.2.3")
    },
}


@pytest.mark.parametrize("text", SCALARS)
def test_a_scalar_reads_as_in_yaml_1_2(text):
    value = yaml_files.parse(f"key: {text}", "")["key"]
    assert (value, type(value)) == (SCALARS[text], type(SCALARS[text]))


def test_yaml_1_1s_spellings_count_where_the_type_leaves_no_doubt():
    def got(arguments):
        return engine("--model.network", f"{{class_path: typed, {arguments}}}").network.got

    read_as = got("count: 1_000, truth: no, switch: off, text: no, either: 1_000, untyped: on")
    wanted = {
        "count": 1000,
        "truth": False,
        "switch": False,
        "text": "no",
        "either": "1_000",
        "untyped": "on",
    }
    assert {name: read_as[name] for name in wanted} == wanted
    with pytest.raises(ConfigError, match=r"count: '1:30' is not allowed; give int"):
        got("count: 1:30")


def test_text_that_the_first_release_saved_unquoted_stays_text():
    Path("config.yaml").write_text("name: 08\nseed_everything: 8\nprovenance: {}")
    assert read("config.yaml") == {"name": "08", "seed_everything": 8, "provenance": {}}


@pytest.mark.parametrize(
    "repeat", [lambda last: last * 9, lambda last: [last] * 9, lambda last: {"a": [last] * 9}]
)
def test_references_that_repeat_one_another_are_refused_before_anything_is_built(repeat):
    def config(levels):
        values = {f"v{n + 1}": repeat(f"${{values.v{n}}}") for n in range(levels)}
        return merge(read("classifier.yaml"), {"values": {"v0": "ha", **values}})

    assert str(Experiment(config(3)).get("values")["v3"]).count("ha") == 9**3
    with pytest.raises(ConfigError, match=r"^values\.v\d.*: its references repeat to over"):
        Experiment(config(10))


def test_a_saved_config_is_compared_without_importing_what_it_names():
    Path("theirs.py").write_text("open('ran', 'w').close()")
    mine = experiment("--data.shuffle", "true", "--data.seed", "3")
    saved = merge(mine.dump(), {"provenance": {"python": "3"}, "trainer": {"devices": 1}})
    assert mine.differences(saved) == {"trainer.devices": (1, None)}
    del saved["data"]["shuffle"], saved["data"]["num_workers"], saved["data"]["seed"]
    saved["model"]["network"]["class_path"], saved["import_from"] = "theirs.Net", ["."]
    assert mine.differences(saved, planned={"devices": 1}) == {
        "data.seed": (None, 3),
        "import_from.0": (".", None),
        "model.network.class_path": ("theirs.Net", "linear"),
    }
    assert not Path("ran").exists()


def study(folder, width):
    Path(folder).mkdir()
    Path(folder, "parts.py").write_text(f"WIDTH = {width}")
    source = "import torch\ndef make():\n    import parts\n    return torch.nn.Linear(parts.WIDTH, 3)"
    Path(folder, "study_network.py").write_text(source)
    return "--import_from", folder, "--model.network", "study_network.make"


def test_an_experiment_leaves_the_process_as_it_was_and_its_seed_still_holds():
    def process():
        loggers = ("", "lightning", "lightning.pytorch", "lightning.fabric")
        levels = [logging.getLogger(name).level for name in loggers]
        return list(sys.path), dict(os.environ), list(warnings.filters), levels

    def first_batch(data):
        return next(iter(data.train_dataloader()))

    before, mine = process(), experiment(*study("one", 4), "--seed_everything", "5")
    built, data = mine.build()
    assert process() == before and built.network.in_features == 4 and torch.initial_seed() == 5
    with mine.applied():
        assert sys.path[-1] == os.path.abspath("one") and os.environ["PL_GLOBAL_SEED"] == "5"
        wanted = first_batch(Experiment(mine.dump()).build()[1])
    assert process() == before
    torch.manual_seed(6)
    torch.testing.assert_close(first_batch(data), wanted)


def test_a_second_module_of_the_same_name_is_refused_and_not_mistaken_for_the_first():
    first = study("one", 4)
    assert engine(*first).network.in_features == engine(*first).network.in_features == 4
    with pytest.raises(ConfigError, match=r"study_network is .*two.*already imported .*one"):
        experiment(*study("two", 5))


SPAWNING = """
import multiprocessing, os, torch
multiprocessing.set_start_method("spawn", force=True)

def note(sample):
    import parts
    in_worker = torch.utils.data.get_worker_info() is not None
    open(f"seen-{os.environ.get('LOCAL_RANK')}-{in_worker}-{parts.WIDTH}", "w").close()
    return sample
"""


@pytest.mark.slow
def test_the_commands_ranks_and_their_spawned_workers_find_the_users_modules():
    study("one", 4)
    Path("one/steps.py").write_text(SPAWNING)
    Path("classifier.yaml").rename("one/classifier.yaml")
    outcome = finish(
        start(
            *("fit", "one/classifier.yaml", "--model.network", "study_network.make", "--data.val", "null"),
            *("--data.train", "['${datasets.source}', {transform: steps.note}]", "--data.num_workers", "1"),
            *("--trainer.devices", "2", "--trainer.strategy", "ddp", "--trainer.max_epochs", "1"),
        )
    )
    assert outcome.status == 0, outcome.err
    assert {"seen-0-True-4", "seen-1-True-4"} <= set(os.listdir())


def rates(scheduler, steps=6):
    optimizer = scheduler.optimizer
    return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(steps)]


@pytest.mark.parametrize(
    ("outer", "wanted"),
    [
        ("SequentialLR, milestones: [2]", [0.5, 0.75, 1, 0.1, 0.01, 0.001]),
        ("torch.optim.lr_scheduler.ChainedScheduler", [0.5, 0.075, 0.01, 1e-3, 1e-4, 1e-5]),
    ],
)
def test_schedulers_nest(outer, wanted):
    inner = (
        "[{class_path: LinearLR, start_factor: 0.5, total_iters: 2}, {class_path: exponential, gamma: 0.1}]"
    )
    first = experiment("--model.scheduler", f"{{class_path: {outer}, schedulers: {inner}}}")
    make = Experiment(first.dump()).build()[0].make_scheduler
    assert rates(make(torch.optim.SGD([torch.ones(1)], lr=1))) == pytest.approx(wanted)


def test_a_nested_scheduler_is_asked_for_its_own_length(command):
    nested = "{class_path: ChainedScheduler, schedulers: [warmup-cosine]}"
    line = ("run", "classifier.yaml", "--model.scheduler", nested, "--model.scheduler_interval", "step")
    assert command(*line).mistake.startswith("model.scheduler.schedulers.0.total_steps: missing")
    assert command(*line, "--model.scheduler.schedulers.0.total_steps", 10).status == 0


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier annotations are evaluated at once")
def test_a_name_that_only_a_type_checker_imports_leaves_the_other_arguments_typed():
    source = "import torch\ndef make(size: int, frame: Frame = None) -> Net: return torch.nn.Linear(size, 3)"
    Path("lazy.py").write_text(source)
    named = ("--import_from", ".", "--model.network", "lazy.make", "--model.network.size")
    assert engine(*named, "4").network.in_features == 4
    with pytest.raises(ConfigError, match="give int"):
        experiment(*named, "four")


def test_a_list_of_optimizers_shares_out_the_network(command):
    layers = str([{"class_path": "linear", "in_features": 4, "out_features": width} for width in (4, 3)])
    line = ("--model.network", f"{{class_path: sequential, args: {layers}}}", "--model.optimizer")
    first = "{class_path: sgd, lr: 0.1, params: ['${model.network.0}', '${model.network.1.bias}']}"
    both = f"[{first}, {{class_path: adam, params: '${{model.network.1.weight}}'}}]"
    built, data = Experiment(experiment(*line, both).dump()).build()
    before = copy.deepcopy(built.state_dict())
    trainer = Trainer(**QUIET, max_epochs=1, enable_checkpointing=False)
    trainer.fit(built, data)
    sgd, adam = (group for each in trainer.optimizers for group in each.param_groups)
    assert [each.shape for each in sgd["params"]] == [(4, 4), (4,), (3,)] and "momentum" in sgd
    assert [each.shape for each in adam["params"]] == [(3, 4)] and "betas" in adam
    assert not any(each.equal(before[name]) for name, each in built.state_dict().items())
    refusal = command("run", "classifier.yaml", *line, "{class_path: sgd, params: encoder}").mistake
    assert refusal.startswith("model.optimizer.params: give layers or parameters")


OWN_LOSS = """
import torch

class Net(torch.nn.Linear):
    def forward(self, features, labels):
        logits = super().forward(features)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

class Collator:
    def __call__(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return {"features": batch["input"], "labels": batch["target"]}
"""


def test_a_network_with_its_own_loss_a_collator_and_meters_for_validation(command):
    Path("own.py").write_text(OWN_LOSS)
    outcome = command(
        *("run", "classifier.yaml", "--model.network", "own.Net", "--model.network.in_features", 4),
        *("--model.network.out_features", 3, "--model.criterion", "tn_lightning.ModelLoss"),
        *(
            "--data.collate_fn",
            "own.Collator",
            "--model.meters",
            "null",
            "--model.val_meters.wrong",
            "class-error",
        ),
    )
    assert float(outcome.path("test/wrong").name) < 50
    assert {"val/wrong", "train/wrong"} & set(curves(outcome.path("Config").parent)) == {"val/wrong"}
