"""Subclasses that write their own steps, as in any LightningModule."""

import copy
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import cross_entropy, softplus

import tn_lightning as tnl
from tests.engine.support import data
from tests.resume.support import SaveEverywhere
from tests.support import curve, points, trainer, weights
from tn_lightning.engine.hooks import EVENTS


class Own(tnl.SGDEngine):
    def training_step(self, batch):
        return cross_entropy(self.network(batch["input"]), batch["target"])

    validation_step = training_step


def classifiers(kind):
    network, meters = nn.Linear(4, 3), {"error": tnl.ClassErrorMeter(), "mean": tnl.AverageValueMeter()}
    return [each(copy.deepcopy(network), cross_entropy, 0.1, meters=meters) for each in (tnl.SGDEngine, kind)]


def test_an_own_step_keeps_every_hook_meter_and_key():
    results = []
    for engine in classifiers(Own):
        seen, fit = [], trainer(max_epochs=2)
        for name in EVENTS:
            getattr(engine.hooks, name)(lambda state, n=name, s=seen: s.append((n, state.stage, state.t)))
        fit.fit(engine, data())
        results.append((seen, weights(engine), dict(fit.callback_metrics)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1:], results[1][1:])


def test_hooks_replace_the_output_and_the_loss_of_an_own_step():
    engines = classifiers(Own)
    for engine in engines:
        engine.hooks.on_forward(lambda state: setattr(state, "output", state.output * 2))
        engine.hooks.on_forward_criterion(lambda state: setattr(state, "loss", state.loss * 3))
        trainer(accumulate_grad_batches=2).fit(engine, data(16))
    torch.testing.assert_close(*map(weights, engines))


def test_a_replaced_sample_that_an_own_step_would_not_see_is_refused_before_any_update():
    engine = classifiers(Own)[1]
    before = weights(engine)
    engine.hooks.on_sample(lambda state: setattr(state, "sample", dict(state.sample)))
    with pytest.raises(ValueError, match="on_after_batch_transfer"):
        trainer().fit(engine, data())
    assert torch.equal(weights(engine), before) and not engine.network._forward_hooks


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_step_that_calls_the_engine_s_gets_the_hook_s_sample(rebuilt):
    class Wrapping(tnl.SGDEngine):
        def training_step(self, batch, batch_idx):
            return super().training_step(dict(batch) if rebuilt else batch, batch_idx)

    engines = classifiers(Wrapping)
    for engine in engines:
        engine.hooks.on_sample(lambda s: setattr(s, "sample", {**s.sample, "input": s.sample["input"] * 2}))
        trainer(accumulate_grad_batches=3).fit(engine, data())
    assert torch.equal(*map(weights, engines))


def test_meters_read_a_returned_output_and_are_silent_without_one():
    class Flattening(tnl.SGDEngine):
        tells = True

        def training_step(self, batch):
            output = self(batch["input"].flatten(1) * 1)
            return {
                "loss": cross_entropy(output, batch["target"]),
                **({"output": output} if self.tells else {}),
            }

    plain, telling = classifiers(Flattening)
    silent = copy.deepcopy(telling)
    silent.tells, fits = False, [trainer() for _ in range(3)]
    for fit, engine in zip(fits, (plain, telling, silent), strict=True):
        fit.fit(engine, data())
    torch.testing.assert_close(fits[0].callback_metrics, fits[1].callback_metrics)
    assert set(fits[0].callback_metrics) - set(fits[2].callback_metrics) == {"train/error"}


def test_module_hooks_need_no_call_of_super_and_a_key_that_is_logged_is_the_user_s():
    class Forgetful(tnl.SGDEngine):
        def on_train_batch_start(self, *_):
            self.log("train/loss", 7.0)

        def on_train_batch_end(self, *_):
            pass

        def on_validation_epoch_start(self):
            self.log("val/loss", 8.0)

        def on_train_epoch_start(self):
            pass

        on_validation_end = on_train_epoch_end = on_train_end = on_train_epoch_start

    trainer(logger=TensorBoardLogger(".", "run", "")).fit(classifiers(Forgetful)[1], data())
    assert curve("run", "train/loss") == [(0, 7), (1, 7), (2, 7)] and curve("run", "val/loss") == [(2, 8)]


class Adversarial:
    def training_step(self, batch):
        forge, judge = self.network.values()
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                fake = forge(torch.randn(len(batch["input"]), 2))
                loss = softplus(sign * judge(fake)).mean() + softplus(-judge(batch["input"])).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
        self.log("judged", loss)
        return loss


class PlainGAN(Adversarial, lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.automatic_optimization = network, False

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.1) for part in self.network.values()]


class GAN(Adversarial, tnl.OptimEngine):
    def __init__(self, network):
        super().__init__(
            network, None, lambda _: [torch.optim.Adam(p.parameters()) for p in network.values()], lr=0.1
        )
        self.automatic_optimization = False


def gan(kind, *callbacks, path=None, **options):
    lightning.seed_everything(0, verbose=False)
    module = kind(nn.ModuleDict({"forge": nn.Linear(2, 4), "judge": nn.Linear(4, 1)}))
    fit = trainer(max_epochs=2, callbacks=list(callbacks), **options)
    fit.fit(module, tnl.DataModule(tnl.TensorDataset(points(12)), batch_size=4), ckpt_path=path)
    return weights(module), fit.global_step


def test_a_gan_trains_logs_and_resumes_as_in_a_lightning_module():
    class Count(tnl.HookCallback):
        updates = 0

        def on_update(self, state):
            self.updates += 1

    saver, count = SaveEverywhere("."), Count()
    logged = [
        {"logger": TensorBoardLogger(".", name, ""), "log_every_n_steps": 2} for name in ("plain", "gan")
    ]
    expected = gan(PlainGAN, **logged[0])
    torch.testing.assert_close(gan(GAN, saver, count, **logged[1]), expected, rtol=0, atol=0)
    assert count.updates == 6 and curve("gan", "judged") == curve("plain", "judged") != []
    assert [step for step, _ in curve("gan", "lr/optimizer_1")][:1] == [1]
    for path in saver.paths:
        torch.testing.assert_close(gan(GAN, path=path), expected, rtol=0, atol=0)


def test_gradients_that_a_manual_step_accumulates_are_in_the_checkpoint():
    class Accumulating(tnl.OptimEngine):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    def run(*callbacks, path=None):
        torch.manual_seed(0)
        engine = Accumulating(nn.Linear(4, 3), cross_entropy, partial(torch.optim.SGD, lr=0.1))
        trainer(max_epochs=2, callbacks=list(callbacks)).fit(engine, data(16, val=None), ckpt_path=path)
        return weights(engine)

    whole = run(saver := SaveEverywhere("."))
    assert all(torch.equal(run(path=path), whole) for path in saver.paths)
