import gzip
import re
import runpy
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest


def main(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"]


def test_mnist_learns_classes_that_light_up_their_own_pixels(capsys):
    random = np.random.default_rng(0)
    for part, count in (("train", 6400), ("t10k", 100)):
        labels = random.integers(10, size=count, dtype=np.uint8)
        images = random.integers(100, size=(count, 784), dtype=np.uint8)
        images[np.arange(784) % 10 == labels[:, None]] += 100
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes(), 0))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    assert main("mnist")(Path()) == 0
    assert capsys.readouterr().out.count("error") == 6


def test_the_sequence_classifier_learns():
    assert main("classify_sequences")() < 5


def test_the_forecaster_beats_repeating_the_last_value():
    assert main("forecast")() < 0.5


def test_a_tiny_hugging_face_model_is_fine_tuned(monkeypatch):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fine_tune.py"))
    for number, subject in enumerate(example["SUBJECTS"]):  # Python's own text changes with its version.
        lines = np.random.default_rng(number).integers(5 * number, 5 * number + 8, (50, 8))
        monkeypatch.setitem(topics, subject, "\n".join(" ".join(map("w{}".format, line)) for line in lines))
    words = Counter(
        word for each in example["sentences"]() for word in re.findall(r"\w+", each["text"].lower())
    )
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained("tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained("tiny")
    assert example["main"]("tiny", lr=1e-2) < 50, "by chance, 75% are wrong"
