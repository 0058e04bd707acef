import io
import time

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

import tn_lightning as tnl
from tests.engine.support import classifier, data
from tests.support import Tagger, curve, documents, events, points, trainer


@pytest.fixture(params=["TensorBoardLogger", "Log"])
def logger(request):
    if request.param == "Log":
        return tnl.Log(on_flush=[tnl.TensorBoardView("run")])
    return TensorBoardLogger(".", name="run", version="")


class OwnLog(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("own", 1.0)


def test_everything_stands_on_one_step_axis(logger):
    meters = {
        "error": tnl.ClassErrorMeter(topk=[1, 2]),
        "confusion": tnl.ConfusionMeter(3, class_names="abc"),
    }
    engine, losses = classifier(meters=meters), []
    engine.hooks.on_forward_criterion(lambda state: losses.append(state.loss.item()), stage="train")
    fit = trainer(max_epochs=2, logger=logger, log_every_n_steps=2, callbacks=[OwnLog()])
    fit.fit(engine, data(16))
    fit.test(engine, data(), verbose=False)
    logged = events("run")

    def steps(tag):
        return [point.step for point in logged.Scalars(tag)]

    for tag in ("own", "train/loss", "lr", "train/grad_norm", "speed/samples_per_second", "speed/data_wait"):
        assert steps(tag) == [1, 3, 5, 7], tag
    for tag in ("train/epoch_loss", "train/error@1", "val/loss", "val/error@2"):
        assert steps(tag) == [3, 7], tag
    assert steps("test/loss") == [7]
    assert [image.step for image in logged.Images("val/confusion")] == [3, 7]
    assert [value for _, value in curve("run", "train/loss")] == pytest.approx(
        np.reshape(losses, (4, 2)).mean(1)
    )
    assert curve("run", "train/epoch_loss")[1][1] == pytest.approx(np.mean(losses[4:]))

    content = logged.PluginTagToContent("hparams")
    settings = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    assert (settings["lr"].number_value, settings["batch_size"].number_value) == (0.1, 4)
    assert metadata.EXPERIMENT_TAG not in content, "TensorBoard would show this run's columns alone"


def test_the_wait_for_data_is_told_from_work():
    def slow(value):
        time.sleep(0.05)
        return value

    shares = []
    for waiting in (True, False):
        engine, dataset, fit = classifier(), tnl.TensorDataset(points(12)), trainer(logger=CSVLogger("."))
        if waiting:
            dataset = dataset.transform(slow, batched=True)
        else:
            engine.hooks.on_forward(slow)
        fit.fit(engine, data(train=dataset, val=None))
        shares.append(fit.logged_metrics["speed/data_wait"])
        assert fit.logged_metrics["speed/samples_per_second"] <= 4 / 0.05
    assert shares[0] > shares[1]


def test_precision_recall_curves_hold_the_meter_s_counts(logger):
    scores, labels = torch.tensor([0.1, 0.4, 0.6, 0.9]), torch.tensor([0, 1, 0, 1])
    module = tnl.DataModule(test=tnl.TensorDataset({"input": scores, "target": labels}), batch_size=3)
    trainer(logger=logger).test(
        tnl.Engine(nn.Identity(), meters={"auc": tnl.AUCMeter()}), module, verbose=False
    )
    (event,) = events("run").Tensors("test/auc_curve")
    table = make_ndarray(event.tensor_proto)
    assert table[:, 0].tolist() == [2, 2, 0, 0, 0.5, 1]
    assert table[:, 100].tolist() == [1, 0, 2, 1, 1, 0.5]


def test_a_recurrent_run_shows_its_lanes_and_norms(logger):
    engine, norms = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss()), []
    engine.hooks.on_backward(
        lambda state: norms.append(
            torch.cat([p.grad.flatten() for p in state.network.parameters()]).norm().item()
        )
    )
    module = tnl.SequenceDataModule(documents([8, 6]), lanes=2, chunk=4)
    trainer(logger=logger, gradient_clip_val=1e-3).fit(engine, module)
    assert curve("run", "train/lane_fill") == [(0, 1), (1, 0.75)]
    assert [value for _, value in curve("run", "train/grad_norm")] == pytest.approx(norms)
    assert all(0 < value < 12**0.5 for _, value in curve("run", "train/state_norm"))
    (image,) = events("run").Images("train/lane_schedule")
    pixels = np.array(Image.open(io.BytesIO(image.encoded_image_string)))
    assert (pixels[30, -10] == 255).all() and (pixels[10, -10] < 255).any(), "the second lane ends first"


def test_histograms_show_the_gates_that_the_lstm_used(logger):
    network = Tagger()
    for name, parameter in network.lstm.named_parameters():
        parameter.data = torch.arange(4.0).repeat_interleave(6) if name == "bias_ih_l0" else parameter * 0
    engine = tnl.TBPTTEngine(network, nn.CrossEntropyLoss(), optimizer=lambda p: torch.optim.SGD(p, lr=0))
    module = tnl.SequenceDataModule(documents([5, 11, 16]), lanes=2, chunk=4)
    trainer(logger=logger, callbacks=[tnl.Histograms(every=2)]).fit(engine, module)
    logged = events("run")
    gates = {"input": 0.5, "forget": 1 / (1 + np.exp(-1)), "cell": np.tanh(2), "output": 1 / (1 + np.exp(-3))}
    for gate, value in gates.items():
        histogram = logged.Histograms(f"gates/lstm/layer_0_{gate}")[0].histogram_value
        assert (histogram.num, histogram.min, histogram.max) == pytest.approx((4 * 2 * 6, value, value))
    for tag in ("weights/head.weight", "gradients/embed.weight"):
        assert [event.step for event in logged.Histograms(tag)] == [1, 3]


class Restarted(nn.Module):
    """Classifies rows of three steps, and restarts the second row at its last step."""

    def __init__(self, batch_first):
        super().__init__()
        self.lstm = tnl.LSTM(4, 3, batch_first=batch_first, backend="torch")

    def forward(self, input):
        reset = torch.zeros(3, len(input), dtype=torch.bool)
        reset[2, 1] = True
        return self.lstm(input if self.lstm.batch_first else input.transpose(0, 1), reset=reset)[1][0][0]


@pytest.mark.parametrize("rows", [3, 5])
def test_gate_histograms_follow_resets_whatever_batch_first_is(rows):
    samples = tnl.TensorDataset({"input": torch.randn(rows, 3, 4), "target": torch.arange(rows) % 3})
    sums = []
    for batch_first in False, True:
        torch.manual_seed(0)
        engine = tnl.SGDEngine(Restarted(batch_first), nn.CrossEntropyLoss(), lr=0.1)
        logger = TensorBoardLogger(".", "", f"run-{batch_first}")
        fit = trainer(logger=logger, callbacks=[tnl.Histograms(every=1)])
        fit.fit(engine, tnl.DataModule(samples, batch_size=rows, shuffle=False))
        sums.append(events(logger.log_dir).Histograms("gates/lstm/layer_0_forget")[0].histogram_value.sum)
    assert sums[1] == pytest.approx(sums[0], rel=1e-6)
