"""Lightning's private names that are used. They are why it is held to one minor version."""

import re
from operator import attrgetter
from pathlib import Path

import pytest
from lightning.fabric.utilities import data as fabric_data
from lightning.pytorch.overrides import distributed

import tn_lightning
from tests.engine.support import classifier, data
from tests.support import trainer

OF_A_TRAINER = [
    "_checkpoint_connector._loaded_checkpoint",
    "_evaluation_loop._data_fetcher",
    "_signal_connector.register_signal_handlers",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.on_iteration_done",
    "lightning_module._call_batch_hook",
    "lightning_module._trainer",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_progress",
    "predict_loop._predictions",
    "predict_loop.epoch_batch_indices",
]
OF_MODULES = {"_set_sampler_epoch": fabric_data, "_IndexBatchSamplerWrapper": distributed}


@pytest.mark.parametrize("path", OF_A_TRAINER)
def test_a_trainer_has(path):
    (fit := trainer(max_steps=1)).fit(classifier(), data())
    owner, _, name = path.rpartition(".")
    assert hasattr(attrgetter(owner)(fit), name)


@pytest.mark.parametrize("name", OF_MODULES)
def test_a_module_has(name):
    assert callable(getattr(OF_MODULES[name], name))


def test_a_checkpoint_has_the_counters_that_are_rewritten():
    (fit := trainer(max_steps=1)).fit(classifier(), data())
    counters = {
        "epoch_progress",
        "epoch_loop.batch_progress",
        "epoch_loop.val_loop.batch_progress",
        "state_dict",
    }
    assert counters <= fit.fit_loop.state_dict().keys()


def test_each_is_listed_here_and_stands_in_one_module():
    package = Path(tn_lightning.__file__).parent
    own = package / "_internal" / "lightning.py"
    listed = {name for path in OF_A_TRAINER for name in path.split(".") if name[0] == "_"} | OF_MODULES.keys()
    assert set(re.findall(r"(?:\.|import )(_[A-Za-z]\w*)", own.read_text())) == listed
    for path in set(package.rglob("*.py")) - {own}:
        assert not re.search(
            r"\b(trainer|fit_loop|strategy|pl_module)\._[a-z]|lightning\S* import _", path.read_text()
        ), path
