"""Sampling text from a next-symbol model."""

import os
import pickle

import torch
from torch import nn

from ..._internal.isolated_eval import isolated_eval
from ...recurrent.streams import Streams
from .network import LanguageModel
from .vocabulary import BOUNDARY, UNKNOWN, Vocabulary


def generate(
    network: nn.Module,
    vocabulary: Vocabulary,
    prompt: str = "",
    length: int = 400,
    temperature: float = 0.8,
    seed: int | None = None,
) -> str:
    """Continue a prompt by `length` symbols. Temperature 0 always takes the likeliest one.

    The network's mode and the global generators are left as they were.
    """
    if length < 0 or not temperature >= 0:
        raise ValueError(f"length is {length} and temperature is {temperature}; neither may be negative.")
    numbers = vocabulary.encode(prompt)
    if UNKNOWN in numbers and vocabulary.kind != "words":
        unseen = next((each for each in prompt if UNKNOWN in vocabulary.encode(each)), prompt)
        raise ValueError(f"The prompt holds {unseen!r}, which the training text does not; leave it out.")
    random = torch.Generator()
    random.manual_seed(random.seed() if seed is None else seed)
    start = max((place + 1 for place, number in enumerate(numbers) if number == BOUNDARY), default=0)
    streams, unread, written = Streams(network, check=False), [BOUNDARY, *numbers[start:]], []
    with isolated_eval(network):
        for _ in range(length):
            if unread[0] == BOUNDARY:  # Each document is read from a fresh state.
                streams.end(*streams)
            scores = streams.feed({"text": torch.tensor(unread)})["text"][-1].float().cpu()
            scores[UNKNOWN] = -torch.inf
            if temperature > 0:
                scores = torch.softmax((scores - scores.max()) / temperature, 0)
            unread = [
                int(torch.multinomial(scores, 1, generator=random) if temperature > 0 else scores.argmax())
            ]
            written += unread
    text = vocabulary.decode(written)
    if vocabulary.kind == "words" and not prompt[-1:].strip():
        text = text.removeprefix(" ")
    return prompt + text


def generate_from_checkpoint(
    path: str | os.PathLike[str],
    prompt: str = "",
    length: int = 400,
    temperature: float = 0.8,
    seed: int | None = None,
) -> str:
    """Continue a prompt with the model and the vocabulary in a checkpoint of the char-lstm recipe."""
    cure = "give a .ckpt file that `tn-lightning run char-lstm` has written"
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}; {cure}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        raise ValueError(f"{path}: not a checkpoint, or a damaged one; {cure}.") from None
    try:
        fields = next(
            part["vocabulary"] for part in saved.values() if isinstance(part, dict) and "vocabulary" in part
        )
        weights = {name.removeprefix("network."): value for name, value in saved["state_dict"].items()}
        network = LanguageModel.from_weights(
            {n: w for n, w in weights.items() if not n.startswith("criterion.")}
        )
    except (StopIteration, AttributeError, KeyError, RuntimeError):
        raise ValueError(
            f"{path}: holds no vocabulary, or another network than the recipe's; {cure}."
        ) from None
    return generate(network, Vocabulary(**fields), prompt, length, temperature, seed)
