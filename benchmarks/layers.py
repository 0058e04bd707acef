"""Time the layers with resets beside peers: `python -m benchmarks.layers [WORK ...] [--random ...]`.

The work is a forward and a backward pass. JAX, TorchRL and mambapy join the peers where they are installed.
The work "auto" instead compares that choice with "torch", on random calls that are mostly small.
"""

import argparse
import functools
import random
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import tn_lightning as tnl
from benchmarks.harness import duration, machine, race, table
from benchmarks.layer_peers import Contenders, jax_rnn, jax_scan, mambapy_scan, torchrl_rnn

RESETS = 0.03


def rnn(kind: str, steps: int, lanes: int, inputs: int, hidden: int, backend: str) -> Contenders:
    """Ours has resets; torch's own layer cannot reset, and runs dense."""
    ours, peer = getattr(tnl, kind)(inputs, hidden, backend=backend), getattr(nn, kind)(inputs, hidden)
    input = torch.randn(steps, lanes, inputs, requires_grad=True)
    reset, seed = torch.rand(steps, lanes) < RESETS, torch.randn(steps, lanes, hidden)

    def train(layer: nn.RNNBase, **masks: Tensor) -> object:
        return torch.autograd.grad(layer(input, **masks)[0], [input, *layer.parameters()], seed)

    problem = ours, input, reset, seed, ours(input, reset=reset)[0].detach()
    contenders: Contenders = {"ours": lambda: train(ours, reset=reset), f"nn.{kind}": lambda: train(peer)}
    return contenders | jax_rnn(*problem) | torchrl_rnn(*problem)


def loop(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    return torch.stack([h := torch.addcmul(y, x, h) for x, y in zip(a, b, strict=True)])


def scan(steps: int, lanes: int, width: int, backend: str) -> Contenders:
    """The peers reset by multiplying their factors with a mask, each in the layout that it prefers."""
    a, b = (torch.rand(steps, lanes, width).add(0.01).div(1.02).requires_grad_() for _ in range(2))
    state, seed = torch.rand(lanes, width), torch.randn(steps, lanes, width)
    reset = torch.rand(steps, lanes) < RESETS
    keep = (~reset)[:, :, None].float()

    def train(h: Tensor) -> object:
        return torch.autograd.grad(h, [a, b], seed)

    contenders: Contenders = {
        "ours": lambda: train(tnl.scan(a, b, state, reset=reset, backend=backend)),
        "loop": lambda: train(loop(a * keep, b, state)),
    }
    expected = loop(a * keep, b, state).detach()
    return contenders | jax_scan(a, b, state, keep, seed, expected) | mambapy_scan(a, b, keep, seed)


# For each work: its contenders, the names of its sizes, the listed shapes, and the ranges of random ones.
_RNN = (
    "T, B, input, hidden",
    [(64, 32, 64, 256), (128, 128, 64, 256), (50, 128, 20, 100), (256, 4, 32, 64), (35, 20, 650, 650)],
    [(8, 256), (1, 128), (4, 512), (16, 512)],
)
WORK = {
    "lstm": (functools.partial(rnn, "LSTM"), *_RNN),
    "gru": (functools.partial(rnn, "GRU"), *_RNN),
    "scan": (
        scan,
        "T, B, width",
        [(64, 32, 256), (256, 16, 512), (1024, 4, 128)],
        [(16, 1024), (1, 64), (16, 1024)],
    ),
}


def random_shape(seed: int, ranges: list[tuple[int, int]]) -> tuple[int, ...]:
    """Draw sizes evenly on a log scale."""
    draw = random.Random(seed)
    return tuple(round(low * (high / low) ** draw.random()) for low, high in ranges)


def rows(build: Callable[..., Contenders], shapes: list, options: argparse.Namespace) -> Iterator[list[str]]:
    ratios = []
    for shape in shapes:
        torch.manual_seed(0)
        times = race(build(*shape, options.backend), rounds=options.rounds)
        ours = times.pop("ours")
        ratios.append(min(times.values()) / ours)
        peers = ", ".join(f"{name} {duration(times[name])}" for name in sorted(times, key=times.__getitem__))
        yield [", ".join(map(str, shape)), peers, duration(ours), f"{ratios[-1]:.2f}×"]
    yield ["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}×"]


def random_call(seed: int) -> tuple[str, Contenders]:
    """Draw a layer, its sizes and a way to call it. Return a description, and the call on each backend."""
    draw = random.Random(-seed)
    kind, train, resets, half = draw.choice(["LSTM", "GRU", "scan"]), *(draw.random() < 0.5 for _ in range(3))
    steps, lanes, inputs, hidden = random_shape(seed, [(1, 100), (1, 100), (4, 512), (8, 512)])
    steps, lanes = (1, 1) if seed % 5 == 0 else (steps, lanes)
    input = torch.rand(steps, lanes, hidden if kind == "scan" else inputs, requires_grad=True)
    reset = torch.rand(steps, lanes) < RESETS if resets else None

    def bind(backend: str) -> Callable[[], object]:
        layer = None if kind == "scan" else getattr(tnl, kind)(inputs, hidden, backend=backend)
        leaves = [input, *(layer.parameters() if layer else [])]

        def call() -> object:
            with torch.set_grad_enabled(train), torch.autocast("cpu", enabled=half):
                h = (
                    layer(input, reset=reset)[0]
                    if layer
                    else tnl.scan(input, input, reset=reset, backend=backend)
                )
            return train and torch.autograd.grad(h, leaves, h.detach())

        return call

    words = [kind, str((steps, lanes, inputs, hidden)), "training" if train else "inference"]
    words += ["resets"] * resets + ["bfloat16"] * half
    return ", ".join(words), {backend: bind(backend) for backend in ("torch", "auto")}


def auto_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    """Return the five calls on which "auto" gains least, and the mean over all."""
    ratios = {}
    for name, contenders in map(random_call, options.random or range(60)):
        contenders["auto"]()  # It may compile.
        times = race(contenders, rounds=options.rounds, round_seconds=0.005)
        ratios[name] = times["torch"] / times["auto"]
    yield from ([name, f"{ratios[name]:.2f}×"] for name in sorted(ratios, key=ratios.__getitem__)[:5])
    yield [f"Geometric mean of {len(ratios)}", f"{statistics.geometric_mean(ratios.values()):.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join([*WORK, "auto"]))
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--random", nargs="+", type=int, metavar="SEED", help="random shapes instead")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(machine() + "\n")
    for work in options.work:
        if work == "auto":
            table(["Call (T, B, input, hidden)", '"auto" against "torch"'], auto_rows(options))
            continue
        build, sizes, listed, ranges = WORK[work]
        shapes = [random_shape(seed, ranges) for seed in options.random] if options.random else listed
        table(
            [f"{work}: {sizes}", "Peers", options.backend, "Against the best"], rows(build, shapes, options)
        )


if __name__ == "__main__":
    main()
