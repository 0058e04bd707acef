"""Turn text into symbols and back."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

import numpy as np

Symbols = Literal["characters", "bytes", "words"]

BOUNDARY, UNKNOWN = 0, 1
"""The numbers of the symbol that starts and ends each document, and of all that training never saw."""

_NEEDLESS_SPACE = re.compile(r" ?(\n) ?| ([.,:;!?])")


def tokenize(text: str, kind: Symbols) -> tuple[list[str], np.ndarray]:
    """Return a text's distinct symbols, and the text as indices into them. A byte is a Latin-1 character."""
    if kind == "words":
        numbers: dict[str, int] = {}
        # \w lacks combining marks, such as the vowel signs inside the words of Hindi or Arabic.
        marks = "".join(each for each in set(text) if unicodedata.category(each)[0] == "M")
        found = re.finditer(rf"[\w{marks}]+(?:['\u2019][\w{marks}]+)*|\n|\S", text)
        words = (numbers.setdefault(word[0], len(numbers)) for word in found)
        indices = np.fromiter(words, np.int32)
        return list(numbers), indices
    if kind not in ("characters", "bytes"):
        raise ValueError(f"symbols is {kind!r}; use characters, bytes or words.")
    encoding, width = ("utf-8", "u1") if kind == "bytes" else ("utf-32-le", "<u4")
    codes = np.frombuffer(text.encode(encoding, "replace"), width)
    present = np.zeros(int(codes.max(initial=0)) + 1, bool)
    present[codes] = True
    return list(map(chr, np.flatnonzero(present))), (present.cumsum(dtype=np.int32) - 1)[codes]


@dataclass
class Vocabulary:
    """A model's symbols, by number.

    Attributes:
        kind: What a symbol is.
        symbols: All but the boundary and the unknown symbol, which come before them.
        separator: How the boundary is written.

    Example:
        >>> Vocabulary("characters", ["a", "b"], "\\n").encode("ab?")
        [2, 3, 1]
    """

    kind: Symbols
    symbols: list[str]
    separator: str

    def __len__(self) -> int:
        return len(self.symbols) + 2

    def numbers(self, symbols: list[str]) -> np.ndarray:
        """Return each symbol's number. A zero character is the boundary."""
        known = {symbol: number for number, symbol in enumerate(self.symbols, 2)} | {"\0": BOUNDARY}
        return np.array([known.get(symbol, UNKNOWN) for symbol in symbols], np.min_scalar_type(len(self)))

    def encode(self, text: str) -> list[int]:
        """Return a text's numbers."""
        symbols, indices = tokenize(unicodedata.normalize("NFC", text), self.kind)
        return self.numbers(symbols)[indices].tolist()

    def decode(self, numbers: list[int]) -> str:
        """Return the text. Words are joined by spaces, since those are no symbols."""
        table = [self.separator, "?", *self.symbols]
        if self.kind == "words":
            text = "".join(f" {table[number]}" for number in numbers)
            return _NEEDLESS_SPACE.sub(lambda match: match[1] or match[2], text.replace("\n\n ", "\n\n"))
        text = "".join(table[number] for number in numbers)
        return text.encode("latin-1").decode("utf-8", "replace") if self.kind == "bytes" else text
