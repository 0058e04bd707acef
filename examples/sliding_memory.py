"""A Hugging Face causal model that reads documents of any length through a sliding key-value memory.

    pip install transformers
    python examples/sliding_memory.py

Each token attends to the `window` before it in its own document, wherever chunks and lanes happen to cut.
The state holds the cache's tensors and each lane's position. A pretrained model fits as well.
"""

from pydoc_data.topics import topics

import lightning
import torch
from torch import Tensor, nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, PreTrainedModel

import tn_lightning as tnl

State = tuple[list[tuple[Tensor, Tensor]], Tensor]


class SlidingMemory(nn.Module):
    def __init__(self, model: PreTrainedModel, window: int) -> None:
        super().__init__()
        self.model, self.window = model, window

    def forward(self, input: Tensor, state: State | None, reset: Tensor) -> tuple[Tensor, State]:
        memory, seen = state or ([], torch.zeros_like(input[0]))
        cache = DynamicCache(memory)
        steps = torch.arange(len(input), device=input.device)
        first = torch.where(reset.T.to(input.device), steps, -seen[:, None]).cummax(1).values
        position = steps - first  # (B, T), counted from each document's first step.

        # Older documents stay in the memory unseen: no token looks further back than its position.
        distance = steps[:, None] - torch.arange(-cache.get_seq_length(), len(input), device=input.device)
        visible = (distance >= 0) & (distance <= position.clamp(max=self.window)[:, None, :, None])
        mask = torch.where(visible, 0, -torch.inf).to(self.model.dtype)
        result = self.model(input.T, attention_mask=mask, position_ids=position, cache=cache, use_cache=True)

        memory = [
            (each.keys[:, :, -self.window :], each.values[:, :, -self.window :]) for each in cache.layers
        ]
        return result.logits.transpose(0, 1), (memory, position[:, -1] + 1)


def main(steps: int = 500) -> float:
    lightning.seed_everything(0)
    texts = [torch.tensor(list(text.encode())) for text in topics.values()]
    samples = [{"input": text[:-1], "target": text[1:]} for text in texts]
    held_out = [each for each in samples if len(each["input"]) < 700]
    train = [each for each in samples if len(each["input"]) >= 700]
    data = tnl.SequenceDataModule(train, held_out, lanes=16, chunk=32)

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    network = SlidingMemory(LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)), window=48)
    engine = tnl.TBPTTEngine(network, nn.CrossEntropyLoss(), torch.optim.AdamW, lr=3e-3)
    trainer = lightning.Trainer(max_steps=steps, devices=1, gradient_clip_val=1.0)
    trainer.fit(engine, data)
    loss = trainer.validate(engine, data, verbose=False)[0]["val/loss"]
    print(f"{loss:.2f} nats a byte; guessing gives 5.55")
    return loss


if __name__ == "__main__":
    main()
