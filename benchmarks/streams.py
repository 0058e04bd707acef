"""One step of live streams: `tnl.Streams` beside eager torch and ONNX Runtime, and with many streams.

python -m benchmarks.streams
"""

import importlib.util
import io
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import tn_lightning as tnl
from benchmarks.harness import duration, machine, onnx_session, race, table

SHAPES = [(16, 64, 1, 1), (64, 256, 2, 1), (16, 64, 1, 64), (64, 256, 2, 64)]
Step = Callable[[], object]


def fed(network: nn.Module, input: Tensor) -> Step:
    streams, inputs = tnl.Streams(network), dict(enumerate(input.unbind(1)))
    streams.feed(inputs)
    return lambda: streams.feed(inputs)


def eager(network: nn.Module, inputs: list[Tensor]) -> Step:
    """One call for each of the inputs, which carries its own state."""
    states = [None] * len(inputs)

    def step() -> None:
        with torch.no_grad():
            for number, input in enumerate(inputs):
                states[number] = network(input, states[number])[1]

    return step


def onnx_runtime(network: nn.LSTM, input: Tensor) -> Step:
    """One batched call of torch's own export."""
    state, file = torch.zeros(network.num_layers, input.shape[1], network.hidden_size), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, (input, (state, state.clone())), file, input_names=["x", "h", "c"], dynamo=False
        )
    session = onnx_session(file.getvalue())
    given = {"x": input.numpy(), "h": state.numpy(), "c": state.numpy()}

    def step() -> None:
        _, given["h"], given["c"] = session.run(None, given)

    return step


def one_step() -> Iterator[list[str]]:
    for *sizes, count in SHAPES:
        ours, theirs, input = tnl.LSTM(*sizes).eval(), nn.LSTM(*sizes).eval(), torch.randn(1, count, sizes[0])
        contenders = {
            "streams": fed(ours, input),
            "bare": eager(ours, [input]),
            "loop": eager(theirs, list(input.split(1, 1))),
        }
        if importlib.util.find_spec("onnxruntime"):
            contenders["onnx"] = onnx_runtime(theirs, input)
        times = race(contenders, rounds=21)
        yield [
            ", ".join(map(str, [*sizes, count])),
            *(duration(times[name]) if name in times else "" for name in ("streams", "bare", "loop", "onnx")),
            f"{times['streams'] / times['bare']:.2f}×",
            f"{times['loop'] / times['streams']:.1f}×",
        ]


def many_streams() -> Iterator[list[str]]:
    network = tnl.LSTM(16, 64).eval()
    for count in (100, 1000, 10_000, 100_000):
        streams, inputs = tnl.Streams(network), dict(enumerate(torch.randn(count, 1, 16)))
        streams.feed(inputs)
        some = {key: inputs[key] for key in torch.randperm(count)[:64].tolist()}
        times = race(
            {"all": lambda s=streams, x=inputs: s.feed(x), "some": lambda s=streams, x=some: s.feed(x)}
        )
        yield [f"{count:,}", duration(times["all"] / count), duration(times["some"] / len(some))]


if __name__ == "__main__":
    print(machine(), end="\n\n")
    columns = ["`Streams.feed`", "`tnl.LSTM`, one batch", "`nn.LSTM`, a loop", "ONNX Runtime, one batch"]
    table(
        ["Input, hidden, layers, streams", *columns, "Cost over the bare network", "Gain over the loop"],
        one_step(),
    )
    table(["Live streams", "For each, all fed", "For each, 64 fed"], many_streams())
