"""Time one step of live streams in an exported graph beside eager torch: `python -m benchmarks.export`.

Every contender carries its state from step to step. The graph also takes `start`, which the others lack.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import tn_lightning as tnl
from benchmarks.harness import duration, machine, onnx_session, race, table

SHAPES = [(16, 64, 1, 1), (64, 256, 2, 1), (16, 64, 1, 64), (64, 256, 2, 64)]
CELLS = {"LSTM": (tnl.LSTM, nn.LSTM), "GRU": (tnl.GRU, nn.GRU)}


def eager(network: nn.Module, input: torch.Tensor) -> Callable[[], None]:
    state = None

    def step() -> None:
        nonlocal state
        state = network(input, state)[1]

    return step


def exported(network: nn.Module, input: torch.Tensor) -> Callable[[], None]:
    with tempfile.TemporaryDirectory() as folder:
        tnl.export(network, input, path := Path(folder, "model.onnx"))
        session = onnx_session(path)
    shape = network.num_layers, input.shape[1], network.hidden_size
    names = [port.name for port in session.get_inputs()[2:]]
    feed = {"input": input.numpy(), "start": np.zeros(input.shape[1], bool)}
    feed |= {name: np.zeros(shape, np.float32) for name in names}
    return lambda: feed.update(zip(names, session.run(None, feed)[1:], strict=True))


def row(cell: str, inputs: int, hidden: int, layers: int, streams: int) -> list[str]:
    ours, peer = (kind(inputs, hidden, layers).eval() for kind in CELLS[cell])
    peer.load_state_dict(ours.state_dict())
    input = torch.randn(1, streams, inputs)
    contenders = {"graph": exported(ours, input), "ours": eager(ours, input), "peer": eager(peer, input)}
    with torch.no_grad():
        times = race(contenders)
    ratio = min(times["ours"], times["peer"]) / times["graph"]
    return [cell, f"{inputs}, {hidden}, {layers}, {streams}", *map(duration, times.values()), f"{ratio:.1f}×"]


def main() -> None:
    print(f"{machine()}, onnxruntime {onnxruntime.__version__}\n")
    header = ["Cell", "Input, hidden, layers, streams", "Exported", "tnl", "torch.nn", "Over the faster"]
    table(header, (row(cell, *shape) for cell in CELLS for shape in SHAPES))


if __name__ == "__main__":
    main()
