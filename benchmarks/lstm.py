"""Time `tnl.LSTM` beside `nn.LSTM`: `python -m benchmarks.lstm [WORK ...] [--backends ...] [--rows ...]`."""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import tn_lightning as tnl
from benchmarks.harness import duration, machine, race, table

TIMES = "\N{MULTIPLICATION SIGN}"


class Shape(NamedTuple):
    steps: int
    lanes: int
    input: int
    hidden: int
    layers: int


SHAPES = [
    Shape(50, 128, 20, 100, 1),
    Shape(35, 20, 200, 200, 2),
    Shape(35, 20, 650, 650, 2),
    Shape(128, 32, 64, 256, 2),
    Shape(512, 32, 64, 128, 1),
    Shape(256, 4, 32, 64, 1),
]
GPU_SHAPES = [
    Shape(64, 32, 64, 128, 1),
    Shape(64, 32, 64, 256, 2),
    Shape(35, 20, 650, 650, 2),
    Shape(64, 128, 128, 512, 2),
    Shape(64, 32, 256, 1024, 2),
    Shape(256, 64, 64, 256, 2),
]


def random_shape(seed: int, narrowest: int) -> Shape:
    """Draw sizes evenly on a log scale, until a call is small enough to time quickly."""
    draw = random.Random(seed)
    while True:
        ranges = (8, 400), (1, 256), (4, 600), (narrowest, 1024), (1, 3)
        shape = Shape(*(round(low * (high / low) ** draw.random()) for low, high in ranges))
        if operations(shape) * shape.steps * shape.lanes < 1.5e10:
            return shape


def operations(shape: Shape) -> int:
    """Count the floating-point operations of one position's matrix products, forward and backward."""
    return 24 * shape.hidden * (shape.input + (2 * shape.layers - 1) * shape.hidden)


def ragged(shape: Shape) -> Tensor:
    """Draw log-normal lengths, spread so that they fill as near to 38% of the rectangle as they can."""
    spread = (torch.linspace(0.1, 4, 400)[:, None] * torch.randn(shape.lanes)).exp()
    lengths = (spread / spread.amax(1, keepdim=True) * shape.steps).ceil()
    return lengths[(lengths.mean(1) / shape.steps - 0.38).abs().argmin()].long()


class Problem:
    """One shape's data, with equal weights in `nn.LSTM` and in each backend.

    Each method that takes a module is one way to do a piece of work.
    """

    def __init__(self, shape: Shape, device: str) -> None:
        torch.manual_seed(0)
        self.shape = shape
        self.graph: torch.cuda.CUDAGraph | None = None
        self.peer = nn.LSTM(*shape[2:]).to(device)
        self.input = torch.randn(shape[:3], device=device, requires_grad=True)
        self.seed = torch.randn(*shape[:2], shape.hidden, device=device)
        self.sizes = ragged(shape)
        self.data = pack_padded_sequence(self.input.detach(), self.sizes, enforce_sorted=False)
        self.data.data.requires_grad_()
        self.reset = torch.rand(shape[:2]) < 0.5 / shape.steps  # One for every other lane.
        self.reset[shape.steps // 2, 0] = True
        self.keep = (~self.reset)[:, None, :, None].to(self.input)
        self.state = tuple(torch.randn(2, shape.layers, shape.lanes, shape.hidden, device=device))

    def module(self, backend: str) -> nn.LSTM:
        lstm = tnl.LSTM(*self.shape[2:], backend=backend).to(self.input.device)
        lstm.load_state_dict(self.peer.state_dict())
        return lstm

    def train(self, lstm: nn.LSTM, output: Tensor, input: Tensor | None = None) -> object:
        seed = self.seed if output.dim() == 3 else self.seed.flatten(0, 1)[: len(output)]
        leaves = [self.input if input is None else input, *lstm.parameters()]
        return torch.autograd.grad(output, leaves, seed.to(output.dtype))

    def dense(self, lstm: nn.LSTM) -> object:
        return self.train(lstm, lstm(self.input)[0])

    def packed(self, lstm: nn.LSTM) -> object:
        return self.train(lstm, lstm(self.data)[0].data, self.data.data)

    def lengths(self, lstm: nn.LSTM) -> object:
        return self.train(lstm, lstm(self.input, lengths=self.sizes)[0])

    def resets(self, lstm: nn.LSTM) -> object:
        return self.train(lstm, lstm(self.input, self.state, reset=self.reset)[0])

    def stepped(self, lstm: nn.LSTM) -> object:
        (h, c), outputs = self.state, []
        for step, keep in zip(self.input.split(1), self.keep, strict=True):
            output, (h, c) = lstm(step, (h * keep, c * keep))
            outputs.append(output)
        return self.train(lstm, torch.cat(outputs))

    def replayed(self, lstm: nn.LSTM) -> None:
        """Replay the dense call from a CUDA graph, with nothing to copy in: the most that graphs give."""
        if self.graph is None:
            self.dense(lstm)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.dense(lstm)
        self.graph.replay()

    @torch.inference_mode()
    def inference(self, lstm: nn.LSTM) -> object:
        return lstm(self.input)

    @torch.inference_mode()
    def generation(self, lstm: nn.LSTM) -> object:
        return lstm(
            self.input[:1, :1], (self.state[0][:, :1].contiguous(), self.state[1][:, :1].contiguous())
        )


# Each kind of work: our way to do it, and the ways on nn.LSTM, of which the fastest is the peer.
WORK = {
    "dense": ("dense", ["dense"]),
    "packed": ("packed", ["packed", "dense"]),
    "lengths": ("lengths", ["packed", "dense"]),
    "resets": ("resets", ["stepped"]),
    "resets-vs-dense": ("resets", ["dense"]),
    "resets-vs-graph": ("resets", ["replayed"]),
    "inference": ("inference", ["inference"]),
    "generation": ("generation", ["generation"]),
}


def peak_rate() -> float:
    """Measure the best rate of a large float32 matrix product in torch, in operations a second."""
    a, b = torch.randn(2, 1536, 1536)
    blocked = a.to_mkldnn(), b.to_mkldnn()
    products = {"blas": lambda: a @ b, "onednn": lambda: nn.functional.linear(*blocked)}
    return 2 * len(a) ** 3 / min(min(race(products, rounds=3).values()) for _ in range(4))


def rows(work: str, shapes: list[Shape], options: argparse.Namespace, peak: float) -> Iterator[list[str]]:
    ratios: dict[str, list[float]] = {backend: [] for backend in options.backends}
    ours, peers = WORK[work]
    for shape in shapes:
        problem = Problem(shape, options.device)
        calls = {way: (way, problem.peer) for way in peers}
        calls |= {backend: (ours, problem.module(backend)) for backend in ratios}
        contenders = {name: _bind(problem, way, lstm, options.half) for name, (way, lstm) in calls.items()}
        times = race(contenders, rounds=options.rounds)
        way = min(peers, key=times.__getitem__)
        positions = int(problem.sizes.sum()) if "packed" in peers else shape.steps * shape.lanes
        cells = [", ".join(map(str, shape)), duration(times[way])]
        if "packed" in peers:
            cells[1] += (
                f" ({'padded' if way == 'dense' else way}; {positions / shape[0] / shape[1]:.0%} full)"
            )
        for backend in ratios:
            ratios[backend].append(times[way] / times[backend])
            cells.append(f"{ratios[backend][-1]:.2f}{TIMES}")
            if backend == "auto":
                cells[-1] += f" {calls[backend][1].last_backend}"
            if peak and work != "generation":
                done = operations(shape) * positions / (3 if work == "inference" else 1)
                cells[-1] += f" ({done / times[backend] / peak:.0%})"
        yield cells
    yield [
        "Geometric mean",
        "",
        *(f"{statistics.geometric_mean(each):.2f}{TIMES}" for each in ratios.values()),
    ]


def _bind(problem: Problem, way: str, lstm: nn.LSTM, half: bool) -> Callable[[], object]:
    def call() -> object:
        return getattr(problem, way)(lstm)

    return torch.autocast(problem.input.device.type, cache_enabled=False)(call) if half else call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=["dense", "lengths", "resets"], help=", ".join(WORK))
    parser.add_argument("--backends", nargs="+", default=["torch"])
    parser.add_argument("--rows", nargs="+", type=int, default=range(len(SHAPES)))
    parser.add_argument("--random", nargs="+", type=int, metavar="SEED", help="random shapes instead")
    parser.add_argument("--narrowest", type=int, default=16, help="the fewest units in a random shape")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--half", action="store_true", help="run under autocast")
    options = parser.parse_args()
    listed = SHAPES if options.device == "cpu" else GPU_SHAPES
    drawn = [random_shape(seed, options.narrowest) for seed in options.random or []]
    shapes = drawn or [listed[row] for row in options.rows]
    peak = peak_rate() if options.device == "cpu" and not options.half else 0.0
    print(machine() + (f"; in brackets, the share of {peak / 1e9:.0f} GFLOP/s\n" if peak else "\n"))
    for work in options.work:
        header = [f"{work}: T, B, input, hidden, layers", "nn.LSTM", *options.backends]
        table(header, rows(work, shapes, options, peak))


if __name__ == "__main__":
    main()
