"""`plugins new` writes, for every kind, a package that installs, registers and passes its own tests."""

import re
import sys
from pathlib import Path

import pytest

from tests.cli.support import finish, start
from tn_lightning import testing
from tn_lightning.kinds import KINDS

MANUAL = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")


def test_every_kind_installs_registers_and_passes_its_own_tests(command, tmp_path, monkeypatch):
    # pip takes a second for each package, so one has every kind.
    packages = {
        "mine": list(KINDS),
        "my-meters": ["meter"],
        "my-recipes": ["recipes", "--kind", "recipes,recipe"],
    }
    for name, kinds in packages.items():
        assert command("plugins", "new", "--kind", *kinds, name).status == 0
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", "site")
    folders = [f"./{name}" for name in packages]
    installed = finish(start("-m", "pip", "install", *offline, *folders, program=[sys.executable]))
    assert installed.status == 0, installed.err

    site = str(tmp_path / "site")
    tested = finish(
        start("-m", "pytest", "-q", "-W", "error", *folders, program=[sys.executable], PYTHONPATH=site)
    )
    assert f"{2 * (len(KINDS) + 2)} passed" in tested.out, tested.out

    monkeypatch.syspath_prepend(site)
    assert (
        command("plugins", "check", "tn-lightning-my-meters").out
        == "passed meters tn-lightning-my-meters:my-meters\n"
    )
    assert command("plugins", "check", "mine", "--kind", "hooks").out.startswith("passed hooks")
    together = command(
        *("run", "my-recipes", "--data", "mine", "--model", "mine", "--trainer.max_epochs", 2),
        *("--model.network", "{class_path: mine, inputs: 3, outputs: 3}", "--model.criterion", "mine"),
        *("--model.optimizer", "mine", "--model.scheduler", "mine", "--trainer.callbacks", "mine"),
        *("--model.meters", "{error: class-error, mine: my-meters}"),
        *("--logs", "{class_path: mine, path: log.csv}", "--trainer.accelerator", "cpu"),
    )
    assert "test/mine" in together.out and "Test error: " in together.out
    assert "train/high_losses" in Path("log.csv").read_text()
    assert (
        "is taken" in command("plugins", "new", "my-meters", "--kind", "hooks", "--folder", "other").mistake
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("../up", "no name"), ("My Meter", "no name"), ("3d", "no name"), ("auc", "taken"), ("full", "exists")],
)
def test_a_bad_name_or_a_full_folder_changes_nothing(command, name, message):
    Path("full").mkdir()
    Path("full/README.md").write_text("mine")
    before = set(Path().rglob("*"))
    assert message in command("plugins", "new", name, "--kind", "meter").mistake
    assert set(Path().rglob("*")) == before and Path("full/README.md").read_text() == "mine"


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_documented_with_its_check(kind):
    row = re.search(rf"^\| `{kind}` \| .{{10,}} \| `(check_\w+)", MANUAL, re.MULTILINE)
    assert row is not None and getattr(testing, row[1]).__doc__
