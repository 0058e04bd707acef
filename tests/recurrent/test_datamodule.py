import os
import pickle
import tracemalloc
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tn_lightning as tnl
from tests.support import PlainTagger, Tagger, documents, trainer, weights


def numbered(lengths):
    return [
        {"input": 100 * index + torch.arange(length), "target": -torch.arange(length)}
        for index, length in enumerate(lengths)
    ]


def same_chunks(one, two):
    one, two = list(one), list(two)
    return len(one) == len(two) and all(
        torch.equal(a[key], b[key]) for a, b in zip(one, two, strict=True) for key in a
    )


@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=15).filter(any),
    st.integers(1, 5),
    st.integers(1, 9),
    st.sampled_from(["step", "chunk"]),
    st.booleans(),
)
def test_chunks_are_contiguous_and_hold_every_position_once(lengths, lanes, chunk, refill, stream):
    data = tnl.SequenceDataModule(
        numbered(lengths), lanes=lanes, chunk=chunk, refill=refill, stream=stream, seed=0
    )
    loader = data.train_dataloader()
    for _ in range(2):
        chunks, latest, seen = list(loader), {}, []
        assert len(chunks) == len(loader)
        for piece in chunks:
            assert piece.input.is_contiguous() and piece.input.shape[0] <= chunk
            assert torch.equal(piece.mask, piece.sequence_id >= 0)
            assert piece.mask.any(0).all() or piece.mask.numel() <= 2, "no lane is idle for a whole chunk"
            for step, lane in piece.mask.nonzero().tolist():
                value = int(piece.input[step, lane])
                assert (piece.sequence_id[step, lane], -piece.target[step, lane]) == divmod(value, 100)
                assert piece.reset[step, lane] or value == latest[lane] + 1
                assert stream or piece.reset[step, lane] == (value % 100 == 0)
                latest[lane] = value
                seen.append(value)
        assert sorted(seen) == [100 * index + step for index, n in enumerate(lengths) for step in range(n)]


def test_training_is_reshuffled_by_seed_and_evaluation_is_not():
    def build(seed):
        return tnl.SequenceDataModule(numbered(range(30)), numbered(range(30)), lanes=3, chunk=8, seed=seed)

    data = build(1)
    first = list(data.train_dataloader())
    assert not same_chunks(first, data.train_dataloader())
    assert same_chunks(first, build(1).train_dataloader())
    assert not same_chunks(first, build(2).train_dataloader())
    assert same_chunks(data.val_dataloader(), build(2).val_dataloader())


def test_only_training_streams_are_cut_unless_asked():
    for stream, lanes in ((True, 1), ("always", 4)):
        data = tnl.SequenceDataModule(numbered([80]), numbered([80]), lanes=4, chunk=5, stream=stream)
        assert next(iter(data.train_dataloader())).input[0].tolist() == [0, 20, 40, 60]
        assert next(iter(data.val_dataloader())).input.shape == (5, lanes)


def test_a_label_stands_at_the_last_step_and_a_mask_unscores():
    labelled = [{"input": torch.ones(3), "label": 4}, (torch.ones(2), 5)]
    (chunk,) = tnl.SequenceDataModule(val=labelled, lanes=1, chunk=8).val_dataloader()
    assert chunk.mask[:, 0].tolist() == [False, False, True, False, True]
    assert chunk.target[chunk.mask].tolist() == [4, 5]
    masked = [{"input": [1, 2, 3], "target": [1, 2, 3], "mask": [False, True, True]}]
    (chunk,) = tnl.SequenceDataModule(val=masked, lanes=1, chunk=8).val_dataloader()
    assert chunk.target[chunk.mask].tolist() == [2, 3]


def test_inputs_may_be_a_mapping_of_tokens_and_features():
    sample = {
        "input": {"word": np.arange(5, dtype=np.uint16), "pitch": torch.ones(5, 3)},
        "target": [0.5] * 5,
    }
    chunk = next(iter(tnl.SequenceDataModule([sample] * 2, lanes=2, chunk=4).train_dataloader()))
    assert (chunk.input["word"].shape, chunk.input["word"].dtype) == ((4, 2), torch.int64)
    assert chunk.input["pitch"].shape == (4, 2, 3)
    assert chunk["target"].dtype == torch.float32


def test_memory_follows_the_chunk_for_a_mapped_sequence_of_1e8_steps():
    series = np.lib.format.open_memmap("series.npy", "w+", np.uint8, (10**8 + 1,))
    sample = {"input": series[:-1], "target": series[1:]}
    engine = tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss())
    for source in ([sample], tnl.TableDataset([sample]).shuffle(seed=0)):
        data = tnl.SequenceDataModule(source, lanes=4, chunk=16, stream=True)
        tracemalloc.start()
        assert len(list(islice(data.train_dataloader(), 20))) == 20
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2e6
        assert len(pickle.dumps(data)) < 2e4, "a spawned process maps the file again"
    fit = trainer(max_steps=3)
    fit.fit(engine, data)
    assert (fit.global_step, fit.num_training_batches) == (3, 10**8 // 64)


def load_and_note(path):
    with open("reads.txt", "a") as log:
        log.write(f"{path} {os.getpid()}\n")
    values = torch.from_numpy(np.load(path))
    return {"input": values + torch.rand(()), "target": values}


@pytest.mark.parametrize("stream", [False, True])
def test_each_file_is_read_once_an_epoch_and_workers_change_nothing(stream):
    lengths = np.random.default_rng(0).integers(1, 30, 2000)
    files = [f"{index}.npy" for index in range(len(lengths))]
    for file, length in zip(files, lengths, strict=True):
        np.save(file, np.arange(length, dtype=np.float32))
    epochs = {}
    for workers in (0,) if stream else (0, 2):
        dataset = tnl.ListDataset(files, load_and_note)
        data = tnl.SequenceDataModule(
            dataset, lanes=5, chunk=8, lengths=lengths, num_workers=workers, seed=0, stream=stream
        )
        for epoch in range(2):
            Path("reads.txt").write_text("")
            epochs[workers, epoch] = list(data.train_dataloader())
            reads = [line.split() for line in Path("reads.txt").read_text().splitlines()]
            assert Counter(file for file, _ in reads) == Counter(files)
            assert same_chunks(epochs[workers, epoch], epochs[0, epoch])
        assert len({process for _, process in reads}) == max(workers, 1)
    assert not same_chunks(epochs[0, 0], epochs[0, 1])


@pytest.mark.parametrize("refill", ["step", "chunk"])
def test_a_worker_whose_lanes_end_long_before_the_others_changes_nothing(refill):
    samples = documents([40, 3, 3, 2, 2, 1, 1])
    alone, helped = (
        list(
            tnl.SequenceDataModule(
                val=samples, lanes=6, chunk=2, refill=refill, num_workers=n
            ).val_dataloader()
        )
        for n in (0, 2)
    )
    assert same_chunks(helped, alone)


def test_a_data_frame_is_a_sequence_of_its_rows():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}, index=[9, 8, 7])
    (chunk,) = tnl.SequenceDataModule(val=[{"input": frame}], lanes=1, chunk=4).val_dataloader()
    assert chunk.input[:, 0].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_run_that_stops_early_leaves_no_worker():
    before = set(psutil.Process().children())
    data = tnl.SequenceDataModule(tnl.TableDataset(documents([30] * 8)), lanes=4, chunk=2, num_workers=2)
    trainer(max_steps=2).fit(tnl.TBPTTEngine(Tagger(), nn.CrossEntropyLoss()), data)
    assert {
        child for child in psutil.Process().children() if "resource_tracker" not in str(child.cmdline())
    } <= before


@pytest.mark.parametrize("network", [Tagger, PlainTagger])
def test_chunks_and_carry_work_in_any_lightning_module(network):
    class Own(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.carry, self.resets = model, tnl.Carry(model), defaultdict(int)

        def training_step(self, chunk):
            self.resets["inside"] += int(chunk.reset[1:].sum())
            return nn.functional.cross_entropy(self.carry(chunk)[chunk.mask], chunk.target[chunk.mask])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    results = []
    for build in (Own, lambda model: tnl.TBPTTEngine(model, nn.CrossEntropyLoss())):
        torch.manual_seed(0)
        results.append(build(network()))
        data = tnl.SequenceDataModule(documents(range(12)), lanes=3, chunk=4, seed=0)
        trainer(max_epochs=2).fit(results[-1], data)
    assert torch.equal(weights(results[0]), weights(results[1]))
    assert (results[0].resets["inside"] > 0) == (network is Tagger)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([{"x": [1]}], {}, r"sequence 0 has the keys \['x'\]"),
        ([{"input": [1, 2], "target": [1]}], {}, r"input \(2,\), target \(1,\)"),
        ([{"input": [1, 2], "target": 1}], {}, 'goes under "label"'),
        ([{"input": [1], "target": [1], "label": 1}], {}, "keep one"),
        ([{"input": np.ma.masked_equal([1, -9999], -9999)}], {}, "sequence 0 has masked entries"),
        ([{"input": "text"}], {}, "encode it first"),
        ([{"input": [1, 2]}, {"input": [0.5]}], {}, "sequence 1 has input .. float32"),
        ([{"input": torch.ones(2, 3)}, {"input": torch.ones(2, 1)}], {}, r"sequence 1 has input \(1,\)"),
        ([{"input": [1, 2]}], {"lengths": [3]}, "has 2 steps, but 3 were planned"),
        ([{"input": [1, 2]}], {"lengths": [2, 2]}, "1 sequences, but its lengths"),
        ([{"input": [1, 2], "label": 0}], {"stream": True}, "cannot be cut"),
        ([{"input": []}], {}, "no steps at all"),
        ([], {}, "no steps at all"),
        (torch.arange(9), {}, "For one stream of tokens"),
        ({"input": [1], "target": [1]}, {}, "a list of one"),
        ([{"input": [1]}], {"lanes": 0}, "`lanes` must be at least 1"),
    ],
)
def test_bad_input_is_named(samples, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(tnl.SequenceDataModule(samples, **{"lanes": 2, "chunk": 4} | options).train_dataloader())
