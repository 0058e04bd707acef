"""A Mamba block on `tnl.scan` and `tnl.CausalConv`, which learns to repeat each sequence's first symbol.

    python examples/mamba.py

The block is that of Gu and Dao's "Mamba". Its state, the convolution's last inputs and the scan's last step,
is carried from chunk to chunk and cleared at each `reset`.
"""

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

import tn_lightning as tnl

SYMBOLS, WIDTH = 4, 16
State = tuple[Tensor, Tensor]


class Mamba(nn.Module):
    def __init__(self, width: int, modes: int = 4, rank: int = 2) -> None:
        super().__init__()
        inner, self.sizes = 2 * width, [rank, modes, modes]
        self.expand = nn.Linear(width, 2 * inner, bias=False)
        self.conv = tnl.CausalConv(inner, inner, 4, groups=inner)
        self.select = nn.Linear(inner, sum(self.sizes), bias=False)
        self.step = nn.Linear(rank, inner)
        self.step.bias = nn.Parameter(torch.logspace(-3, -1, inner).expm1().log())  # Long and short memories.
        self.log_rate = nn.Parameter(torch.arange(1.0, modes + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.shrink = nn.Linear(inner, width, bias=False)

    def forward(
        self, input: Tensor, state: State | None = None, *, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        recent, memory = state or (None, None)
        x, gate = self.expand(input).chunk(2, -1)
        x, recent = self.conv(x, recent, reset=reset)
        x = silu(x)
        step, write, read = self.select(x)[:, :, None].split(self.sizes, -1)  # The input decides all three.
        step = softplus(self.step(step)).mT  # (T, B, inner, 1)
        h = tnl.scan((-step * self.log_rate.exp()).exp(), step * x[..., None] * write, memory, reset=reset)
        return self.shrink(((h * read).sum(-1) + self.skip * x) * silu(gate)), (recent, h[-1])


def sample() -> dict[str, Tensor]:
    input = torch.randint(SYMBOLS, (int(torch.randint(8, 30, ())),))
    return {"input": input, "target": input[0].expand_as(input)}


def main() -> tnl.TBPTTEngine:
    lightning.seed_everything(0)
    block = tnl.Recurrent(nn.RMSNorm(WIDTH), Mamba(WIDTH), residual=True)
    network = tnl.Recurrent(nn.Embedding(SYMBOLS, WIDTH), block, nn.Linear(WIDTH, SYMBOLS))
    engine = tnl.TBPTTEngine(network, nn.CrossEntropyLoss(), lr=0.01, meters={"error": tnl.ClassErrorMeter()})
    train, val = ([sample() for _ in range(count)] for count in (1500, 100))
    trainer = lightning.Trainer(max_epochs=2, devices=1, gradient_clip_val=1.0, log_every_n_steps=10)
    trainer.fit(engine, tnl.SequenceDataModule(train, val, lanes=16, chunk=16))
    print(f"validation error {engine.meters['val']['error'].value(1):.1f}%")
    return engine


if __name__ == "__main__":
    main()
