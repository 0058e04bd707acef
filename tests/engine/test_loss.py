"""How batches are weighed, and what reaches the meters."""

import copy

import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tests.engine.support import classifier, data
from tests.support import curve, points, trainer, weights


def scores(engine, fields, batch_size):
    module = tnl.DataModule(val=tnl.TensorDataset(fields), batch_size=batch_size)
    return trainer().validate(engine, module, verbose=False)[0]


def tagged(rows=16, steps=5):
    """Scores (N, T, C) and targets of which a different number is padding in each row."""
    target = torch.randint(3, (rows, steps))
    return torch.randn(rows, steps, 3), target.masked_fill(
        torch.arange(steps) > torch.arange(rows)[:, None] // 3, -100
    )


def known_mse(output, target):
    errors = (output - target)[~target.isnan()]
    return tnl.Loss(errors.square().mean(), len(errors), parts={"bias": errors.mean()})


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_loss_s_weight_and_parts_hold_in_means_and_in_accumulation(batch_size):
    class Penalised(tnl.SGDEngine):
        def compute_loss(self, state):
            return super().compute_loss(state) + state.network.weight.square().sum()

    input, target = torch.randn(8, 4), torch.randn(8, 3).masked_fill(torch.rand(8, 3) < 0.5, torch.nan)
    target[2] = torch.nan
    engine = Penalised(nn.Linear(4, 3), known_mse, lr=1.0, meters={"mean": tnl.AverageValueMeter()})
    plain = copy.deepcopy(engine.network)
    whole = known_mse(plain(input), target)
    loss = whole.value + plain.weight.square().sum()
    loss.backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    expected = {"loss": loss.item(), "mean": loss.item(), "loss/bias": whole.parts["bias"].item()}
    fields = {"input": input, "target": target}
    assert scores(engine, fields, batch_size) == pytest.approx({f"val/{k}": v for k, v in expected.items()})
    fit = trainer(accumulate_grad_batches=8, logger=TensorBoardLogger(".", "run", ""))
    fit.fit(engine, tnl.DataModule(tnl.TensorDataset(fields), batch_size=batch_size))
    torch.testing.assert_close(weights(engine), weights(plain))
    for key in ("train/loss/bias", "train/epoch_loss/bias"):
        assert curve("run", key) == [(0, pytest.approx(expected["loss/bias"]))]
        assert fit.callback_metrics[key].item() == pytest.approx(expected["loss/bias"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": -1}, "at least 0"),
        ({"weight": torch.ones(2)}, "one number"),
        ({"parts": {"a": torch.ones(2)}}, "'a'"),
    ],
)
def test_a_loss_that_is_no_mean_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tnl.Loss(torch.ones(()), **arguments)


def test_without_a_target_rows_are_not_counted_on_a_scalar_output():
    class Network(nn.Module):
        def forward(self, input):
            return {"loss": input.mean(), "logits": input}

    class Own(tnl.Engine):
        def compute_loss(self, state):
            return state.output["loss"]

    assert scores(Own(Network()), {"input": torch.tensor([0.0] * 8 + [9])}, 8) == {"val/loss": 1.0}


@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_padding_reaches_neither_the_weight_nor_the_meters_under_any_criterion(batch_size):
    input, target = tagged()
    meters = {
        "error": tnl.ClassErrorMeter(),
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "own": torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100),
    }
    engine = tnl.Engine(nn.Identity(), lambda o, t: cross_entropy(o.transpose(1, 2), t), meters=meters)
    right = (input.argmax(2) == target)[target != -100].double().mean().item()
    assert scores(engine, {"input": input, "target": target}, batch_size) == pytest.approx(
        {
            "val/loss": cross_entropy(input.transpose(1, 2), target).item(),
            "val/error": 100 - 100 * right,
            "val/accuracy": right,
            "val/own": right,
        }
    )


@pytest.mark.parametrize("batch_size", [16, 64])
def test_the_criterion_s_ignored_class_is_no_error(batch_size):
    target = torch.tensor([0] * 32 + [1, 2] * 16)
    engine = tnl.Engine(
        nn.Identity(), nn.CrossEntropyLoss(ignore_index=0), meters={"e": tnl.ClassErrorMeter()}
    )
    fields = {"input": one_hot(target.clamp(min=1), 3).float(), "target": target}
    assert scores(engine, fields, batch_size)["val/e"] == 0


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 7.0])
AROUND_A_CROSS_ENTROPY = {
    "ignored": lambda o, t: cross_entropy(o.flatten(0, 1), t.flatten(), ignore_index=0),
    "a module": lambda o, t: nn.NLLLoss(CLASS_WEIGHTS, ignore_index=0)(o.log_softmax(2).mT, t),
    "shifted": lambda o, t: cross_entropy(o[:, :-1].mT, t[:, 1:], ignore_index=0),
    "with parts": lambda o, t: tnl.Loss(cross_entropy(o.mT, t, CLASS_WEIGHTS, None, 0), parts={"one": 1}),
}


@pytest.mark.parametrize("criterion", AROUND_A_CROSS_ENTROPY.values(), ids=AROUND_A_CROSS_ENTROPY)
def test_settings_inside_a_function_weigh_its_batches_and_reach_the_meters(criterion):
    input, target = tagged()
    target = target.clamp(min=0)
    target[0], target[3, 1] = 0, 1
    engine = tnl.SGDEngine(nn.Linear(3, 3), criterion, lr=1.0, meters={"error": tnl.ClassErrorMeter()})
    plain = copy.deepcopy(engine.network)
    loss = criterion(output := plain(input), target)
    (loss := getattr(loss, "value", loss)).backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    wrong = 100 * (output.argmax(2) != target)[target != 0].double().mean().item()
    fields = {"input": input, "target": target}
    found = scores(engine, fields, 4)
    assert (found["val/loss"], found["val/error"]) == pytest.approx((loss.item(), wrong))
    samples = tnl.DataModule(tnl.TensorDataset(fields), batch_size=1, shuffle=False)
    trainer(accumulate_grad_batches=16).fit(engine, samples)
    torch.testing.assert_close(weights(engine), weights(plain))


def test_a_criterion_that_a_hook_puts_in_is_called_and_weighed():
    engine = tnl.Engine(nn.Identity(), nn.CrossEntropyLoss())
    engine.hooks.on_start(lambda _: setattr(engine, "criterion", nn.CrossEntropyLoss(CLASS_WEIGHTS)))
    fields = {"input": torch.randn(9, 3), "target": torch.arange(9) // 3}
    expected = cross_entropy(*fields.values(), CLASS_WEIGHTS).item()
    assert scores(engine, fields, 4) == {"val/loss": pytest.approx(expected)}


def test_meters_follow_the_criterion_s_class_axis_and_an_unknown_one_is_refused():
    fields = {"input": torch.randn(6, 3, 3, 3), "target": torch.randint(3, (6, 3, 3))}
    meters = {"error": tnl.ClassErrorMeter()}
    wrong = 100 * (fields["input"].argmax(1) != fields["target"]).double().mean().item()
    assert scores(tnl.Engine(nn.Identity(), nn.CrossEntropyLoss(), meters=meters), fields, 4)[
        "val/error"
    ] == pytest.approx(wrong)
    with pytest.raises(ValueError, match=r"which axis.*meter_inputs"):
        scores(tnl.Engine(nn.Identity(), lambda o, t: cross_entropy(o, t), meters=meters), fields, 4)


def test_one_logit_serves_the_error_confusion_and_auc_meters():
    fields = {"input": torch.tensor([0.1, 0.2, 0.3, 0.9]), "target": torch.tensor([0.0, 1, 1, 1])}
    meters = {"error": tnl.ClassErrorMeter(), "confusion": tnl.ConfusionMeter(2), "auc": tnl.AUCMeter()}
    for criterion, error in ((nn.BCEWithLogitsLoss(), 25), (nn.BCELoss(), 50)):
        result = scores(tnl.Engine(nn.Identity(), criterion, meters=meters), fields, 3)
        assert (result["val/error"], result["val/auc"]) == (error, 1)


def test_wrapped_meters_of_values_get_the_loss():
    meters = {"running": torchmetrics.aggregation.RunningMean(), "root": tnl.AverageValueMeter() ** 0.5}
    engine = tnl.Engine(nn.Identity(), nn.MSELoss(), meters=meters)
    result = scores(engine, {"input": torch.full((4,), 5.0), "target": torch.ones(4)}, 2)
    assert result == {"val/loss": 16, "val/running": 16, "val/root": 4}


def test_val_meters_serve_mixup():
    engine, fit = classifier(val_meters={"error": tnl.ClassErrorMeter()}), trainer()

    @engine.hooks.on_sample(stage="train")
    def mix(state):
        input, target = state.sample["input"], one_hot(state.sample["target"], 3).float()
        state.sample = tuple(0.7 * each + 0.3 * each.roll(1, 0) for each in (input, target))

    fit.fit(engine, data())
    assert set(fit.callback_metrics) == {"train/loss", "val/loss", "val/error"}
    assert "test/error" in fit.test(engine, data(), verbose=False)[0]
    with pytest.raises(ValueError, match="in meters and in val_meters"):
        classifier(meters={"e": tnl.MSEMeter()}, val_meters={"e": tnl.MSEMeter()})


def test_a_batch_without_a_loss_is_skipped():
    class Skipping(tnl.OptimEngine):
        def compute_loss(self, state):
            return None if state.t == 1 else super().compute_loss(state)

    engine = Skipping(nn.Linear(4, 3), cross_entropy, meters={"counts": tnl.ConfusionMeter(3)})
    plain = tnl.OptimEngine(copy.deepcopy(engine.network), cross_entropy)
    trainer().fit(engine, data(12))
    trainer().fit(plain, data(train=tnl.TensorDataset(points(12)).sample([0, 1, 2, 3, 8, 9, 10, 11])))
    assert torch.equal(weights(engine), weights(plain))
    assert [engine.meters[stage]["counts"].value().sum() for stage in ("train", "val")] == [8, 4]


def test_the_sanity_check_does_not_fail_for_want_of_a_hook():
    engine, fit = classifier(), trainer()
    engine.hooks.on_sample(lambda state: setattr(state, "sample", (state.sample["x"], state.sample["y"])))
    samples = tnl.TensorDataset(dict(zip("xy", points(8).values(), strict=True)))
    fit.fit(engine, tnl.DataModule(samples, samples, batch_size=4))
    assert fit.callback_metrics["val/loss"] > 0


class Tokens(nn.Module):
    """Computes its own loss, with or without a causal model's shift."""

    def __init__(self, shift, smoothing=0.0):
        super().__init__()
        self.shift, self.smoothing = shift, smoothing

    def forward(self, scores, labels):
        logits, target = (scores[:, :-1], labels[:, 1:]) if self.shift else (scores, labels)
        loss = cross_entropy(logits.transpose(1, 2), target, label_smoothing=self.smoothing)
        return {"loss": loss, "logits": scores}


ONE_FOR_ALL_MODELS = tnl.ModelLoss()


@pytest.mark.parametrize("shift", [False, True])
def test_a_model_s_own_loss_is_weighed_and_measured_by_the_targets_that_it_scores(shift):
    fields = dict(zip(("scores", "labels"), tagged(), strict=True))
    loss = Tokens(shift)(**fields)["loss"]
    engine = tnl.Engine(Tokens(shift), ONE_FOR_ALL_MODELS, meters={"perplexity": tnl.PerplexityMeter()})
    assert scores(engine, fields, 3) == pytest.approx(
        {"val/loss": loss.item(), "val/perplexity": loss.exp().item()}
    )


def test_model_loss_names_what_it_lacks():
    fields = dict(zip(("scores", "labels"), tagged(), strict=True))
    with pytest.raises(ValueError, match="Pass shift=True"):
        scores(tnl.Engine(Tokens(True, 0.3), tnl.ModelLoss()), fields, 16)
    assert scores(tnl.Engine(Tokens(True, 0.3), tnl.ModelLoss(shift=True)), fields, 16)["val/loss"] > 0
    with pytest.raises(ValueError, match='found no "loss"'):
        scores(tnl.Engine(nn.Identity(), tnl.ModelLoss()), {"input": torch.ones(2)}, 2)
    with pytest.raises(TypeError, match="mapping of the network's keywords"):
        trainer().test(tnl.Engine(nn.Identity(), tnl.ModelLoss()), DataLoader([(1, 2)]))
    with pytest.raises(TypeError, match=r"tnl\.ModelLoss"):
        scores(tnl.Engine(Tokens(True), cross_entropy), fields, 16)


def test_meters_get_a_regression_heads_logits_in_the_targets_shape():
    class Regressor(nn.Module):
        def forward(self, value, labels):
            return {"loss": (value - labels).square().mean(), "logits": value[:, None]}

    fields = {"value": torch.randn(10), "labels": torch.randn(10)}
    engine = tnl.Engine(Regressor(), tnl.ModelLoss(), meters={"mse": tnl.MSEMeter()})
    expected = (fields["value"] - fields["labels"]).square().mean().item()
    assert scores(engine, fields, 4)["val/mse"] == pytest.approx(expected)


def test_torchmetrics_take_logits_between_0_and_1_for_logits():
    logits = torch.tensor([0.2, 0.3, -0.1, 0.1, -2.0, 0.4])
    meters = {"accuracy": torchmetrics.Accuracy("binary"), "auc": torchmetrics.AUROC("binary")}
    engine = tnl.Engine(nn.Identity(), nn.BCEWithLogitsLoss(), meters=meters)
    result = scores(engine, {"input": logits, "target": (logits > 0).float()}, 2)
    assert (result["val/accuracy"], result["val/auc"]) == (1, 1)
