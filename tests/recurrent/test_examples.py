import runpy
from pathlib import Path

import pytest
import torch

import tn_lightning as tnl
from tests.support import SYMBOLS, documents, trainer


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_a_dependency_longer_than_a_chunk_is_learnt_with_a_horizon_only():
    without, with_horizon = example("horizon")["main"]()
    assert without > 60 and with_horizon < 5


def test_a_sliding_memory_gives_each_document_what_the_model_gives_it_whole():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    # Mistral has a sliding window of its own, which counts the token itself.
    config = transformers.MistralConfig(vocab_size=SYMBOLS, sliding_window=6, **sizes, **heads)
    model, samples = transformers.MistralForCausalLM(config).eval(), documents([23, 2, 9, 1, 14, 5])
    network = example("sliding_memory")["SlidingMemory"](model, window=5)
    expected = [model(each["input"][None]).logits[0] for each in samples]
    data = tnl.SequenceDataModule(predict=samples, lanes=2, chunk=4)
    torch.testing.assert_close(
        trainer().predict(tnl.TBPTTEngine(network), data), expected, atol=1e-4, rtol=1e-4
    )
    fed = tnl.Streams(network, chunk=3).feed({number: each["input"] for number, each in enumerate(samples)})
    torch.testing.assert_close(list(fed.values()), expected, atol=1e-4, rtol=1e-4)


def test_a_sliding_memory_trains():
    pytest.importorskip("transformers")
    assert example("sliding_memory")["main"](steps=10) < 4.5
