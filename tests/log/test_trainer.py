import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from tensorboard.plugins.hparams import metadata

import tn_lightning as tnl
from tests.log.helpers import ROOT, curve, events, rows
from tests.log.model import Model, trainer
from tn_lightning import JsonView, Log, TensorBoardView

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:Checkpoint directory")


def test_declared_keys_are_recorded_through_fit_and_test_beside_another_logger():
    closed = []
    log = Log(["epoch", "val/*", "test/loss"], on_flush=JsonView("run/log.jsonl"), on_close=closed.append)
    running = trainer([log, CSVLogger("csv")])
    running.fit(Model())
    running.test(Model(), verbose=False)
    assert rows("run/log.jsonl") == [
        {"step": 3, "epoch": 0, "val/error@5": 25},
        {"step": 7, "epoch": 1, "val/error@5": 25},
        {"step": 8, "epoch": 2, "test/loss": 7},
    ]
    assert not closed
    assert Path(running.log_dir) == Path("run").absolute()
    assert Path("run/checkpoints/epoch=1-step=8.ckpt").exists()


def test_a_log_without_keys_takes_everything_and_what_callbacks_set():
    log = Log(on_flush=JsonView("log.jsonl"))
    mine = LambdaCallback(on_train_start=lambda *_: log.set(first=1), on_fit_end=lambda *_: log.set(last=2))
    trainer(log, callbacks=[mine]).fit(Model())
    assert rows("log.jsonl")[0] == {"step": 0, "first": 1, "train/loss": 0, "lr": 0.5, "epoch": 0}
    assert rows("log.jsonl")[-1] == {"last": 2}


def test_without_files_checkpoints_go_to_the_default_root():
    trainer(Log(), default_root_dir="root", max_epochs=1).fit(Model())
    assert Path("root/checkpoints/epoch=0-step=4.ckpt").exists()


def test_a_typo_is_named_after_one_epoch_and_any_other_missing_key_at_the_end():
    epochs = []
    with pytest.warns(UserWarning, match="nothing has been logged") as caught:
        count = LambdaCallback(on_train_epoch_end=lambda *_: epochs.append(len(caught)))
        trainer(Log(["train/los", "speed", "test/loss"]), callbacks=[count], max_epochs=3).fit(Model())
    typo, other = [str(warning.message) for warning in caught if str(warning.message).startswith("Log:")]
    assert "under 'train/los' (did you mean 'train/loss'?)." in typo
    assert "under 'speed'." in other
    assert epochs[1] == epochs[0] + 1


def test_a_key_is_missed_when_its_stage_logs_under_other_names():
    class Bare(Model):
        def validation_step(self, batch, index):
            self.log("error", 1.0)

    with pytest.warns(UserWarning, match="under 'val/error'"):
        trainer(Log(["val/error"]), max_epochs=1).fit(Bare())


def test_an_evaluation_alone_does_not_miss_the_keys_of_training():
    trainer(Log(["train/loss", "lr", "test/loss"], on_flush=JsonView("log"))).test(Model(), verbose=False)
    assert rows("log") == [{"step": 0, "test/loss": 7}]


def test_a_resumed_run_appends_and_its_curves_go_on():
    def log():
        return Log(on_flush=[JsonView("log.jsonl"), TensorBoardView("tb")])

    keep = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    trainer(log(), callbacks=[keep]).fit(Model(picture=True))
    trainer(log(), max_epochs=3, callbacks=[keep]).fit(Model(100, True), ckpt_path="saved/epoch=0.ckpt")
    assert [row["step"] for row in rows("log.jsonl") if "lr" in row] == [*range(8), *range(4, 12)]
    expected = [(step, step + 100 * (step >= 4)) for step in range(12)]
    assert curve("tb", "train/loss") == expected
    assert curve("tb", "val/error@5") == [(3, 25), (7, 25), (11, 25)]
    assert [image.step for image in events("tb").Images("picture")] == list(range(12))

    trainer(log()).validate(Model(), verbose=False)  # A fresh Trainer evaluates at step 0.
    assert curve("tb", "train/loss") == expected
    assert curve("tb", "val/error@5") == [(3, 25), (7, 25), (11, 25)]
    assert curve("tb/run_1", "val/error@5") == [(0, 25)]


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_resumed_run_hides_its_own_tail_and_nothing_of_another_run():
    def fit(offset, log=None, ckpt_path=None):
        keep = ModelCheckpoint(f"saved{offset}", filename="{epoch}", save_top_k=-1)
        running = trainer(
            log or Log(on_flush=TensorBoardView("tb")),
            callbacks=[keep],
            limit_train_batches=4 if ckpt_path is None else 2,
        )
        running.fit(Model(offset, picture=True), ckpt_path=ckpt_path)
        return running

    def offsets(run):
        return [value - step for step, value in curve(run, "train/loss")]

    fit(20, fit(10).logger).save_checkpoint("by-hand.ckpt")  # One Log serves two new runs.
    fit(30)
    assert [offsets(run) for run in ("tb", "tb/run_1", "tb/run_2")] == [[10] * 8, [20] * 8, [30] * 8]
    fit(40, ckpt_path="saved20/epoch=0.ckpt")
    assert [offsets(run) for run in ("tb", "tb/run_1", "tb/run_2")] == [
        [10] * 8,
        [20] * 4 + [40] * 2,
        [30] * 8,
    ]
    assert [image.step for image in events("tb").Images("picture")] == list(range(8))
    trainer(Log(on_flush=TensorBoardView("tb")), max_epochs=3).fit(Model(50), ckpt_path="by-hand.ckpt")
    assert offsets("tb/run_3") == [50] * 4


def test_a_fresh_trainer_evaluates_after_the_curves_of_the_same_log():
    log = Log(on_flush=TensorBoardView("tb"))
    trainer(log).fit(Model())
    for _ in range(2):
        trainer(log).validate(Model(), verbose=False)
        trainer(log).test(Model(), verbose=False)
    assert [step for step, _ in curve("tb", "val/error@5")] == [3, 7, 8, 9]
    assert curve("tb", "epoch")[-1] == (7, 1)


def test_validation_batches_counted_afresh_do_not_wipe_the_curves():
    class PerBatch(Model):
        def validation_step(self, batch, index):
            self.log("val/batch", 1.0, on_step=True, on_epoch=False)

    trainer(Log(on_flush=TensorBoardView("tb")), max_epochs=1).fit(PerBatch())
    trainer(Log(on_flush=TensorBoardView("tb"))).fit(
        PerBatch(), ckpt_path="tb/checkpoints/epoch=0-step=4.ckpt"
    )
    assert [step for step, _ in curve("tb", "train/loss")] == list(range(8))
    assert [step for step, _ in curve("tb", "val/batch")] == list(range(8))


def test_hyperparameters_reach_tensorboard_once():
    running = trainer(Log(on_flush=TensorBoardView("tb")), max_epochs=1)
    running.fit(Model(0.25))
    running.test(Model(0.25), verbose=False)
    content = events("tb").PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["offset"].number_value == 0.25
    tag = metadata.SESSION_START_INFO_TAG.encode()
    assert sum(file.read_bytes().count(tag) for file in Path("tb").glob("events*")) == 1


def test_an_engines_keys_reach_the_views_and_its_curves_survive_a_resume():
    class Custom(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.log("odd key: 1/2", 3.0)

    def fit(epochs, **options):
        engine = tnl.SGDEngine(
            torch.nn.Linear(2, 2),
            torch.nn.CrossEntropyLoss(),
            lr=0.1,
            meters={"error": tnl.ClassErrorMeter()},
        )
        points = tnl.TensorDataset({"input": torch.eye(2).repeat(4, 1), "target": torch.arange(8) % 2})
        log = Log(["*/loss", "val/error*", "odd*"], on_flush=[TensorBoardView("tb"), JsonView("log")])
        keep = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
        data = tnl.DataModule(points, points, batch_size=2, seed=0)
        trainer(log, max_epochs=epochs, callbacks=[Custom(), keep]).fit(engine, data, **options)
        return {tag: [step for step, _ in curve("tb", tag)] for tag in events("tb").Tags()["scalars"]}

    unbroken = fit(3)
    assert unbroken.keys() == {key for row in rows("log") for key in row} - {"step"}
    assert (len(unbroken["val/loss"]), unbroken["odd key: 1/2"]) == (3, list(range(12)))
    assert fit(3, ckpt_path="saved/epoch=0.ckpt") == unbroken
    assert not list(Path("tb").glob("run_*"))


SCRIPT = """
import os, sys, torch
import tn_lightning as tnl
from lightning.pytorch.callbacks import Callback
from tests.log.model import Model, trainer

class ByHand(Callback):
    def on_train_end(self, trainer, module):
        trainer.loggers[0].set(done=True).flush()
        trainer.loggers[1].status(trainer.global_rank)

if __name__ == "__main__":
    views = [tnl.JsonView("log.jsonl"), tnl.TextView(), tnl.TensorBoardView("tb"), lambda _: log.status("!")]
    log = tnl.Log(["train/loss", "test/loss", "done"], on_flush=views, on_set=tnl.StatusView("status"))
    remote = tnl.RemoteLog(["train/loss"], url=sys.argv[2], token=os.environ["MINE"])
    running = trainer([log, remote], strategy=sys.argv[1], devices=2, callbacks=[ByHand()])
    running.fit(Model(picture=True))
    if sys.argv[1] == "ddp":
        running.test(Model(), verbose=False)
        torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.slow
def test_two_processes_write_one_copy_of_each_line(strategy, server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MINE", server.token)
    monkeypatch.delenv("TN_LIGHTNING_LOG_TOKEN")
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "train.py", strategy, server.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [{"step": step, "train/loss": step} for step in range(4)]
    expected = [*losses, {"done": True}] + [{"step": 4, "test/loss": 7}] * (strategy == "ddp")
    assert rows("log.jsonl") == expected
    assert done.stdout.count("step 2 | train/loss 2\n") == 1
    assert len(Path("status").read_text().splitlines()) == len(expected)
    assert curve("tb", "train/loss") == [(step, step) for step in range(4)]
    assert len(events("tb").Images("picture")) == 4
    assert server.records() == losses
    assert sorted(row["status"] for row in rows(server.folder / "default.jsonl") if "status" in row) == [
        "0",
        "1",
    ]
