"""The next-symbol model."""

from collections.abc import Mapping

from torch import Tensor, nn

from ...recurrent.lstm import LSTM


class LanguageModel(nn.Module):
    """An embedding, an LSTM and a linear layer that scores the next symbol.

    Args:
        vocabulary_size: The number of symbols.
        embedding: The size of a symbol's vector.
        hidden: The size of each LSTM layer.
        layers: The number of LSTM layers.
        dropout: The share dropped from the output of each LSTM layer.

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
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, embedding)
        self.lstm = LSTM(embedding, hidden, layers, dropout=dropout if layers > 1 else 0.0)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, vocabulary_size)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "LanguageModel":
        """Build the model that a `state_dict` belongs to."""
        layers = sum(name.startswith("lstm.weight_ih") for name in weights)
        symbols, embedding = weights["embed.weight"].shape
        model = cls(symbols, embedding, weights["head.weight"].shape[1], layers)
        model.load_state_dict(weights)
        return model

    def forward(
        self, input: Tensor, state: tuple[Tensor, Tensor] | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return scores (T, B, symbols) for symbols (T, B), and the state after them."""
        hidden, state = self.lstm(self.embed(input), state, reset=reset)
        return self.head(self.dropout(hidden)), state
