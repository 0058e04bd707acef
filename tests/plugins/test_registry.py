"""Finding and loading plugins through real entry points."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from tests.plugins.support import install
from tn_lightning import registry
from tn_lightning.config import Experiment, merge, read
from tn_lightning.kinds import KINDS

NETWORK = "from torch import nn\nclass Net(nn.Linear):\n    def __init__(self): super().__init__(4, 3)\n"


@pytest.fixture(autouse=True)
def site(command, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    return tmp_path / "site"


@pytest.mark.parametrize("failure", ["raise RuntimeError('no GPU here')", "raise SystemExit('no GPU here')"])
def test_a_broken_plugin_harms_only_who_asks_for_it(command, site, failure):
    install(site, "good-dist", {"networks": {"good": "good_module:Net"}}, {"good_module": NETWORK})
    install(
        site,
        "bad-dist",
        {"networks": {"bad": "bad_module:Net"}},
        {"bad_module": f"open('imported', 'w').close()\n{failure}"},
    )
    assert {"good", "bad"} <= {entry.name for entry in registry.entries("networks")}
    assert "bad-dist" in command("plugins", "list").out
    assert "good_module" not in sys.modules
    assert registry.load("networks", "good").__name__ == "Net"
    assert command("run", "classifier.yaml", "--model.network", "good").status == 0
    assert not Path("imported").exists()
    with pytest.raises(registry.BrokenPluginError, match=r"'bad'.*bad-dist.*no GPU here"):
        registry.load("networks", "bad")
    assert re.search(
        "bad-dist.*no GPU here", command("run", "classifier.yaml", "--model.network", "bad").mistake
    )
    checked = command("plugins", "check", "bad")
    assert checked.status == 1 and re.match("FAILED networks bad-dist:bad: .*no GPU here", checked.out)


def test_a_clash_reads_the_same_in_either_order_and_the_distribution_decides(command, monkeypatch):
    for name in ("one", "two"):
        install(
            name, f"Dist_{name}", {"networks": {"net": f"{name}_module:Net"}}, {f"{name}_module": NETWORK}
        )
    messages, path = set(), list(sys.path)
    for order in (["one", "two"], ["two", "one"]):
        monkeypatch.setattr(sys, "path", [str(Path(each).absolute()) for each in order] + path)
        with pytest.raises(registry.AmbiguousPluginError) as caught:
            registry.load("networks", "net")
        messages.add(str(caught.value))
    assert messages == {
        "'net' among the networks is claimed by dist-one and dist-two; write dist-one:net or dist-two:net."
    }
    assert registry.load("networks", "Dist_two:net").__module__ == "two_module"
    assert command("run", "classifier.yaml", "--model.network", "dist-one:net").status == 0
    assert "write dist-two:net" in command("plugins", "list", "--kind", "networks").out


def test_one_distribution_twice_on_the_path_is_no_clash(site):
    install(site, "twice", {"networks": {"net": "torch.nn:ReLU [extra]"}}, version="2.0")
    install("older", "twice", {"networks": {"net": "torch.nn:Tanh"}})
    sys.path.append("older")
    assert registry.load("networks", "net") is nn.ReLU


def test_damaged_metadata_hides_no_other_plugin(site, caplog):
    (install(site, "damaged", {}) / "entry_points.txt").write_text("[tn_lightning.meters]\nno equals sign\n")
    assert registry.load("networks", "relu") is nn.ReLU
    assert "damaged metadata" in caplog.text


def test_a_plugin_installed_while_running_is_found(site):
    assert "late" not in {entry.name for entry in registry.entries()}
    install(site, "late", {"networks": {"late": "torch.nn:ReLU"}})
    assert registry.load("networks", "late") is nn.ReLU


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("meters", "class-eror", r"did you mean class-error\?"),
        ("meters", "PERPLEXITY", r"did you mean perplexity\?"),
        ("meters", "adam", "one of the optimizers"),
        ("engines", "zzz", "choose from .*tbptt"),
        ("meters", "tn-lightnin:auc", "tn-lightning:auc"),
        ("metres", "auc", r"No kind .* did you mean meters\?"),
    ],
)
def test_an_unknown_name_suggests_near_ones(kind, name, message):
    with pytest.raises(LookupError, match=message):
        registry.load(kind, name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ["wrong:Nothing", "wrong:number", "wrong:make_number"])
def test_what_breaks_its_kinds_contract_is_refused_by_name(site, kind, target):
    source = "class Nothing: pass\nnumber = 3\ndef make_number() -> int: return 3\n"
    install(site, "wrong-dist", {kind: {"wrong": target}}, {"wrong": source})
    with pytest.raises(registry.ContractError, match=f"'wrong' among the {kind}, from wrong-dist"):
        registry.load(kind, "wrong")


def test_an_abstract_class_and_a_function_with_a_wrong_result_are_refused(command, site):
    points = {"log_views": {"half": "tn_lightning:LogView"}, "networks": {"liar": "liar:make"}}
    install(site, "wrong-dist", points, {"liar": "def make(): return 3"})
    with pytest.raises(registry.ContractError, match="lacks write"):
        registry.load("log_views", "half")
    assert "liar gives a int" in command("run", "classifier.yaml", "--model.network", "liar").mistake


def test_a_notebook_registers_and_replaces_objects():
    for width in (3, 5):

        @registry.register("networks", "mine")
        def mine(inputs: int, width: int = width) -> nn.Module:
            return nn.Linear(inputs, width)

    try:
        config = merge(read("classifier.yaml"), {"model": {"network": {"class_path": "mine", "inputs": 4}}})
        assert Experiment(config).build()[0].network.out_features == 5
        assert registry.load("networks", "in-process:mine") is mine
        with pytest.raises(registry.ContractError):
            registry.register("meters", "mine", nn.ReLU)
        with pytest.raises(ValueError, match="cannot be called"):
            registry.register("networks", "a.b", nn.ReLU)
    finally:
        registry.unregister("networks", "mine")
    assert "mine" not in {entry.name for entry in registry.entries()}


def test_the_environment_restricts_which_distributions_load(site, monkeypatch):
    install(site, "kept-dist", {"networks": {"kept": "torch.nn:ReLU"}})
    install(site, "left-dist", {"networks": {"left": "torch.nn:ReLU", "linear": "torch.nn:ReLU"}})
    monkeypatch.setenv("TN_LIGHTNING_PLUGINS", "other, Kept_Dist")
    assert {entry.distribution for entry in registry.entries()} == {"tn-lightning", "kept-dist"}
    assert registry.load("networks", "linear") is nn.Linear
    with pytest.raises(LookupError, match="TN_LIGHTNING_PLUGINS leaves out left-dist"):
        registry.load("networks", "left")
    monkeypatch.setenv("TN_LIGHTNING_PLUGINS", "")
    assert {entry.distribution for entry in registry.entries()} == {"tn-lightning"}


def test_the_json_list_has_every_entry_and_every_kind_has_a_built_in(command):
    listed = json.loads(command("plugins", "list", "--json").out)
    assert [(each["kind"], each["name"]) for each in listed] == [
        (each.kind, each.name) for each in registry.entries()
    ]
    assert {each["kind"] for each in listed if each["distribution"] == "tn-lightning"} == set(KINDS)


def test_the_registry_imports_no_torch_and_lightnings_own_group_stays_empty():
    script = """
import sys, importlib.metadata as metadata, tn_lightning as tnl
assert tnl.registry.entries("meters") and not {"torch", "lightning"} & set(sys.modules)
assert not [each for each in metadata.distribution("tn-lightning").entry_points if "factory" in each.group]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
