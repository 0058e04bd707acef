"""The next-symbol model."""

from collections.abc import Mapping
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..._internal.isolated_eval import isolated_eval
from ...recurrent.layers import GRU, LSTM, MinGRU, Recurrent

Cell = Literal["lstm", "gru", "min-gru"]
State = Tensor | tuple[Tensor, ...]


class LanguageModel(nn.Module):
    """An embedding, recurrent layers and a linear layer that scores the next symbol.

    Args:
        vocabulary_size: The number of symbols.
        embedding: The size of a symbol's vector.
        hidden: The size of each recurrent layer.
        layers: The number of recurrent layers.
        dropout: The share dropped from the output of each recurrent layer.
        cell: The kind of those layers. They are the attribute of this name: `lstm`, `gru` or `min_gru`.

    Example:
        >>> scores, state = LanguageModel(30, hidden=8)(torch.zeros(5, 2, dtype=torch.long))
        >>> scores.shape
        torch.Size([5, 2, 30])
    """

    def __init__(
        self,
        vocabulary_size: int,
        embedding: int = 64,
        hidden: int = 256,
        layers: int = 1,
        dropout: float = 0.0,
        cell: Cell = "lstm",
    ) -> None:
        super().__init__()
        if cell not in get_args(Cell):
            raise ValueError(f"cell is {cell!r}; use one of {', '.join(get_args(Cell))}.")
        self.cell = cell
        self.embed = nn.Embedding(vocabulary_size, embedding)
        self.add_module(_attribute(cell), _cells(cell, embedding, hidden, layers, dropout))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, vocabulary_size)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "LanguageModel":
        """Build the model that a `state_dict` belongs to."""
        cell = next(c for c in get_args(Cell) if any(n.startswith(f"{_attribute(c)}.") for n in weights))
        layers = sum(".weight_ih" in name or name.endswith(".gate.weight") for name in weights)
        symbols, embedding = weights["embed.weight"].shape
        model = cls(symbols, embedding, weights["head.weight"].shape[1], layers, cell=cell)
        model.load_state_dict(weights)
        return model

    def forward(
        self, input: Tensor, state: State | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Return scores (T, B, symbols) for symbols (T, B), and the state after them."""
        hidden, state = getattr(self, _attribute(self.cell))(self.embed(input), state, reset=reset)
        return self.head(self.dropout(hidden)), state


def training_backend(network: nn.Module, chunk: int, lanes: int) -> str | None:
    """Return the backend of a network's `lstm` on a full chunk; its latest call may have been narrow."""
    if not isinstance(lstm := getattr(network, "lstm", None), LSTM):
        return None
    with isolated_eval(network), torch.enable_grad():
        lstm(next(lstm.parameters()).new_zeros(chunk, lanes, lstm.input_size))
    return lstm.last_backend


def _attribute(cell: Cell) -> str:
    return cell.replace("-", "_")


def _cells(cell: Cell, inputs: int, hidden: int, layers: int, dropout: float) -> nn.Module:
    if cell != "min-gru":
        return (LSTM if cell == "lstm" else GRU)(
            inputs, hidden, layers, dropout=dropout if layers > 1 else 0.0
        )
    later = [each for _ in range(layers - 1) for each in (nn.Dropout(dropout), MinGRU(hidden, hidden))]
    return Recurrent(MinGRU(inputs, hidden), *later)
