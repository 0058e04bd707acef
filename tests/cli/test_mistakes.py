"""A mistake gets one line that names it; a bug keeps its traceback."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.plugins.support import install

CASES = {
    "--modle.lr 1": r"modle: a config has no such key; did you mean model\?",
    "--max-steps 1": r"max-steps: .* did you mean trainer\.max_steps\?",
    "--epochs 1": r"epochs: .* did you mean trainer\.max_epochs\?",
    "--lr 1": r"lr: .* did you mean model\.optimizer\.lr\?",
    "--model.in_features 1": r"model\.in_features: .* did you mean model\.network\.in_features\?",
    "--model.network Net": r"No 'Net' among the networks.* as in my_module\.Net",
    "--model.network.in_features 5": r"Linear\(in_features=5, .* refuses its input: .*x4 and 5x3",
    "--model.network.out_features 2": r"CrossEntropyLoss\(\) refuses its input: Target 2 is out of bounds",
    "--model.meters [class-error]": r"model\.meters: give each a name",
    "--data.val datasets.parts.val": r"data\.val: .*A reference is written \$\{datasets\.parts\.val\}",
    "--datasets.parts+ '{split: {a: 0.5, b: 0.5}}'": r"write `split: \{partitions: \.\.\.\}`",
    "--datasets.source.path ''": r"datasets\.source\.path: the path is empty",
    "--datasets.source.path my points.npz": r"points\.npz: .*quote a value that has spaces",
    "--trainer.max_step 1": r"trainer\.max_step: .* did you mean max_steps",
    "--trainer.max_steps many": r"trainer\.max_steps: 'many' is not allowed; give int",
    "--trainer.max_steps 1.5": r"trainer\.max_steps: '1\.5' is not allowed",
    "--trainer.max_steps": r"--trainer\.max_steps: .*lacks its value",
    "--trainer.max_steps -5": r"trainer: .*max_steps",
    "--trainer.precision 12": r"trainer\.precision: '12' is not allowed",
    "--trainer.accelerator abacus": r"trainer: .*abacus",
    "--trainer.val_check_interval 1000": r"val_check_interval",
    "--trainer.default_root_dir points.npz": r"trainer\.default_root_dir: points\.npz",
    "--trainer 3": r"trainer: give a mapping",
    "stray": r"stray: expected a flag",
    "--model.optimizer adan": r"model\.optimizer: No 'adan' among the optimizers; did you mean adam",
    "--model.optimizer linear": r"model\.optimizer: .*it is one of the networks",
    "--model.optimizer torch.nn.ReLU": r"model\.optimizer: torch\.nn\.ReLU is not one of the optimizers",
    "--model.optimizer.lr -1": r"model\.optimizer: Invalid learning rate",
    "--model.optimizer.rl 1": r"model\.optimizer\.rl: adam has no such key",
    "--model.scheduler step": r"model\.scheduler\.step_size: missing",
    "--model.network absent.Net": r"model\.network: cannot import absent\.Net",
    "--model.network null": r"model\.network: None is not allowed",
    "--model.network '{in_features: [1]}'": r"model\.network\.in_features: \[1\] is not allowed",
    "--model.network.in_features -4": r"model\.network: .*negative",
    "--model.meters class-error": r"model\.meters: one object is not allowed",
    "--model.meters.error.topk x": r"model\.meters\.error\.topk: 'x' is not allowed",
    "--model.meters.error 5": r"model.*error",
    "--model null": r"model: None is not allowed",
    "--data.batch_size 0": r"data: DataModule: .*batch_size",
    "--data.val '${datasets.parts.valid}'": r"data\.val: .*no 'valid'; did you mean val\?",
    "--data.val '${dataset.parts}'": r"data\.val: .*did you mean datasets",
    "--data.val '${data.val}'": r"data: refers to itself",
    "--data.val '${datasets.source.__class__}'": r"data\.val: .*no '__class__'",
    "--datasets.parts+ shufle": r"datasets\.parts\.3\.shufle: no such verb; did you mean shuffle",
    "--datasets.parts.9.seed 1": r"datasets\.parts\.9: the list has only 3 items",
    "--datasets.parts.2.split.partitions.val 0.9": r"datasets\.parts\.2\.split: SplitDataset",
    "--datasets.source.path absent.npz": r"datasets\.source: absent\.npz: No such file",
    "--datasets.source.path text.txt": r"datasets\.source: text\.txt: cannot read its arrays",
    "--datasets.source.fields '{input: x}'": r"datasets\.source: .*has input, target, but no x",
    "--seed_everything -1": r"seed_everything: -1 is not allowed",
    "--checkpoint.every_steps 0": r"checkpoint\.every_steps: 0 is not allowed",
    "--name ../elsewhere": r"name: '\.\./elsewhere' is not allowed",
    "--recipe absent": r"recipe: No 'absent' among the recipes",
    "--config absent.yaml": r"absent\.yaml: No such file",
    "--ckpt_path absent.ckpt": r"ckpt_path: absent\.ckpt: No such file",
    "--weights text.txt": r"weights: text\.txt is not a checkpoint",
    "--weights points.npz": r"weights: points\.npz is not a checkpoint",
    "--model.optimizer.lr 1e37 --trainer.max_epochs 9": r"(nan|NaN|inf).*[Ll]ower the learning rate",
}


@pytest.mark.parametrize("flags", CASES)
def test_a_wrong_key_or_value(command, flags):
    assert re.search(CASES[flags], command("run", "classifier.yaml", *shlex.split(flags)).mistake)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rnu", r"No command 'rnu'; did you mean run\?"),
        ("run", r"run needs --config FILE, or a recipe: .*char-lstm"),
        ("run char-lsmt", r"did you mean char-lstm\?"),
        ("run char-lstm --data.path absent.txt", r"absent\.txt: No such file"),
        ("run char-lstm --data.symbols letters", r"data\.symbols: .*give characters or bytes or words"),
        ("run char-lstm --resume=yes", r"--resume: ignored explicit argument"),
        ("generate", r"required: CHECKPOINT"),
        ("generate absent.ckpt", r"absent\.ckpt: No such file"),
        ("generate text.txt --length x", r"--length: invalid int"),
        ("plugins", r"required"),
        ("plugins list --kind meterz", r"did you mean meters\?"),
        ("plugins check class-eror", r"did you mean class-error\?"),
    ],
)
def test_a_wrong_command_line_leaves_nothing_behind(command, line, message):
    before = set(Path().iterdir())
    assert re.search(message, command(*line.split()).mistake)
    assert set(Path().iterdir()) == before


def test_control_characters_in_a_message_are_escaped(command):
    assert r"\x1b[2J" in command("run", "char-lstm", "--data.path", "\x1b[2J").mistake


MODULE = """
from torch import nn
from tn_lightning.config import ConfigError

class Careless(nn.Linear):
    def __init__(self, size: int = 4):
        if size < 0:
            raise ConfigError("size is negative")
        super().__init__(int("four") if size == 0 else size, 3)

    def forward(self, input):
        raise ValueError("a bug")
"""


def test_a_config_error_in_users_code_is_one_line_and_a_bug_there_is_not(command, monkeypatch):
    Path("careless.py").write_text(MODULE)
    line = ("run", "classifier.yaml", "--model.network", "careless.Careless", "--model.network.size")
    assert command(*line, -1).mistake == "size is negative"
    with pytest.raises(ValueError, match=r"(?s)four.*while building model\.network"):
        command(*line, 0)
    with pytest.raises(ValueError, match="a bug"):
        command(*line, 4)
    monkeypatch.setenv("TN_LIGHTNING_TRACEBACK", "1")
    with pytest.raises(ValueError, match="size is negative"):
        command(*line, -1)


@pytest.mark.parametrize("place", ["import", "constructor", "forward"])
@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("open('absent.txt')", FileNotFoundError),
        ("numpy.load('absent.npy')", FileNotFoundError),
        ("raise ValueError('mine')", ValueError),
        ("import absent_module", ModuleNotFoundError),
        ("torch.nn.Dropout(7)", ValueError),
        ("tnl.DataModule(batch_size=0)", ValueError),
    ],
)
def test_any_error_inside_the_users_own_module_keeps_its_traceback(command, place, statement, kind):
    at = dict.fromkeys(("import", "constructor", "forward"), "pass") | {place: statement}
    Path("mine.py").write_text(
        f"import numpy, torch, tn_lightning as tnl\n{at['import']}\nclass Net(torch.nn.Linear):\n"
        f"    def __init__(self): super().__init__(4, 3); {at['constructor']}\n"
        f"    def forward(self, input): {at['forward']}\n"
    )
    with pytest.raises(kind) as caught:
        command("run", "classifier.yaml", "--model.network", "mine.Net")
    assert "mine.py" in [Path(entry.path).name for entry in caught.traceback]


def test_an_installed_plugin_refuses_its_arguments_in_one_line(command, monkeypatch):
    source = "def make():\n    raise ValueError('not today')"
    install("site", "picky", {"networks": {"picky": "picky:make"}}, {"picky": source})
    monkeypatch.syspath_prepend("site")
    assert command("run", "classifier.yaml", "--model.network", "picky").mistake == "model.network: not today"


def test_a_layer_that_users_code_calls_wrongly_keeps_its_traceback(command):
    Path("wrong.py").write_text(
        MODULE.replace('raise ValueError("a bug")', "return super().forward(input.T)")
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        command("run", "classifier.yaml", "--model.network", "wrong.Careless")


def test_a_config_indented_with_tabs_is_told_so(command):
    Path("tabs.yaml").write_text("model:\n\tclass_path: optim\n")
    assert re.search(r"tabs\.yaml, line 2: .*indent with spaces", command("run", "tabs.yaml").mistake)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_users_transform_keeps_its_traceback(command, workers):
    Path("steps.py").write_text("def add(sample): return sample + 1\ndef load(sample): open('absent.png')")
    line = ("run", "classifier.yaml", "--data.num_workers", workers, "--data.train")
    stack = "['${datasets.parts.train}', {transform: steps.%s}]"
    with pytest.raises(TypeError, match="unsupported operand"):
        command(*line, stack % "add")
    with pytest.raises(FileNotFoundError, match=r"(?s)absent\.png.*at index"):
        command(*line, stack % "load")


class _MakesFolder:
    def __reduce__(self):
        return Path.mkdir, (Path("ran"),)


def test_a_checkpoint_never_runs_or_imports_what_it_names(command):
    checkpoint = command("fit", "--config", "classifier.yaml").path("Checkpoint")
    content = torch.load(checkpoint, weights_only=True)
    Path("marker.py").write_text("open('ran', 'w').close()")
    names = {"_class_path": "marker.Engine", "_instantiator": "marker.build", "model.network": "marker.Net"}
    torch.save(content | {"hyper_parameters": names}, "naming.ckpt")
    torch.save(content | {"extra": _MakesFolder()}, "pickled.ckpt")
    assert command("test", "--config", "classifier.yaml", "--ckpt_path", "naming.ckpt").status == 0
    for flag in ("--ckpt_path", "--weights"):
        assert (
            "more than tensors" in command("fit", "--config", "classifier.yaml", flag, "pickled.ckpt").mistake
        )
    assert not Path("ran").exists()
