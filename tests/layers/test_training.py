"""The layers under the real engine: from YAML alone, in the recipe, and in the Mamba example."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tn_lightning as tnl
from tests.support import trainer
from tn_lightning.cli import main
from tn_lightning.recipes.char_lstm.generate import generate_from_checkpoint

ROOT = Path(__file__).parents[2]
DATA = {"path": "text.txt", "lanes": 4, "chunk": 16}


def train(*arguments):
    """Return the checkpoint of a short run on a text in which each symbol decides the next."""
    Path("text.txt").write_text("\n\n".join("abcde" * count for count in range(2, 30)))
    data = [f"--data.{name}={value}" for name, value in DATA.items()]
    assert not main(["run", *arguments, *data, "--trainer.max_steps=40", "--trainer.accelerator=cpu"])
    return next(Path().rglob("last.ckpt"))


def test_the_manuals_yaml_builds_and_trains_a_network():
    network = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "layers.md").read_text("utf-8"), re.DOTALL)[1]
    model = f"class_path: tbptt\ncriterion: cross-entropy\nlr: 0.02\n{network}"
    Path("stack.yaml").write_text(f"data: {{class_path: text}}\nmodel:\n{textwrap.indent(model, '  ')}")
    network = tnl.load(train("stack.yaml")).network
    assert network[1].residual and [type(each) for each in network[1]] == [tnl.CausalConv, tnl.MinGRU]
    symbols = tnl.registry.load("datamodules", "text")(**DATA).vocabulary.encode("abcdeabcde")
    assert network(torch.tensor(symbols)[:, None])[0].argmax(2).flatten().tolist()[:-1] == list(symbols[1:])


@pytest.mark.parametrize(("cell", "kind"), [("gru", tnl.GRU), ("min-gru", tnl.MinGRU)])
def test_the_recipe_takes_a_cell(cell, kind):
    options = "--model.network.hidden=32", "--model.network.layers=2"
    checkpoint = train("char-lstm", "--model.network.cell", cell, *options)
    assert kind in map(type, tnl.load(checkpoint).modules())
    assert generate_from_checkpoint(checkpoint, "abc", 6, temperature=0) == "abcdeabcd"


def test_the_mamba_example_learns_and_gives_each_sequence_what_it_gets_alone():
    example = runpy.run_path(str(ROOT / "examples" / "mamba.py"))
    engine = example["main"]()
    assert engine.meters["val"]["error"].value(1) < 10, "by chance, 75% are wrong"
    samples = [example["sample"]() for _ in range(9)]
    outputs = trainer().predict(engine, tnl.SequenceDataModule(predict=samples, lanes=3, chunk=7))
    alone = [engine.network(each["input"][:, None])[0][:, 0] for each in samples]
    assert_close(outputs, alone, atol=1e-4, rtol=1e-4)
