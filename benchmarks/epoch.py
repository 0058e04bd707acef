"""Time an epoch of a language model on ragged text: `python -m benchmarks.epoch [--help] [ROW ...]`.

The peers are plain loops over whole documents on nn.LSTM. Every contender scores the same positions with the
same model, and ours takes a chunk of the mean length, so that all make about as many updates. Ours runs under
the Trainer, planning and start-up included, on the LSTM backend "torch" and, with the fused plugin, on
"auto". On a GPU that also runs with `cuda_graph=True`, the recording included. All use fused Adam, and run
the backward pass on the calling thread.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import tn_lightning as tnl
from benchmarks.harness import machine, race, table, trainer

SYMBOLS = 96
ADAM = partial(torch.optim.Adam, fused=True)
Shape = tuple[int | float, ...]
ROWS: dict[str, Shape] = {
    # lanes, embedding, hidden, layers, median and spread of the lengths, batches on a CPU and on a GPU
    "char": (32, 64, 256, 1, 64, 0.37, 40, 100),
    "ragged": (32, 64, 256, 1, 50, 0.8, 30, 100),
    "small": (16, 32, 64, 1, 30, 0.45, 200, 100),
    "deep": (20, 200, 200, 2, 33, 0.4, 40, 100),
    "wide": (128, 128, 512, 2, 100, 0.3, 4, 40),
}


class Model(nn.Module):
    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(SYMBOLS, lstm.input_size), lstm
        self.head = nn.Linear(lstm.hidden_size, SYMBOLS)

    def forward(self, input: Tensor, state: Any = None, reset: Tensor | None = None) -> tuple[Tensor, Any]:
        hidden, state = self.lstm(self.embed(input), state, reset=reset)
        return self.head(hidden), state


def padded_loss(model: Model, batch: list[dict[str, Tensor]], device: str) -> Tensor:
    input, target = (
        pad_sequence([each[key] for each in batch], padding_value=padding).to(device, non_blocking=True)
        for key, padding in (("input", 0), ("target", -100))
    )
    return nn.functional.cross_entropy(
        model.head(model.lstm(model.embed(input))[0]).flatten(0, 1), target.flatten()
    )


@torch.autograd.set_multithreading_enabled(False)
def plain_loop(model: Model, batches: list[Any], device: str, half: bool = False) -> None:
    optimizer = ADAM(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = padded_loss(model, batch, device)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def ours(model: Model, data: Callable[[], Any], device: str, graph: bool, precision: str) -> None:
    engine = tnl.TBPTTEngine(model, nn.CrossEntropyLoss(), ADAM, cuda_graph=graph)
    trainer(gradient_clip_val=1.0, accelerator=device, precision=precision).fit(engine, data())


def random_shape(seed: int) -> Shape:
    """Return a shape that no tuning has seen, with an epoch of a second or two."""
    choose = np.random.default_rng(seed).choice
    lanes, hidden, layers = choose([16, 24, 32, 48, 64]), choose([96, 128, 160, 256, 384]), choose([1, 2])
    median = choose([30, 50, 80])
    batches = np.clip(1e10 // (lanes * median * layers * hidden**2), 20, 200)
    sizes = map(int, (lanes, choose([32, 64, 128]), hidden, layers, median))
    return (*sizes, choose([0.3, 0.5, 0.7]), int(batches), 100)


def rows(shape: Shape, device: str, half: bool) -> list[list[str]]:
    lanes, *sizes, median, spread, on_cpu, on_gpu = shape
    count = on_cpu if device == "cpu" else on_gpu
    lengths = (
        np.random.default_rng(0).lognormal(np.log(median), spread, lanes * count).round().astype(int) + 1
    )
    texts = torch.randint(SYMBOLS, (int(lengths.sum() + len(lengths)),)).split((lengths + 1).tolist())
    documents = [{"input": text[:-1], "target": text[1:]} for text in texts]
    shuffled, by_length = (
        [[documents[index] for index in batch] for batch in order.reshape(count, lanes)]
        for order in (np.arange(len(lengths)), lengths.argsort())
    )
    peer = partial(plain_loop, Model(nn.LSTM(*sizes)).to(device), device=device)
    peers = {"shuffled": partial(peer, shuffled), "sorted": partial(peer, by_length)}
    if half:
        peers["sorted in bfloat16"] = partial(peer, by_length, half=True)
    backends = {"torch": ("torch", False, "32-true")}
    if importlib.util.find_spec("tnl_fused_lstm") is not None:
        backends["fused"] = "auto", False, "32-true"
        if half:
            backends["fused, bf16-mixed"] = "auto", False, "bf16-mixed"
        if device == "cuda":
            backends["graph"] = "auto", True, "32-true"
    chunk = round(lengths.mean())
    data = partial(tnl.SequenceDataModule, documents, lanes=lanes, chunk=chunk)
    engines = {
        name: partial(ours, Model(tnl.LSTM(*sizes, backend=backend)), data, device, *settings)
        for name, (backend, *settings) in backends.items()
    }
    seconds = race(peers | engines, rounds=3)
    fill = lengths.sum() / (lanes * lengths.reshape(count, lanes).max(1).sum())
    return [
        [
            ", ".join(map(str, [lanes, chunk, *sizes])),
            f"{fill:.0%}",
            each,
            f"{lengths.sum() / seconds[each]:,.0f}",
            *(f"{seconds[peer] / seconds[each]:.2f}×" for peer in peers),
        ]
        for each in backends
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--half", action="store_true", help="also time bfloat16, if the device has it")
    names = f"{', '.join(ROWS)}, or a number to seed a random shape"
    parser.add_argument("rows", nargs="*", default=list(ROWS)[:-1], help=names)
    arguments = parser.parse_args()
    print(machine())
    shapes = [ROWS.get(name) or random_shape(int(name)) for name in arguments.rows]
    header = ["Lanes, chunk, input, hidden, layers", "Fill", "Ours", "Positions/s"]
    table(
        [*header, "Shuffled", "Sorted", *["Sorted, in bfloat16"] * arguments.half],
        (row for shape in shapes for row in rows(shape, arguments.device, arguments.half)),
    )
