"""Text as sequences for a next-symbol model."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from typing import Any, Self

import numpy as np
from torch import nn

from ...data import TableDataset
from ...data.indices import check_count, permutation
from ...recurrent.datamodule import SequenceDataModule
from .corpus import SEPARATORS, Documents, read_documents
from .generate import generate
from .vocabulary import BOUNDARY, Symbols, Vocabulary, tokenize

_LEAST_SYMBOLS = 100
_MOST_HELD_OUT = 200_000


class TextDataModule(SequenceDataModule):
    """Reads text, and makes each symbol the target of those before it in its document.

    Validation and test get 5% of the symbols each, up to 200,000, and always the same ones: whole documents
    drawn at random, or the text's end where documents are few and long.

    Args:
        path: A UTF-8 file or a folder of them. By default, the help topics that come with Python.
        documents: What the model reads with a fresh state: "paragraphs", "lines", "files" or one "stream".
        symbols: "characters", "bytes" or "words".
        lanes: Documents that run side by side, in each process.
        chunk: Steps that a gradient reaches back.
        max_vocabulary: Symbols beyond this many, by their frequency in training, are all one unknown symbol.
            So are words that training sees only once.
        seed: The seed of the training order; by default that of `seed_everything`.
        test: Another file or folder to test on, whole, in place of the test part of `path`.
        predict: A file or folder whose documents to predict on, in their order.
        vocabulary: That of a trained model. With it, `path` is not read.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("text.txt").write_text("one two\\n\\n" * 40)
        >>> text = TextDataModule("text.txt")
        >>> len(text.train), len(text.val), len(text.test), text.vocabulary_size
        (36, 2, 2, 8)
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        documents: Documents = "paragraphs",
        symbols: Symbols = "characters",
        lanes: int = 32,
        chunk: int = 64,
        max_vocabulary: int = 10_000,
        seed: int | None = None,
        *,
        test: str | os.PathLike[str] | None = None,
        predict: str | os.PathLike[str] | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        super().__init__(lanes=lanes, chunk=chunk, seed=seed)
        stages: dict[str, Any] = {}
        lengths: dict[str, np.ndarray] = {}
        if vocabulary is None:
            most = check_count("TextDataModule", "max_vocabulary", max_vocabulary, least=1)
            vocabulary, numbers, cuts = _read_corpus(path, documents, symbols, most)
            lengths = {stage: np.diff(at) for stage, at in cuts.items()}
            whole = TableDataset(each for at in cuts.values() for each in _sequences(numbers, at))
            stages = dict(whole.split({stage: len(each) for stage, each in lengths.items()}).items())
            # A document of more than a hundredth of the text could leave most lanes idle while it runs.
            self.stream = bool(lengths["train"].max() > lengths["train"].sum() / 100)
        self.vocabulary = vocabulary
        for stage, file in {"test": test, "predict": predict}.items():
            if file is not None:
                distinct, indices = _tokenize(read_documents(file, documents), vocabulary.kind)
                numbers = vocabulary.numbers(distinct)[indices]
                boundaries = np.flatnonzero(numbers == BOUNDARY)
                stages[stage], lengths[stage] = _sequences(numbers, boundaries), np.diff(boundaries)
        self.use(stages, lengths)

    @classmethod
    def from_trained(cls, state: Mapping[str, Any], stage: str | None, **arguments: Any) -> Self:
        """Return a module with a checkpoint's vocabulary; it reads the corpus only to score its parts."""
        if stage == "validate" or (stage == "test" and arguments.get("test") is None):
            return cls(**arguments)
        new = (arguments.get("predict") or arguments.get("path")) if stage == "predict" else None
        arguments.update(predict=new, vocabulary=Vocabulary(**state["vocabulary"]))
        return cls(**arguments)

    @property
    def vocabulary_size(self) -> int:
        """The number of symbols that the network must embed and predict."""
        return len(self.vocabulary)

    def sample_text(self, network: nn.Module) -> str:
        """Generate a few lines, from the same random numbers each time."""
        length = 80 if self.vocabulary.kind == "words" else 300
        return generate(network, self.vocabulary, length=length, seed=0)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "vocabulary": asdict(self.vocabulary)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["vocabulary"] != asdict(self.vocabulary):
            raise ValueError(
                "The checkpoint's vocabulary is not this text's, so its weights would mean other symbols; "
                "give the text and the settings that it was trained with, and new text as --data.test."
            )
        try:
            super().load_state_dict(state_dict)
        except ValueError as error:
            if self.trainer is not None and self.trainer.state.fn == "test":
                error.add_note("To test on other text, whole, give it as --data.test.")
            raise


def _tokenize(texts: list[str], symbols: Symbols) -> tuple[list[str], np.ndarray]:
    """Tokenize documents as one text, with a zero character before and after each."""
    return tokenize("\0".join(["", *texts, ""]), symbols)


def _sequences(numbers: np.ndarray, cuts: np.ndarray) -> list[dict[str, np.ndarray]]:
    return [{"input": numbers[a:b], "target": numbers[a + 1 : b + 1]} for a, b in pairwise(cuts.tolist())]


def _read_corpus(
    path: str | os.PathLike[str] | None, documents: Documents, symbols: Symbols, most: int
) -> tuple[Vocabulary, np.ndarray, dict[str, np.ndarray]]:
    """Return the training part's vocabulary, the shuffled text's numbers, and each part's cuts in them."""
    texts = read_documents(path, documents)
    distinct, indices = _tokenize([texts[index] for index in permutation(len(texts), seed=0)], symbols)
    if (count := len(indices) - len(texts) - 1) < _LEAST_SYMBOLS:
        raise ValueError(
            f"{path}: too short, with {count} {symbols}; training needs {_LEAST_SYMBOLS} or more."
        )
    boundaries = np.flatnonzero(indices == indices[0])
    edges = _edges(boundaries)

    counts = np.bincount(indices[: edges[1]], minlength=len(distinct))
    counts[indices[0]] = 0
    frequent = np.argsort(-counts, kind="stable")[:most]
    kept = sorted(distinct[index] for index in frequent if counts[index] >= 1 + (symbols == "words"))
    if not kept:
        raise ValueError(f"{path}: too short, since no word comes twice; give more text, or use characters.")
    vocabulary = Vocabulary(symbols, kept, SEPARATORS[documents])
    cuts = {
        stage: np.union1d(boundaries[(boundaries > start) & (boundaries < stop)], [start, stop])
        for stage, (start, stop) in zip(("train", "val", "test"), pairwise(edges), strict=True)
    }
    return vocabulary, vocabulary.numbers(distinct)[indices], cuts


def _edges(boundaries: np.ndarray) -> list[int]:
    """Return the edges of the three parts, moved to a document's end where one is near."""
    total = int(boundaries[-1])
    held_out = min(total // 20, _MOST_HELD_OUT)
    edges = [0]
    for wanted in (total - 2 * held_out, total - held_out):
        nearest = int(boundaries[np.abs(boundaries - wanted).argmin()])
        edges.append(nearest if abs(nearest - wanted) < held_out / 3 else wanted)
    return [*edges, total]
