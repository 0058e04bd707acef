"""What both data modules do alike."""

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn

import tn_lightning as tnl
from tests.loading.support import Noting, SaveEachBatch, Validating, flat, numbered, numbers
from tests.support import points, trainer

MODULES = {
    "samples": lambda **options: tnl.DataModule(numbers(10), batch_size=4, **options),
    "sequences": lambda **options: tnl.SequenceDataModule(
        numbered([4, 3, 2, 1]), lanes=2, chunk=2, **options
    ),
}
both = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


@pytest.mark.parametrize("kind", ["engine", Noting, Validating])
def test_a_fit_without_validation_data_warns_of_nothing(kind):
    data = tnl.DataModule(tnl.TensorDataset(points(8)), batch_size=4)
    module = tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.1) if kind == "engine" else kind()
    (fit := trainer(max_epochs=2)).fit(module, data)
    assert fit.global_step == 4 and data.val is None
    with pytest.raises(ValueError, match="has no val data"):
        trainer().validate(Validating(), data)


@both
@pytest.mark.parametrize("estimates", [False, True])
def test_a_plain_module_resumes_at_its_position_whatever_passes_its_hooks_make(build, estimates):
    class Peeking(Noting):
        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches == 6
            return super().configure_optimizers()

        def on_train_start(self, *_):
            for loader in (self.trainer.train_dataloader, self.trainer.datamodule.train_dataloader()):
                assert len(set(flat(loader))) == 10

        on_train_epoch_start = on_train_batch_start = on_train_start

    trainer(max_epochs=2, callbacks=[SaveEachBatch()]).fit(whole := Noting(), build())
    for name, done in [*((step, step) for step in range(1, 6)), ("end-0", 3)]:
        lightning.seed_everything(done, verbose=False)
        trainer(max_epochs=2).fit(rest := Peeking(), build(), ckpt_path=f"{name}.ckpt")
        assert rest.seen == whole.seen[done:], name


class Corpus(torch.utils.data.Dataset):
    def __init__(self, count: int):
        self.samples = numbered([3] * count)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (tnl.DataModule, {"batch_size": 2}),
        (tnl.SequenceDataModule, {"lanes": 2, "chunk": 3, "stream": False}),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Lightning's own use of jsonargparse.
def test_lightning_s_own_command_line_builds_it(module, settings, monkeypatch):
    monkeypatch.setattr("sys.argv", ["program"])
    train = {"class_path": f"{__name__}.Corpus", "init_args": {"count": 4}}
    with open("config.yaml", "w") as file:
        yaml.safe_dump({"seed_everything": 1, "data": {"train": train, **settings}}, file)
    cli = LightningCLI(Noting, module, args=["--config", "config.yaml"], run=False, save_config_callback=None)
    trainer().fit(cli.model, cli.datamodule)
    assert len(cli.model.seen) == 2
