"""Arguments and inputs on which the built-in plugins are checked, in the form of a plugin's `example`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data import IndexedDatasetWriter, TensorDataset
from ..data.transforms import normalize
from ..recurrent.datamodule import SequenceDataModule

Example = dict[str, Any]


def default_example(kind: str) -> Example:
    """Return what a plugin without an example is tried on."""
    if kind in ("meters", "criteria"):
        return {"inputs": (torch.randn(12, 3), torch.arange(12) % 3)}
    if kind == "engines":
        return _given(network=nn.Linear(4, 3), criterion=nn.CrossEntropyLoss())
    return {"inputs": (torch.randn(12, 4),)} if kind in ("transforms", "networks") else {}


def builtin_example(kind: str, name: str, folder: Path) -> Example:
    """Return what one of tn-lightning's own plugins needs beyond the default."""
    if kind == "datasets":
        return _datasets(folder)[name]
    tables = {"meters": _meters, "networks": _networks, "criteria": _criteria}
    return (tables[kind]() if kind in tables else _others(folder).get(kind, {})).get(name, {})


def _given(*inputs: Any, **arguments: Any) -> Example:
    return {"arguments": arguments} | ({"inputs": inputs} if inputs else {})


def _datasets(folder: Path) -> dict[str, Example]:
    fields = {"input": np.random.rand(6, 2), "target": np.arange(6)}
    np.savez(folder / "arrays.npz", input=fields["input"], target=fields["target"])
    with IndexedDatasetWriter(folder / "input.idx", dtype=np.float64) as writer:
        for row in fields["input"]:
            writer.add(row)
    return {
        "concat": _given(datasets=[TensorDataset(fields), TensorDataset(fields)]),
        "indexed": _given(fields=["input"], path=folder),
        "list": _given(items=["a", "bb", "ccc"], load=len),
        "npz": _given(path=folder / "arrays.npz"),
        "table": _given(samples=list(TensorDataset(fields))),
        "tensor": _given(fields=fields),
    }


def _meters() -> dict[str, Example]:
    scores, labels = torch.rand(12, 3), torch.arange(36).reshape(12, 3) % 2
    labelled = ("ap", "auc", "map", "mse", "ndcg", "precision", "recall")
    return {name: _given(scores, labels) for name in labelled} | {
        "average": _given(scores[:, 0]),
        "confusion": _given(k=3),
        "moving-average": _given(scores[:, 0], window=2) | {"batching": False},
        "multi-label-confusion": _given(scores, labels, k=3),
        "precision-at-k": _given(scores, labels, topk=2),
        "time": {"inputs": ()},
    }


def _networks() -> dict[str, Example]:
    images, steps, symbols = torch.randn(3, 2, 6, 6), torch.randn(5, 3, 4), torch.randint(7, (5, 3))
    return {
        "causal-conv": _given(steps, in_channels=4, out_channels=6, kernel_size=3),
        "conv2d": _given(images, in_channels=2, out_channels=3, kernel_size=3),
        "embedding": _given(symbols, num_embeddings=7, embedding_dim=4),
        "gru": _given(steps, input_size=4, hidden_size=6),
        "language-model": _given(symbols, vocabulary_size=7, hidden=8),
        "layer-norm": _given(normalized_shape=4),
        "linear": _given(in_features=4, out_features=3),
        "lstm": _given(steps, input_size=4, hidden_size=6),
        "max-pool2d": _given(images, kernel_size=2),
        "min-gru": _given(steps, input_size=4, hidden_size=6),
        "recurrent": _given(steps, layers=[nn.Linear(4, 6), nn.GRU(6, 3)]),
    }


def _criteria() -> dict[str, Example]:
    pair = _given(torch.rand(12, 3), torch.rand(12, 3))
    return dict.fromkeys(("bce", "bce-with-logits", "huber", "l1", "mse"), pair)


def _others(folder: Path) -> dict[str, dict[str, Example]]:
    points = torch.randn(4, 5, 4)
    sequences = [{"input": each, "target": each[:, :3].tanh() / 2} for each in points]
    text = folder / "text.txt"
    text.write_text("\n\n".join(f"Line {number} of a short text." for number in range(60)), "utf-8")
    small = {"path": str(text), "lanes": 4, "chunk": 8}
    return {
        "transforms": {
            "map-values": _given({"a": points}, fn=torch.tanh),
            "normalize": _given(points, batched=True) | {"batched": True},
            "compose": _given(functions=[normalize(), torch.tanh]),
        },
        "engines": {
            "sgd": _given(lr=0.1),
            "tbptt": _given(network=nn.GRU(4, 3), criterion=nn.MSELoss())
            | {"data": lambda: SequenceDataModule(sequences, sequences, lanes=2, chunk=3)},
        },
        "hooks": {"early-stopping": _given(monitor="val/loss"), "histograms": _given(every=1)},
        "datamodules": {
            "samples": _given(train=TensorDataset(points), val=TensorDataset(points), batch_size=1),
            "sequences": _given(train=sequences, val=sequences, lanes=2, chunk=3),
            "text": _given(**small),
        },
        "schedulers": {
            "cosine": _given(T_max=12),
            "exponential": _given(gamma=0.9),
            "multi-step": _given(milestones=[2, 4]),
            "one-cycle": _given(max_lr=0.1),
            "step": _given(step_size=2),
        },
        "recipes": {"char-lstm": _given(data=small, model={"network": {"hidden": 16}})},
    }
