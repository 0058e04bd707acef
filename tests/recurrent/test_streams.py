import collections
import copy
import gc
import io
import random
import tracemalloc
import uuid
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tn_lightning as tnl
from tests.recurrent import architectures
from tests.recurrent.zoo import RIGHT, WRONG, AroundGRU, D, Wrapped, alone
from tests.support import Tagger
from tn_lightning._internal.tree import tensors

# A stream never takes over another's lane, so these two are right here without `initial_state`.
NETWORKS = RIGHT | {name: WRONG[name][0] for name in ("learned start", "memory empty at None")}
NETWORKS |= architectures.PUBLISHED | {"undeclared RWKV": architectures.RWKV}


def through_a_file(streams):
    file = io.BytesIO()
    torch.save(streams.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", NETWORKS)
def test_joins_feeds_ends_saves_and_loads_give_each_stream_what_it_gets_alone(name):
    choose, network = random.Random(name), NETWORKS[name]()
    reference = copy.deepcopy(network).eval()
    training = network.train(name in ("LSTM with dropout", "batch norm")).training
    streams, histories, keys = tnl.Streams(network, lanes=3, chunk=4), {}, []
    tolerance = {"atol": 5e-3 if name == "log space" else 2e-5, "rtol": 1e-5}
    for _ in range(70):
        action = choose.choice(["feed", "feed", "again", "again", "end", "load", "rollout", "fail"])
        if action != "again":
            keys = choose.sample([*range(5), "pump", ("shop", 2)], choose.randint(1, 5))
        if action in ("feed", "again"):
            lengths = [1] if choose.random() < 0.5 else [0, 1, 1, 2, 3, 9]
            inputs = {key: torch.randn(choose.choice(lengths), D) for key in keys}
            outputs = streams.feed(inputs)
            assert list(outputs) == keys
            for key, input in inputs.items():
                whole = histories[key] = torch.cat([histories.get(key, input[:0]), input])
                expected = alone(reference, whole)[0][-len(input) :] if len(input) else input
                torch.testing.assert_close(outputs[key], expected, **tolerance)
                outputs[key].fill_(9), input.fill_(9)
        elif action == "end":
            ended = [key for key in keys if histories.pop(key, None) is not None]
            streams.end(*ended)
        elif action == "load":
            saved, streams = through_a_file(streams), tnl.Streams(copy.deepcopy(network), lanes=3, chunk=4)
            streams.load_state_dict(saved)
        elif action == "rollout":
            inputs = {key: torch.randn(1, D) for key in keys}
            for key, future in streams.rollout(inputs, 3, lambda output: output.sin_()).items():
                whole = torch.cat([histories.get(key, future[:0]), inputs[key], future[:-1].sin()])
                torch.testing.assert_close(future, alone(reference, whole)[0][-3:], **tolerance)
        elif histories:
            with pytest.raises((ValueError, RuntimeError)):
                streams.feed({key: torch.randn(2, D) for key in keys} | {"bad": torch.randn(2, D, 5, 7)})
        if choose.random() < 0.3:
            assert set(streams) == set(histories) and len(streams) == len(histories)
    assert network.training == training


def test_whole_histories_leave_each_final_state_and_no_call_is_large():
    network, sizes = nn.LSTM(D, 5, 2), []
    histories = {number: torch.randn(length, D) for number, length in enumerate([700, 1, 33, 700, 90, 0])}
    streams = tnl.Streams(network, lanes=2, chunk=16, check=False)
    with network.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].shape[:2].numel())):
        assert streams.advance(histories) is None
    assert max(sizes) == 32 and streams.state(5) is None
    for key in range(5):
        streams.state(key)[0].zero_()
        torch.testing.assert_close(streams.state(key), alone(network, histories[key])[1])


@pytest.mark.parametrize("name", ["complex", "tnl.LSTM"])
def test_a_call_that_fails_half_way_moves_no_stream(name):
    network = RIGHT[name]().eval()
    streams, input = tnl.Streams(network, chunk=2), torch.randn(8, D)
    streams.feed({"a": input[:2], "b": input[:2]})

    def fail(_, arguments, result):
        if (arguments[0] == 7).any():
            raise ArithmeticError

    for a, b in [(7 + 0 * input[:1], input[:1]), (torch.cat([input, 7 + 0 * input]), input)]:
        with network.register_forward_hook(fail), pytest.raises(ArithmeticError):
            streams.feed({"a": a, "b": b})
    torch.testing.assert_close(streams.feed({"b": input[2:]})["b"], alone(network, input)[0][2:])
    assert list(streams) == ["a", "b"]


@pytest.mark.parametrize("name", ["GRU", "tnl.LSTM", "masked attention"])
def test_nan_stays_in_its_stream(name):
    network, input = RIGHT[name](), torch.randn(6, D)
    streams, expected = tnl.Streams(network), alone(network, input)[0]
    first = streams.feed({"sick": torch.full((3, D), torch.nan), "well": input[:3]})
    streams.end("sick")
    second = streams.feed({"sick": input, "well": input[3:]})
    assert first["sick"].isnan().all()
    torch.testing.assert_close([torch.cat([first["well"], second["well"]]), second["sick"]], [expected] * 2)


def test_memory_follows_the_live_streams():
    def held():
        gc.collect()
        found = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(
            {each.data_ptr(): each.nbytes() for each in found}.values()
        ), tracemalloc.get_traced_memory()[0]

    network, step = nn.GRU(D, 16), torch.ones(1, D)
    streams = tnl.Streams(network)
    streams.feed({"stays": step})
    before = held()[0]
    tracemalloc.start()
    try:
        streams.advance(dict.fromkeys(range(20_000), step))
        assert held()[0] - before >= 20_000 * 16 * 4
        streams.end(*range(20_000))
        kept, objects = held()
    finally:
        tracemalloc.stop()
    assert kept - before < 1000 and objects < 50_000
    torch.testing.assert_close(
        streams.feed({"stays": step})["stays"], alone(network, step.repeat(2, 1))[0][1:]
    )


def test_tokens_as_lists_and_arrays_through_an_engine():
    network = Tagger(dropout=0.5)
    outputs = tnl.Streams(tnl.TBPTTEngine(network)).feed(
        {"list": [1, 2], "array": np.array([1, 2], np.uint8)}
    )
    expected = alone(network.eval(), torch.tensor([1, 2]))[0]
    torch.testing.assert_close(outputs, {"list": expected, "array": expected})
    assert not outputs["list"].requires_grad


def test_mappings_in_and_out():
    def run(layer, input, state):
        output, state = layer(input["x"] * input["scale"][..., None], state)
        return {"value": output, "penalty": output.mean()}, state

    network, x, scale = Wrapped(nn.GRU(D, D), run), torch.randn(5, D), torch.rand(5)
    streams = tnl.Streams(network, chunk=2)
    outputs = streams.feed({1: {"x": x, "scale": scale}, 2: {"scale": scale[:3].numpy(), "x": x[:3]}})
    expected = network.layer(x * scale[:, None])[0]
    torch.testing.assert_close([outputs[1]["value"], outputs[2]["value"]], [expected, expected[:3]])
    assert outputs[1]["penalty"].isnan()
    start = {key: {"x": x[3:4], "scale": scale[3:4]} for key in (2, "new")}
    future = streams.rollout(start, 4, lambda output: {"x": output["value"], "scale": torch.ones(2)})
    torch.testing.assert_close(future[2]["value"][0], expected[3])
    assert future["new"]["value"].shape == (4, D) and "new" not in streams
    assert streams.rollout(start, 0, None)[2]["value"].shape == (0, D)


@pytest.mark.parametrize("name", ["state space", "complex", "masked attention"])
def test_the_same_streams_step_by_step(name):
    network, input = RIGHT[name]().eval(), torch.randn(2, 12, D)
    streams = tnl.Streams(network)
    steps = [streams.feed({"a": a, "b": b}) for a, b in input.unsqueeze(2).unbind(1)]
    for key, own in zip("ab", input, strict=True):
        output, state = alone(network, own)
        torch.testing.assert_close(torch.cat([step[key] for step in steps]), output)
        torch.testing.assert_close(tensors(streams.state(key)), tensors(state))


def test_inference_mode_may_come_and_go():
    network, input = nn.GRU(D, D), torch.randn(3, D)
    streams = tnl.Streams(network)
    with torch.inference_mode():
        streams.feed({1: input[:1], 2: input[:2]})
    streams.feed({1: input[1:2], 3: input})
    torch.testing.assert_close(streams.feed({1: input[2:]})[1], alone(network, input)[0][2:])


@pytest.mark.parametrize(
    "name", ["same-padded convolution", "mean over lanes", "ignored state", "int position"]
)
def test_a_wrong_network_is_refused_on_its_first_step(name):
    build, message = WRONG[name]
    streams = tnl.Streams(build())
    with pytest.raises(ValueError, match=message):
        streams.feed({"a": torch.zeros(1, D)})
    assert not len(streams)


def test_bad_input_is_named():
    streams, step = tnl.Streams(nn.GRU(D, D)), torch.ones(1, D)
    with pytest.raises(RuntimeError, match=r"'a' brought \(4,\), taken as \(t, ...\)"):
        streams.feed({"a": step[0]})
    streams.feed({"a": step})
    for call, kind, message in [
        (lambda: streams.feed(step), TypeError, "by stream"),
        (lambda: streams.feed({"a": step, "b": torch.ones(1, 9)}), ValueError, r"'b' has steps of \(9,\)"),
        (lambda: streams.feed({"a": step[0]}), ValueError, r"'a' has steps of \(\) .*one step is"),
        (lambda: streams.feed({"a": step, "b": step.double().numpy()}), ValueError, "'b'.*float64.*float32"),
        (lambda: streams.feed({"b": {"x": step}}), ValueError, "'b' has steps of several fields"),
        (lambda: streams.feed({torch.tensor(1): step}), TypeError, "item"),
        (lambda: streams.feed({"b": 1.0}), ValueError, "'b'.*time must be the first axis"),
        (lambda: streams.feed({"b": "text"}), ValueError, "'b' is no array"),
        (lambda: streams.end("a", "b"), KeyError, "no stream 'b'"),
        (lambda: streams.state("b"), KeyError, "no stream 'b'"),
        (lambda: streams.rollout({"a": torch.ones(2, D)}, 2, abs), ValueError, "one step"),
        (
            lambda: streams.rollout({"a": step}, 2, lambda output: output[0]),
            ValueError,
            "4 rows for 1 streams",
        ),
        (lambda: streams.rollout({"a": step}, -1, abs), ValueError, "steps"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert list(streams) == ["a"] and streams.feed({}) == {}


def test_saved_streams_are_refused_for_another_network():
    streams = tnl.Streams(nn.GRU(D, D))
    streams.feed({np.int64(3): torch.ones(2, D)})
    saved = through_a_file(streams)
    for network, options, changes, message in [
        (nn.GRU(D, D), {}, {}, "another network, or other weights"),
        (nn.GRU(D, 5), {"strict": False}, {}, "another network, whose state"),
        (nn.LSTM(D, D), {"strict": False}, {}, "another network, whose state"),
        (streams.network, {}, {"format": 2}, "upgrade"),
    ]:
        other = tnl.Streams(network)
        other.feed({"own": torch.ones(1, D)})
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(saved | changes, **options)
        assert list(other) == ["own"]
    with pytest.raises(ValueError, match="no saved streams"):
        streams.load_state_dict(streams.network.state_dict())
    tuned = tnl.Streams(AroundGRU())
    tuned.load_state_dict(saved, strict=False)
    assert torch.equal(tuned.state(3), streams.state(3))
    streams.load_state_dict(through_a_file(tnl.Streams(streams.network)))
    assert not len(streams)


def test_a_key_that_would_not_load_is_refused_when_saving():
    streams = tnl.Streams(nn.GRU(D, D))
    streams.feed({uuid.UUID(int=1): torch.ones(1, D)})
    with pytest.raises(TypeError, match="of type UUID"):
        streams.state_dict()


def running_sum(_, input, state):
    sums = input.cumsum(0) + (0 if state is None else state)
    return sums, sums[-1]


@pytest.mark.parametrize("odd", [torch.ones(1, 1), torch.ones(1), torch.ones(1, D).double()])
def test_steps_that_a_network_would_broadcast_or_promote_are_refused(odd):
    streams, step = tnl.Streams(Wrapped(None, running_sum).eval()), torch.ones(1, D)
    streams.feed({"a": step})
    for inputs in {"a": odd}, {"b": odd}, {"a": step, "b": odd}:
        with pytest.raises(ValueError, match=f"stream '{list(inputs)[-1]}' has steps of"):
            streams.feed(inputs)
    torch.testing.assert_close(streams.feed({"a": step}), {"a": 2 * step})


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_lists_take_the_precision_of_the_network(dtype):
    network, steps = nn.GRU(1, D).to(dtype), [[0.1], [0.7], [2]]
    streams = tnl.Streams(network)
    outputs = [streams.feed({"a": part})["a"] for part in (steps[:2], steps[2:])]
    expected = alone(network, torch.tensor(steps, dtype=dtype))[0]
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(torch.cat(outputs), expected, atol=tolerance, rtol=0)


def test_a_state_that_is_a_view_keeps_no_chunk_alive():
    chunks, most = weakref.WeakSet(), []

    def run(_, input, state):
        most.append(len(chunks))
        sums, last = running_sum(_, input, state)
        chunks.add(sums.untyped_storage())
        return sums, last

    streams = tnl.Streams(Wrapped(None, run), lanes=2, check=False)
    streams.advance(dict.fromkeys(range(40), torch.ones(64, D)))
    assert max(most) <= 2 and streams.state(7).tolist() == [[64] * D]


def test_any_mapping_of_fields_is_saved_and_another_container_is_refused():
    network = Wrapped(None, lambda _, input, state: running_sum(_, tensors(input)[0], state))
    streams, step = tnl.Streams(network), torch.ones(1, D)
    streams.feed({"a": collections.UserDict(x=step)})
    streams.load_state_dict(through_a_file(streams))
    assert torch.equal(streams.feed({"a": {"x": step}})["a"], 2 * step)
    with pytest.raises(ValueError, match=r"'a' has the fields \['y'\], but the first input had \['x'\]"):
        streams.feed({"a": {"y": step}})
    streams = tnl.Streams(network)
    streams.feed({"a": collections.namedtuple("Fields", "x")(step)})
    with pytest.raises(TypeError, match="of type Fields"):
        streams.state_dict()


def test_a_list_that_grows_in_the_state_is_refused_before_a_stream_joins():
    streams = tnl.Streams(architectures.WRONG["a list that grows"][0]())
    with pytest.raises(ValueError, match="stack a list that grows"):
        streams.feed({"a": torch.ones(2, D)})
    assert not len(streams)
