"""Time `tnl.GRU` and `tnl.scan` beside peers: `python -m benchmarks.layers [WORK ...] [--random ...]`.

The work is a forward and a backward pass. mambapy's parallel scan joins the peers where it is installed.
"""

import argparse
import importlib.util
import random
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import tn_lightning as tnl
from benchmarks.harness import duration, machine, race, table

Contenders = dict[str, Callable[[], object]]
RESETS = 0.03


def gru(steps: int, lanes: int, inputs: int, hidden: int, backend: str) -> Contenders:
    """Ours has resets; `nn.GRU` cannot reset, and runs dense."""
    ours, peer = tnl.GRU(inputs, hidden, backend=backend), nn.GRU(inputs, hidden)
    input, state = torch.randn(steps, lanes, inputs, requires_grad=True), torch.randn(1, lanes, hidden)
    reset, seed = torch.rand(steps, lanes) < RESETS, torch.randn(steps, lanes, hidden)

    def train(layer: nn.GRU, **masks: Tensor) -> object:
        return torch.autograd.grad(layer(input, state, **masks)[0], [input, *layer.parameters()], seed)

    return {"ours": lambda: train(ours, reset=reset), "nn.GRU": lambda: train(peer)}


def loop(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    return torch.stack([h := torch.addcmul(y, x, h) for x, y in zip(a, b, strict=True)])


def log_space(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    """Heinsen's scan, for positive values."""
    decay = a.clamp_min(1e-12).log().cumsum(0)
    return (decay + torch.cat([h.log()[None], b.log() - decay]).logcumsumexp(0)[1:]).exp()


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
        "log space": lambda: train(log_space(a * keep, b, state)),
    }
    if importlib.util.find_spec("mambapy"):
        from mambapy.pscan import pscan

        x, y, mask, grad = (
            each.detach().transpose(0, 1)[..., None].contiguous() for each in (a, b, keep, seed)
        )
        leaves = [x.requires_grad_(), y.requires_grad_()]
        contenders["mambapy"] = lambda: torch.autograd.grad(pscan(x * mask, y), leaves, grad)
    return contenders


# For each work: its contenders, the names of its sizes, the listed shapes, and the ranges of random ones.
WORK = {
    "gru": (
        gru,
        "T, B, input, hidden",
        [(64, 32, 64, 256), (128, 128, 64, 256), (50, 128, 20, 100), (256, 4, 32, 64), (35, 20, 650, 650)],
        [(8, 256), (1, 128), (4, 512), (16, 512)],
    ),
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
        ours, best = times.pop("ours"), min(times, key=times.__getitem__)
        ratios.append(times[best] / ours)
        yield [", ".join(map(str, shape)), f"{duration(times[best])} ({best})", f"{ratios[-1]:.2f}×"]
    yield ["Geometric mean", "", f"{statistics.geometric_mean(ratios):.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--random", nargs="+", type=int, metavar="SEED", help="random shapes instead")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(machine() + "\n")
    for work in options.work:
        build, sizes, listed, ranges = WORK[work]
        shapes = [random_shape(seed, ranges) for seed in options.random] if options.random else listed
        table([f"{work}: {sizes}", "The best peer", options.backend], rows(build, shapes, options))


if __name__ == "__main__":
    main()
