"""Epochs of sequences that are drawn or cut anew, and what a chunk must hold for a network to learn."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tn_lightning as tnl
from tests.loading.support import Noting, SaveEachBatch, flat, numbered
from tests.support import trainer

FIXTURES = Path(__file__).parent / "format-1"


def balanced(lengths, rare):
    return tnl.TableDataset(numbered(lengths)).balance(labels=np.arange(len(lengths)) < rare, seed=0)


def assert_contiguous(chunks):
    latest = {}
    for chunk in chunks:
        for step, lane in (chunk.sequence_id >= 0).nonzero().tolist():
            value = int(chunk.input[step, lane])
            assert chunk.reset[step, lane] or value == latest[lane] + 1
            latest[lane] = value


@pytest.mark.parametrize("refill", ["step", "chunk"])
def test_balance_draws_anew_in_epochs_of_one_length_and_measures_each_sequence_once(refill):
    lengths, reads = np.random.default_rng(0).integers(1, 30, 200), Counter()
    dataset = balanced(lengths, 10).transform(lambda each: reads.update([int(each["input"][0])]) or each)
    loader = tnl.SequenceDataModule(dataset, lanes=4, chunk=16, seed=0, refill=refill).train_dataloader()
    ever, filled = set(), []
    for _ in range(20):
        chunks = list(loader)
        counts = Counter(flat(chunks))
        drawn = {value // 1000: count for value, count in counts.items() if value % 1000 == 0}
        assert len(chunks) == len(loader) and sum(drawn.values()) == 200
        assert sum(count for index, count in drawn.items() if index < 10) == 100
        assert counts == {1000 * i + step: n for i, n in drawn.items() for step in range(lengths[i])}
        ever |= drawn.keys()
        filled += [chunk.mask.any() for chunk in chunks]
    assert_contiguous(chunks)
    assert len(ever) == 200 and np.mean(filled) > 0.99
    assert reads.total() <= 20 * 200 + 200 + 1


@pytest.mark.parametrize("long", [12, 200])
@pytest.mark.parametrize(
    "draw",
    [
        lambda whole: whole.balance(labels=np.arange(400) < 5, size=20, seed=0),
        lambda whole: whole.shuffle(seed=0, size=10).transform(dict) + numbered([2]),
    ],
    ids=["balance", "shuffle"],
)
def test_a_long_sequence_that_is_rarely_drawn_comes_too(draw, long):
    dataset = draw(tnl.TableDataset(numbered([long if index == 300 else 2 for index in range(400)])))
    loader = tnl.SequenceDataModule(dataset, lanes=4, chunk=4, seed=0).train_dataloader()
    assert any(300_000 + long - 1 in flat(loader) for _ in range(400))


def test_a_sequence_that_no_draw_can_pick_takes_no_room():
    dataset = tnl.TableDataset(numbered([2, 2, 100])).balance(weights=[1, 1, 0], size=2)
    assert len(tnl.SequenceDataModule(dataset, lanes=1, chunk=4).train_dataloader()) == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["balanced", "stream"])
def test_epochs_that_are_planned_anew_resume_as_unbroken(kind, workers):
    def data(**options):
        train = balanced([9, 2, 7, 3, 1, 5, 8, 4], 2) if kind == "balanced" else numbered([50, 3])
        return tnl.SequenceDataModule(train, lanes=3, chunk=4, stream=kind == "stream", warmup=2, **options)

    fit = trainer(max_epochs=3, callbacks=[SaveEachBatch()])
    fit.fit(whole := Noting(), data())
    done = fit.num_training_batches + 2
    trainer(max_epochs=3).fit(
        rest := Noting(), data(num_workers=workers, persistent_workers=True), ckpt_path=f"{done}.ckpt"
    )
    assert rest.seen == whole.seen[done:]


@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=6).filter(any),
    st.integers(1, 5),
    st.integers(1, 9),
    st.sampled_from(["step", "chunk"]),
    st.sampled_from([0, 0, 1, 5]),
)
def test_a_stream_scores_each_position_once_in_every_epoch(lengths, lanes, chunk, refill, warmup):
    options = {"lanes": lanes, "chunk": chunk, "refill": refill, "warmup": warmup}
    loader = tnl.SequenceDataModule(numbered(lengths), stream=True, seed=0, **options).train_dataloader()
    for _ in range(3):
        chunks = list(loader)
        assert len(chunks) == len(loader)
        assert sorted(flat(chunks)) == [1000 * i + step for i, n in enumerate(lengths) for step in range(n)]
        assert refill == "step" or not any(each.reset[1:].any() for each in chunks)
        assert_contiguous(chunks)
        context = {}
        for each in chunks:
            for step, lane in (each.sequence_id >= 0).nonzero().tolist():
                context[lane] = 0 if each.reset[step, lane] else context[lane] + 1
                assert not each.mask[step, lane] or context[lane] >= min(
                    warmup, each.input[step, lane] % 1000
                )


@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("refill", ["step", "chunk"])
@pytest.mark.parametrize(("lengths", "lanes"), [([320], 4), ([323], 1), ([160] * 4, 4)])
def test_a_stream_s_boundaries_move_and_no_chunk_is_empty(lengths, lanes, refill, warmup):
    data = tnl.SequenceDataModule(
        numbered(lengths), lanes=lanes, chunk=8, stream=True, refill=refill, warmup=warmup
    )
    starts = Counter()
    for _ in range(8):
        chunks = list(data.train_dataloader())
        assert all((each.sequence_id >= 0).any() for each in chunks)
        starts.update({value for each in chunks for value in each.input[0][each.mask[0]].tolist()})
    assert len(starts) > 0.5 * sum(lengths)
    assert sum(count == 8 for count in starts.values()) <= 3 * len(lengths), "only at the very starts"


class Classifier(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.gru, self.norm, self.head = nn.GRU(1, 16), norm(16), nn.Linear(16, 2)

    def forward(self, input, state=None):
        hidden, state = self.gru(input, state)
        return self.head(self.norm(hidden.flatten(0, 1)).view_as(hidden)), state


def test_a_network_without_reset_learns_a_label_from_beyond_a_one_step_last_piece():
    torch.manual_seed(0)
    samples = [{"input": each, "label": int(each[-3] > 0)} for each in torch.randn(1200, 17, 1).sign()]
    data = tnl.SequenceDataModule(samples[:1000], samples[1000:], lanes=25, chunk=16, seed=0)
    engine = tnl.TBPTTEngine(
        Classifier(), nn.CrossEntropyLoss(), lr=0.02, meters={"error": tnl.ClassErrorMeter()}
    )
    (fit := trainer(max_epochs=2, check_val_every_n_epoch=2)).fit(engine, data)
    assert fit.callback_metrics["val/error"] < 5


def test_code_that_may_clear_lanes_at_chunk_starts_only_gets_labelled_sequences_there():
    class Own(Noting):
        def training_step(self, chunk):
            assert not chunk.reset[1:].any()
            return super().training_step(chunk)

    samples = [{"input": torch.arange(length), "label": 0} for length in (5, 6, 7, 9)]
    trainer().fit(module := Own(), tnl.SequenceDataModule(samples, lanes=2, chunk=4))
    assert sorted(value for batch in module.seen for value in batch) == [4, 5, 6, 8]


@pytest.mark.parametrize("field", ["target", "label"])
@pytest.mark.parametrize(
    ("lengths", "lanes", "chunk"), [([9, 4], 2, 4), ([9], 1, 4), ([3, 1], 2, 1), ([1], 1, 4)]
)
def test_batch_normalization_never_gets_a_single_position(lengths, lanes, chunk, field):
    samples = [
        {"input": torch.randn(n, 1), field: torch.ones(n if field == "target" else (), dtype=torch.long)}
        for n in lengths
    ]
    sources = [tnl.SequenceDataModule(samples, lanes=lanes, chunk=chunk)]
    if chunk > 1:
        sources.append(tnl.SplitInTime(torch.utils.data.DataLoader(samples), chunk, batch_first=True))
    for data in sources:
        network = Classifier(nn.BatchNorm1d)
        trainer().fit(tnl.TBPTTEngine(network, nn.CrossEntropyLoss()), data)
        assert network.norm.num_batches_tracked > 0


@pytest.mark.parametrize("value", [torch.ones(3), np.ones((3, 2)), [True] * 3, {"inner": [1, 2, 3]}])
def test_a_further_field_for_each_step_is_refused_by_name(value):
    samples = [{"input": [1, 2]}, {"input": [1, 2, 3], "masks": value}]
    with pytest.raises(ValueError, match=r"sequence 1 has a value for each step in \['masks'\].*\"mask\""):
        list(tnl.SequenceDataModule(samples, lanes=1, chunk=2).train_dataloader())


def test_fields_of_the_whole_sequence_and_text_are_let_be():
    samples = [
        {"input": [1] * n, "id": n, "name": "abc", "words": ["a"] * n, "place": [0.0, 1.0, 2.0]}
        for n in (2, 3)
    ]
    assert len(flat(tnl.SequenceDataModule(samples, lanes=1, chunk=2).train_dataloader())) == 5


def test_split_in_time_refuses_a_further_field_for_each_step():
    batch = {"input": torch.ones(2, 3), "id": torch.arange(2), "lengths": [3, 2]}
    assert len(list(tnl.SplitInTime([batch], chunk=2))) == 2
    with pytest.raises(ValueError, match=r"each step in \['weight'\]"):
        list(tnl.SplitInTime([batch | {"weight": torch.ones(2, 3)}], chunk=2))


def released(kind):
    """The data of the checkpoints that the first release wrote, three chunks into its second epoch."""
    lengths = [9, 2, 7, 13, 1, 5, 8, 17]
    if kind == "labelled":
        train = [{"input": each["input"], "label": 0} for each in numbered(lengths)]
    else:
        train = balanced(lengths, 2) if kind == "balanced" else numbered([48])
    return tnl.SequenceDataModule(train, lanes=2, chunk=4, stream=kind == "stream")


class Reading(nn.Module):
    def __init__(self, layer=nn.GRU):
        super().__init__()
        self.gru = layer(1, 1)

    def forward(self, input, state=None):
        return self.gru(input.float().cos()[..., None], state)


class Resetting(Reading):
    def __init__(self):
        super().__init__(tnl.GRU)

    def forward(self, input, state=None, reset=None):
        return self.gru(input.float().cos()[..., None], state, reset=reset)


def reading_engine(seen, network):
    engine = tnl.TBPTTEngine(network(), lambda output, _: output.square().mean())
    engine.hooks.on_sample(lambda state: seen.append(state.sample.input[state.sequence_id >= 0].tolist()))
    return engine


@pytest.mark.parametrize("network", [Reading, Resetting])
@pytest.mark.parametrize("kind", ["stream", "labelled", "balanced"])
def test_an_epoch_that_the_first_release_began_ends_as_it_would_have(kind, network):
    path, expected = FIXTURES / f"{kind}.ckpt", torch.load(FIXTURES / "rest.pt")[kind]
    fit = trainer(max_epochs=2, callbacks=[SaveEachBatch()])
    fit.fit(reading_engine(seen := [], network), released(kind), ckpt_path=path, weights_only=True)
    assert list(filter(None, seen)) == expected
    again = f"{torch.load(path)['global_step'] + 1}.ckpt"
    trainer(max_epochs=3).fit(reading_engine(later := [], network), released(kind), ckpt_path=again)
    assert later[: len(seen) - 1] == seen[1:], "a checkpoint from the rest of that epoch keeps its layout"
    trainer(max_epochs=3).fit(reading_engine(last := [], network), released(kind), ckpt_path="end-1.ckpt")
    assert last == later[len(seen) - 1 :], "and so does one from its end"
