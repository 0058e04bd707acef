"""A dependency longer than a chunk, which is learnt with `horizon=` and not without.

    python examples/horizon.py

A sequence starts with one of four keys, goes on with noise, and is labelled by its key. The state crosses
every chunk's boundary either way. But without a horizon no gradient reaches the key, so the network never
learns to tell the keys apart. Its embeddings start at zero, since random ones would let it guess by luck.
"""

import lightning
import torch
from torch import Tensor, nn

import tn_lightning as tnl

KEYS, NOISE, LENGTH, CHUNK = 4, 8, 15, 5


def sequences(count: int) -> list[dict[str, Tensor]]:
    keys, noise = torch.randint(KEYS, (count, 1)), KEYS + torch.randint(NOISE, (count, LENGTH - 1))
    return [{"input": tokens, "label": tokens[0]} for tokens in torch.cat([keys, noise], 1)]


def error(horizon: int) -> float:
    lightning.seed_everything(0)
    data = tnl.SequenceDataModule(sequences(6400), test=sequences(512), lanes=32, chunk=CHUNK)
    network = tnl.Recurrent(nn.Embedding(KEYS + NOISE, 16), nn.GRU(16, 32), nn.Linear(32, KEYS))
    nn.init.zeros_(network[0].weight)
    engine = tnl.TBPTTEngine(
        network, nn.CrossEntropyLoss(), horizon=horizon, lr=0.02, meters={"error": tnl.ClassErrorMeter()}
    )
    trainer = lightning.Trainer(max_epochs=1, devices=1, gradient_clip_val=1.0)
    trainer.fit(engine, data)
    return trainer.test(engine, data, verbose=False)[0]["test/error"]


def main() -> tuple[float, float]:
    without, with_horizon = error(0), error(LENGTH - CHUNK)
    print(f"test error {without:.1f}% without a horizon and {with_horizon:.1f}% with one; guessing gives 75%")
    return without, with_horizon


if __name__ == "__main__":
    main()
