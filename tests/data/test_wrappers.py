import io
import pickle
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import tn_lightning as tnl
from tests.data.helpers import assert_same, global_state, ids, numbered
from tn_lightning.data import progress, transforms
from tn_lightning.data.reader import EpochReader


def test_a_shuffle_stands_until_it_is_resampled():
    shuffled = numbered(30).shuffle(seed=0)
    first = ids(shuffled)
    assert sorted(first) == list(range(30)) != first
    assert ids(shuffled) == ids(numbered(30).shuffle(seed=0)) == first != ids(numbered(30).shuffle(seed=1))
    shuffled.resample()
    assert sorted(ids(shuffled)) == list(range(30))
    assert ids(shuffled) not in (first, ids(numbered(30).shuffle(seed=1)))


def test_a_seed_gives_the_same_order_in_every_release():
    assert ids(numbered(8).shuffle(seed=0)) == [1, 7, 0, 3, 4, 5, 6, 2]


def test_without_a_seed_all_processes_shuffle_alike(monkeypatch):
    first = ids(numbered(30).shuffle())
    torch.manual_seed(123)
    assert ids(numbered(30).shuffle()) == first
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert ids(numbered(30).shuffle()) == ids(numbered(30).shuffle(seed=5)) != first


def test_shuffle_size_and_replacement():
    assert len(set(ids(numbered().shuffle(size=4)))) == 4
    draws = [ids(numbered().shuffle(size=200, replacement=True)) for _ in range(2)]
    assert set(draws[0]) == set(range(10))
    assert draws[0] != draws[1]
    with pytest.raises(ValueError, match=r"11 samples from 10.*replacement=True"):
        numbered().shuffle(size=11)
    assert len(numbered(0).shuffle()) == 0


def test_a_sampler_is_given_the_dataset_and_the_index():
    assert ids(numbered(4).sample(lambda dataset, i: len(dataset) - 1 - i // 2, size=6)) == [3, 3, 2, 2, 1, 1]
    with pytest.raises(IndexError, match=r"sampler.*index 4 is outside"):
        numbered(4).sample(lambda _, i: i + 1)
    with pytest.raises(TypeError, match="integers"):
        numbered(4).sample(lambda _, i: i / 2)


def test_a_random_sampler_is_drawn_again_for_each_epoch():
    before = global_state()
    drawn = numbered(50).sample(lambda dataset, _: random.randrange(len(dataset)))
    own = ids(drawn)
    epochs = [EpochReader(drawn, 0, epoch).batch(np.arange(50), 0)["id"].tolist() for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2] != epochs[1]
    assert ids(drawn) == own
    assert global_state() == before


def test_a_filter_keeps_its_members_when_the_dataset_is_reshuffled():
    shuffled = numbered(30).shuffle(seed=0)
    even = shuffled.filter(lambda sample: sample["id"] % 2 == 0)
    shuffled.resample()
    first = ids(even)
    even.exec("resample")
    assert sorted(first) == sorted(ids(even)) == list(range(0, 30, 2))
    assert ids(even) != first
    assert len(even.filter(lambda _: False)) == 0


def test_a_batched_predicate_must_give_one_boolean_a_row():
    with pytest.raises(ValueError, match="one boolean per row"):
        numbered().filter(lambda x: x > 0, "input", batched=True)


def test_a_missing_field_is_named_beside_the_others():
    with pytest.raises(KeyError, match=r"no field 'label'.*'id', 'input', 'target'"):
        numbered().transform(abs, "label")[0]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("source", [numbered, lambda: tnl.TableDataset(numbered())])
def test_a_transform_that_works_in_place_leaves_the_source_alone(source, batched):
    dataset = source()
    edited = dataset.transform(lambda x: x.add_(1), "input", batched=batched)
    edited[1], edited[:], EpochReader(edited, 0, 0).sample(1, 0), list(tnl.DatasetIterator(edited))
    edited.batch(2, merge=transforms.pad())[0], dataset.batch(2, merge={"input": lambda v: v[0].zero_()})[0]
    edited.filter(lambda _: True)
    assert_same(dataset[:], numbered()[:])


def test_a_batched_transform_that_drops_rows_cannot_be_cut_into_samples():
    with pytest.raises(ValueError, match="field 'input' has no rows"):
        numbered().transform(lambda batch: {"input": batch["input"].sum()}, batched=True)[0]


@pytest.mark.parametrize(
    ("policy", "expected"), [("include-last", [[0, 1], [2, 3], [4]]), ("skip-last", [[0, 1], [2, 3]])]
)
def test_batch_policies(policy, expected):
    batches = numbered(5).batch(2, policy=policy)
    assert [batch["id"].tolist() for batch in batches] == expected
    assert batches.shuffle().transform(abs, "input").batched
    assert not numbered().batched


def test_batch_arguments_are_checked():
    assert len(numbered(6).batch(2, policy="divisible-only")) == 3
    with pytest.raises(ValueError, match="5 samples do not divide into batches of 2"):
        numbered(5).batch(2, policy="divisible-only")
    with pytest.raises(ValueError, match="include-last"):
        numbered().batch(2, policy="drop")
    with pytest.raises(ValueError, match="at least 1"):
        numbered().batch(0)
    with pytest.raises(ValueError, match="only some"):
        numbered().concat(numbered().batch(2))


@pytest.mark.parametrize(
    "perm", [lambda i, last=3: last - i, [3, 2, 1, 0].__getitem__, lambda i, size: size - 1 - i, [3, 2, 1, 0]]
)
def test_batch_perm(perm):
    assert numbered(4).batch(3, perm=perm)[0]["id"].tolist() == [3, 2, 1]


def test_a_filter_that_rejects_a_whole_batch_leaves_no_empty_one():
    batches = tnl.BatchDataset(numbered(9), 3, filter=lambda sample: not 3 <= sample["id"] < 7)
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2], [7, 8]]


def test_only_shuffled_samples_are_dealt_into_new_batches_each_epoch():
    def epoch(batches, number):
        reader = EpochReader(batches, 0, number)
        return [sorted(reader.sample(i, i)["id"].tolist()) for i in range(len(reader))]

    part = numbered(40).shuffle(seed=0).split({"train": 24, "val": 16})["train"]
    first, second = epoch(part.batch(8), 0), epoch(part.batch(8), 1)
    assert sorted(first) != sorted(second)
    assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == sorted(ids(part))
    in_order = part.sample(np.argsort(ids(part))).batch(8)
    assert epoch(in_order, 0) == epoch(in_order, 1) == np.sort(ids(part)).reshape(3, 8).tolist()


def ragged(convert):
    return tnl.TableDataset(
        {"words": {"ids": convert([1, 2, 3][:n])}, "label": n, "id": "x"} for n in (1, 3, 2)
    )


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_unequal_lengths_get_an_error_or_padding(convert):
    dataset = ragged(convert)
    for stack in (dataset, dataset.sample([0]).concat(dataset.sample([1]))):
        with pytest.raises(ValueError, match=r"field 'words'\['ids'\].*\(1,\), \(3,\).*transforms.pad"):
            stack.batch(2)[0]
    padded = torch.tensor([[1, -1, -1], [1, 2, 3], [1, 2, -1]])
    expected = {"words": {"ids": padded}, "label": torch.tensor([1, 3, 2]), "id": ["x"] * 3}
    assert_same(dataset.batch(3, merge=transforms.pad(-1))[0], expected)
    flat = dataset.transform(lambda words: words["ids"], "words").transform(torch.abs, "words", batched=True)
    batch = flat.batch(3, merge={"words": transforms.pad(-1, lengths=True)})[0]
    assert_same(batch["words"], (padded, torch.tensor([1, 3, 2])))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], r"\['a'\] against \['a', 'b'\]"),
        ([{"a": 1}, {"b": 1}], r"\['a'\] against \['b'\]"),
        ([(1, 2), (1, 2, 3)], "fields differ"),
        ([{"a": 1}, {"a": None}], "field 'a'.*None"),
        ([{"a": None}, {"a": 1}], "field 'a'.*None"),
        ([{"a": 1}, {"a": "2"}], "field 'a'.*'2'"),
        ([{"a": []}, {"a": [1]}], r"field 'a'.*\(0,\), \(1,\)"),
    ],
)
def test_samples_that_disagree_are_not_batched(samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tnl.TableDataset(samples)[:]


def test_many_datasets_can_be_chained():
    whole = sum((numbered(2) for _ in range(600)), numbered(1))
    assert whole[[1200, 0, 1]]["id"].tolist() == [1, 0, 0]


def test_a_stack_can_be_pickled():
    normalize = transforms.compose(transforms.normalize(), transforms.identity)
    stack = numbered().shuffle().split({"a": 0.8, "b": 0.2}).balance("target").transform(normalize, "input")
    assert_same(pickle.loads(pickle.dumps(stack.batch(3, merge=transforms.pad())))[0], stack[:3])


def test_exec_names_a_method_that_no_layer_has():
    with pytest.raises(AttributeError, match="TensorDataset, has a method 'rewind'"):
        numbered().shuffle().exec("rewind")


SIZE = 100_000
WRAPPERS = {
    "shuffle": lambda d: d.shuffle(),
    "split": lambda d: d.split({"a": 0.5, "b": 0.5}).values(),
    "groups": lambda d: d.split({"a": 0.5, "b": 0.5}, groups="target"),
    "filter": lambda d: d.filter(lambda y: y >= 0, "target", batched=True),
    "sample": lambda d: d.sample(lambda _, i: i),
    "indices": lambda d: d.sample(np.arange(SIZE)),
    "labels": lambda d: d.balance(labels=np.arange(SIZE) % 7),
    "weights": lambda d: d.balance(weights=np.arange(SIZE)),
    "others": lambda d: d.concat(d).transform(abs).batch(4),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_keeps_at_most_8_bytes_a_sample(name):
    source = numbered(SIZE)
    WRAPPERS[name](source)
    tracemalloc.start()
    try:
        wrapper = WRAPPERS[name](source)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert wrapper
    assert kept < 8 * SIZE + 10_000


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_on_a_terminal_only(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    numbered().filter(lambda _: True)
    with tnl.IndexedDatasetWriter("x.idx", "x.bin", "int64") as writer:
        writer.add(1)
    assert ["Filtering" in stream.getvalue(), "Writing x.idx" in stream.getvalue()] == [terminal] * 2


def test_a_bare_number_given_to_shuffle_is_its_seed():
    assert ids(numbered().shuffle(0)) == ids(numbered().shuffle(seed=0)) != ids(numbered().shuffle(4))
    assert sorted(ids(numbered().shuffle(4))) == list(range(10))


def test_concat_takes_a_keyword_a_list_of_datasets_and_a_list_of_samples():
    first, second = tnl.TableDataset([0, 1]), tnl.TableDataset([2])
    assert list(first.concat(other=second)) == list(first.concat([2])) == [0, 1, 2]
    assert list(first.concat([second, first])) == [0, 1, 2, 0, 1]
    assert list((first + second).concat([])) == [0, 1, 2]


def test_a_chain_of_concats_is_the_concat_of_them_all():
    split = tnl.TableDataset(range(5)).split({"a": 2, "b": 3})
    noisy = tnl.TableDataset([7]).transform(abs).transform(lambda x: x + torch.randint(1000, ()).item())
    parts = [split, tnl.TableDataset([]), tnl.TableDataset([5, 6]), noisy, split]
    short = parts[0] + parts[1]
    chain, whole = short + parts[2] + parts[3] + parts[4], tnl.ConcatDataset(parts)
    assert repr(chain) == repr(whole)
    for name, size in (("a", 2), ("b", 3)):
        split.select(name)
        assert (len(short), len(chain)) == (size, 2 * size + 3)
        stacks = (each.transform(lambda x: x + torch.rand(())) for each in (chain, whole))
        assert torch.equal(*(EpochReader(each, 0, 0).batch(np.arange(len(each)), 0) for each in stacks))


def test_a_torch_sampler_draws_anew_for_each_epoch():
    weights = [0, 1, 0, 1, 0, 1, 0, 1, 0, 1]
    drawn = numbered().sample(torch.utils.data.WeightedRandomSampler(weights, 50))
    first, again, second = (ids(EpochReader(drawn, 0, epoch).dataset) for epoch in (0, 0, 1))
    assert first == again != second
    assert len(first) == 50 and set(first) == {1, 3, 5, 7, 9}


def test_a_name_as_index_and_a_list_as_key_are_explained():
    with pytest.raises(TypeError, match="before wrapping"):
        numbered().split({"train": 0.5}).shuffle()["train"]
    with pytest.raises(TypeError, match="map each"):
        numbered().transform(abs, ["input", "target"])
