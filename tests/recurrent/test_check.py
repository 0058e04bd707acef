import copy
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import tn_lightning as tnl
from tests.recurrent import architectures
from tests.recurrent.zoo import (
    NOISY,
    RIGHT,
    WRONG,
    AroundGRU,
    Attention,
    D,
    WithReset,
    Wrapped,
    normalised,
    same_padded,
)
from tests.support import trainer, weights
from tn_lightning.recurrent.stateful.check import Usage, check_network

PRECISIONS = ["float32", "float64", "bfloat16", "autocast"]
SEEDS = range(3)


def fit(network, lanes=4, chunk=4, draw=torch.randn, length=8, **options):
    samples = [{"input": draw(length, D), "target": torch.randn(length, D)} for _ in range(lanes)]
    engine = tnl.TBPTTEngine(network, nn.MSELoss(), **options)
    trainer().fit(engine, tnl.SequenceDataModule(samples, lanes=lanes, chunk=chunk))


def check(build, seed=0, precision="float32", longest=0):
    torch.manual_seed(seed)
    dtype = getattr(torch, precision.replace("autocast", "float32"))
    network, input = build().to(dtype), torch.randn(5, 3, D).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        check_network(network, input, torch.ones(5, 3, dtype=torch.bool), Usage(longest))


@pytest.mark.parametrize("name", RIGHT | NOISY)
@pytest.mark.usefixtures("lstm_under_autocast")
def test_a_right_network_is_accepted_in_every_precision(name):
    for seed in SEEDS:
        for precision in PRECISIONS:
            assert check((RIGHT | NOISY)[name], seed, precision, longest=20) is None


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.usefixtures("lstm_under_autocast")
def test_a_wrong_network_is_refused_in_every_precision(name):
    build, message = WRONG[name]
    for seed in SEEDS:
        for precision in PRECISIONS:
            with pytest.raises((ValueError, TypeError), match=message):
                check(build, seed, precision)


@pytest.mark.parametrize("name", WRONG)
def test_the_engine_refuses_before_any_update_even_on_one_silent_position(name):
    build, message = WRONG[name]
    for lanes, chunk, draw in [(3, 3, torch.randn), (1, 1, torch.zeros)]:
        network = build()
        before = weights(network)
        with pytest.raises((ValueError, TypeError), match=message):
            fit(network, lanes, chunk, draw)
        assert torch.equal(weights(network), before)


@pytest.mark.parametrize("name", RIGHT | NOISY)
def test_a_right_network_trains(name):
    network = (RIGHT | NOISY)[name]()
    before = weights(network)
    fit(network)
    assert network.training and not torch.equal(weights(network), before)


@pytest.mark.parametrize("name", architectures.RIGHT | architectures.WRONG)
def test_published_architectures_and_their_usual_slips(name):
    for seed, precision in enumerate(PRECISIONS):
        if name in architectures.RIGHT:
            assert check(architectures.RIGHT[name], seed, precision, longest=40) is None
            continue
        build, message = architectures.WRONG[name]
        with pytest.raises(ValueError, match=message):
            check(build, seed, precision, longest=40)


def test_a_right_network_costs_few_calls_and_positions():
    network, sizes = tnl.LSTM(D, D, backend="torch"), []
    network.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].shape[:2].numel()))
    check(lambda: network, longest=10**6)
    assert len(sizes) <= 12 and sum(sizes) < 650


def test_training_is_checked_even_after_a_validation_that_zero_weights_have_passed():
    samples = [{"input": torch.randn(6, D), "target": torch.randn(6, D)}]
    engine = tnl.TBPTTEngine(WRONG["learned start at zero"][0](), nn.MSELoss())
    data = tnl.SequenceDataModule(samples, samples, lanes=1, chunk=4)
    trainer().validate(engine, data, verbose=False)
    with pytest.raises(ValueError, match="initial_state"):
        trainer().fit(engine, data)


def test_check_false_lets_a_network_look_ahead_or_count_in_an_int():
    for network in (same_padded(), WRONG["int position"][0]()):
        before = weights(network)
        fit(network, check=False)
        assert not torch.equal(weights(network), before)


def test_a_dropped_state_needs_no_memory_but_must_not_look_ahead():
    fit(WRONG["convolution with no state"][0](), boundary="reset")
    with pytest.raises(ValueError, match="looks ahead"):
        fit(same_padded(), boundary="reset")


def test_a_memory_shorter_than_what_a_chunk_sees_is_refused_if_a_sequence_outgrows_it():
    class Unbanded(RIGHT["masked attention"]):
        def __init__(self):
            Attention.__init__(self, window=30, banded=False)

    fit(Unbanded(), length=31)
    with pytest.raises(ValueError, match="in a long sequence"):
        fit(Unbanded(), length=50)


@pytest.mark.parametrize("length", [3, 40])
def test_a_dilated_layer_that_misses_reset_is_refused(length):
    network = WithReset(tnl.CausalConv(D, D, 2, dilation=16), lambda layer, x, state, _: layer(x, state))
    with pytest.raises(ValueError, match="crosses a reset"):
        fit(network, length=length)


def test_a_chaotic_network_is_not_blamed_for_its_rounding():
    def chaotic():
        network = nn.RNN(D, 64)
        nn.init.normal_(network.weight_hh_l0, std=0.4)
        return network

    for seed in SEEDS:
        assert check(chaotic, seed, longest=256) is None


@pytest.mark.parametrize("tokens", [[0], [0] * 9, [5], [1, 4, 2, 2, 0, 3]])
@pytest.mark.parametrize("named", [False, True])
def test_tokens_and_mappings(tokens, named):
    def embedded(layers, input, state):
        if named:
            return layers[1](layers[0](input["token"]) + layers[2](input["shop"]) + input["price"], state)
        return layers[1](layers[0](input), state)

    def predict(inner):
        input = torch.tensor(tokens)
        if named:
            input = {"token": input, "shop": 0 * input, "price": torch.ones(len(tokens), D)}
        network = Wrapped(nn.ModuleList([nn.Embedding(6, D), inner, nn.Embedding(1, D)]), embedded)
        data = tnl.SequenceDataModule(predict=[{"input": input}], lanes=2, chunk=4)
        return trainer().predict(tnl.TBPTTEngine(network), data)

    assert len(predict(nn.GRU(D, D))[0]) == len(tokens)
    with pytest.raises(ValueError, match="looks ahead"):
        predict(AroundGRU(lambda _, x: x.flip(0)))


def test_the_check_leaves_no_trace():
    def counted(network, hidden):
        network.norm.num_batches_tracked += 1
        return network.head(normalised(network, hidden)) + 0 * (random.random() + np.random.rand())

    network = AroundGRU(after=counted, norm=nn.BatchNorm1d(D), head=nn.Linear(D, D), drop=nn.Dropout().eval())
    nn.init.zeros_(network.head.weight)
    input, real = torch.randn(5, 3, D), torch.ones(5, 3, dtype=torch.bool)

    def traces():
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        modes = [module.training for module in network.modules()]
        return (generators, modes), copy.deepcopy([network.state_dict(), torch.get_rng_state(), input])

    before = traces()
    check_network(network, input, real, Usage(20))
    assert traces()[0] == before[0]
    torch.testing.assert_close(traces()[1], before[1], atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_run_is_the_same_with_and_without_the_check(precision):
    results = []
    for on in (True, False):
        torch.manual_seed(0)
        network = AroundGRU(after=lambda n, y: n.head(y), head=nn.Sequential(nn.Dropout(), nn.Linear(D, D)))
        samples = [{"input": torch.randn(n, D), "target": torch.randn(n, D)} for n in (9, 3, 4)]
        engine = tnl.TBPTTEngine(network, nn.MSELoss(), check=on)
        trainer(precision=precision).fit(engine, tnl.SequenceDataModule(samples, lanes=2, chunk=4, seed=0))
        results.append(weights(engine))
    assert torch.equal(*results)


def test_the_check_takes_under_a_second():
    start = time.thread_time()
    check(lambda: tnl.LSTM(D, 256, 2, backend="torch"), longest=10**6)
    assert time.thread_time() - start < 1


@pytest.mark.parametrize(
    ("layer", "steps", "cure"),
    [
        (nn.Linear(1, 2), torch.rand(9, 1).double(), r"\(1,\) in torch.float64.*astype"),
        (nn.Linear(1, 2), torch.rand(9), r"single numbers is \(T, 1\)"),
        (nn.GRUCell(1, 2), torch.rand(9, 1), "A cell runs one step"),
    ],
)
def test_a_layer_s_own_error_gets_the_input_and_the_usual_cure(layer, steps, cure):
    with pytest.raises((RuntimeError, ValueError), match=cure):
        tnl.Streams(tnl.Recurrent(layer, tnl.GRU(2, 2))).feed({"a": steps})


def test_a_failure_under_autocast_names_the_lstm_that_works_on_every_processor():
    with pytest.raises(RuntimeError, match=r"tnl\.LSTM takes its weights"):
        check(lambda: tnl.Recurrent(nn.LSTM(D + 1, 2)), precision="autocast")
    assert check(lambda: tnl.Recurrent(tnl.LSTM(D, 2)), precision="autocast") is None
