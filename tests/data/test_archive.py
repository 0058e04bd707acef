import multiprocessing
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import tn_lightning as tnl
from tests.data.helpers import assert_same
from tn_lightning.data import ArchiveError, transforms
from tn_lightning.data.archive import index as index_module
from tn_lightning.data.reader import EpochReader

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 6, "float64": 7, "uint16": 8}


def index_bytes(*words):
    return b"TNTIDX\0\0" + struct.pack(f"<{len(words)}q", *words)


def write(entries, dtype="int64", name="x"):
    with tnl.IndexedDatasetWriter(f"{name}.idx", f"{name}.bin", dtype, append=True) as writer:
        for entry in entries:
            writer.add(entry)


def read(name="x"):
    return [entry.tolist() for entry in tnl.IndexedDatasetReader(f"{name}.idx", f"{name}.bin")]


def in_a_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("name", CODES)
def test_the_bytes_are_torchnets(name):
    values = np.arange(9).astype(name)
    index = index_bytes(1, CODES[name], values.itemsize, 2, 3, 0, 2, 3, 0, 6, 9, 2, 3, 3)
    write([values[:6].reshape(2, 3)], name)
    write([values[6:]], None)  # reopened to append
    assert (Path("x.idx").read_bytes(), Path("x.bin").read_bytes()) == (index, values.tobytes())
    assert sorted(os.listdir()) == ["x.bin", "x.idx"]
    assert_same(tnl.IndexedDatasetReader("x.idx")[0], torch.from_numpy(values[:6].reshape(2, 3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.float16, torch.bfloat16])
def test_any_shape(dtype):
    entries = [torch.rand(shape).round().to(dtype) for shape in [(), (0,), (2, 0, 3), (3, 2), (1, 2, 3)]]
    entries.append(entries[3].T)
    write(entries, dtype)
    assert_same(list(tnl.IndexedDatasetReader("x.idx")), entries)


def test_an_empty_archive_and_luas_empty_tensor():
    write([])
    assert read() == []
    Path("x.idx").write_bytes(index_bytes(1, 5, 8, 1, 0, 0, 0, 0, 0))
    assert tnl.IndexedDatasetReader("x.idx")[:].shape == (1, 0)


@pytest.mark.parametrize("shape", [(3, 2, 2), (3,), (1, 2), (0, 2), (2, 0)])
def test_add_rows_is_add_for_each_row(shape):
    rows = torch.randint(9, shape)
    write([[1], *rows, [2]], name="one")
    with tnl.IndexedDatasetWriter("x.idx", "x.bin", "int64") as writer:
        writer.add([1]), writer.add_rows(rows), writer.add([2])
    assert all(Path(f"x.{end}").read_bytes() == Path(f"one.{end}").read_bytes() for end in ("idx", "bin"))


def test_files_and_bytes():
    Path("photo").write_bytes(b"\x00\xff")
    write(["photo", Path("photo"), b"a"], "byte")
    assert read() == [[0, 255], [0, 255], [97]]


def test_records_are_stored_without_pickle():
    record = {
        "a": [1, 2.5, None, True, "é\ud800"],
        3: (b"\0", torch.ones(2, 1).bfloat16()),
        "dict": np.eye(2),
    }
    write([record, "text", {"dict": []}, torch.empty(0, 2)], "record")
    assert_same(list(tnl.IndexedDatasetReader("x.idx")), [record, "text", {"dict": []}, torch.empty(0, 2)])
    with pytest.raises(TypeError, match="cannot hold"):
        write([{"code": print}], "record")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_reading_never_runs_code():
    payload = pickle.dumps(Trap())
    Path("x.bin").write_bytes(payload)
    for code, message in ((8, r"x\.idx holds Lua tables"), (100, r"x\.bin is damaged")):
        Path("x.idx").write_bytes(index_bytes(1, code, 1, 1, 1, 0, 1, 0, len(payload), len(payload)))
        with pytest.raises(ArchiveError, match=message):
            tnl.IndexedDatasetReader("x.idx")[0]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", -1),
        ("int32", 1.5),
        ("int64", np.nan),
        ("float32", 1e300),
        ("float32", 2**24 + 1),
    ],
)
def test_a_value_that_would_change_is_refused_and_writing_goes_on(dtype, value):
    with tnl.IndexedDatasetWriter("x.idx", "x.bin", dtype) as writer:
        writer.add([1])
        with pytest.raises(ValueError, match=f"{dtype} cannot hold the value"):
            writer.add([0, value])
        writer.add([2.0])
    assert read() == [[1], [2]]


def test_indexed_dataset():
    write([[1, 2], [3, 4], [5, 6]], name="input")
    write([[7], [8, 9], [0]], name="target")
    dataset = tnl.IndexedDataset(["input", "target"], path=".")
    assert_same(dataset[1], {"input": torch.tensor([3, 4]), "target": torch.tensor([8, 9])})
    assert dataset[[2, 0]]["input"].tolist() == [[5, 6], [1, 2]]
    assert dataset.batch(2, merge=transforms.pad())[0]["target"].tolist() == [[7, 0], [8, 9]]
    with pytest.raises(ValueError, match=r"field 'target'.*\(1,\), \(2,\)"):
        dataset[:]
    assert tnl.IndexedDataset(["input"], standalone=True, max_load=2)[:].tolist() == [[1, 2], [3, 4]]
    assert len(dataset.filter(lambda x: x[0] > 1, "input")) == 2
    write([[0]], name="target")
    with pytest.raises(ArchiveError, match="max_load=3"):
        tnl.IndexedDataset(["input", "target"])


def test_entries_of_one_size_but_two_shapes_are_not_gathered_as_one():
    write([torch.ones(2, 3), torch.ones(3, 2)])
    assert tnl.IndexedDatasetReader("x.idx")[[1]].shape == (1, 3, 2)


def test_edits_to_samples_reach_neither_the_file_nor_later_reads():
    write([[1, 2]])
    reader = tnl.IndexedDatasetReader("x.idx")
    reader[0].zero_(), reader[:].zero_(), EpochReader(reader.transform(torch.zero_), 0, 0).sample(0, 0)
    assert reader[0].tolist() == [1, 2]
    EpochReader(reader, 0, 0).sample(0, 0).zero_()
    assert read() == [[1, 2]]


def test_a_reader_keeps_its_entries_and_is_pickled_as_paths(monkeypatch):
    write([torch.arange(10**5)])
    reader = tnl.IndexedDatasetReader("x.idx")
    write([[1]])
    pickled = pickle.dumps(reader)
    assert len(pickled) < 2000
    monkeypatch.chdir("..")
    assert len(reader) == len(pickle.loads(pickled)) == 1
    assert pickle.loads(pickled)[0][-1] == 10**5 - 1


@pytest.mark.parametrize("before", [[], [[1], [2]]])
@pytest.mark.parametrize("moment", ["adding", "closing"])
def test_a_killed_writer_loses_nothing_that_was_closed(before, moment):
    def killed():
        writer = tnl.IndexedDatasetWriter("x.idx", "x.bin", "int64", append=True)
        writer.add(np.arange(10**6))
        if moment == "closing":
            Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            writer.close()
        os.kill(os.getpid(), signal.SIGKILL)

    if before:
        write(before)
    assert in_a_child(killed) == -signal.SIGKILL
    if before:
        assert read() == before
    else:
        with pytest.raises(FileNotFoundError, match="writer has not been closed"):
            read()
    write([[3]])
    assert read() == [*before, [3]]
    assert Path("x.bin").stat().st_size == 8 * len(read())


@pytest.mark.parametrize(
    "entries", [[np.arange(10**6)], [np.arange(1000)], [[]] * 1000], ids=["add", "flush", "index"]
)
def test_a_full_disk_loses_nothing_that_was_closed(entries):
    def full():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match="holds what it held"):
            write(entries)
        write([[2]])

    write([[1]])
    assert in_a_child(full) == 0
    assert read() == [[1], [2]]
    assert sorted(os.listdir()) == ["x.bin", "x.idx"]


def test_a_with_block_that_raises_adds_nothing():
    write([[1]])
    with pytest.raises(ZeroDivisionError):
        write([10 // i] for i in (1, 0))
    assert (read(), Path("x.bin").stat().st_size) == ([[1]], 8)


def test_a_script_that_runs_twice_does_not_double_its_archive():
    def script():
        with tnl.IndexedDatasetWriter("store/x.idx", "store/x.bin", "int64") as writer:
            writer.add([1])

    script()
    with pytest.raises(FileExistsError, match=r"x\.idx exists.*delete it and x\.bin.*append=True"):
        script()
    assert (read("store/x"), sorted(os.listdir("store"))) == ([[1]], ["x.bin", "x.idx"])


UNCLOSED = """
import os, sys
import tn_lightning as tnl

def local(fail):
    writer = tnl.IndexedDatasetWriter(f"{sys.argv[1]}-local.idx", append=True)
    writer.add([2])
    1 / (not fail)

writer = tnl.IndexedDatasetWriter(f"{sys.argv[1]}.idx", append=True)
writer.add([2])
if os.fork() == 0:
    sys.exit()
os.wait()
writer.add([3])
local(sys.argv[1] == "fails")
"""


@pytest.mark.parametrize(("name", "added"), [("ends", [[2], [3]]), ("fails", [])])
def test_an_unclosed_writer_keeps_its_entries_unless_an_exception_ends_the_program(name, added):
    write([[1]], name=name), write([[1]], name=f"{name}-local")
    ended = subprocess.run([sys.executable, "-c", UNCLOSED, name], capture_output=True, text=True)
    assert ended.stderr.count("Traceback") == ended.returncode == (name == "fails")
    assert (read(name), read(f"{name}-local")) == ([[1], *added], [[1], *added[:1]])
    assert len(os.listdir()) == 4


def test_a_writer_harms_no_other_file_or_writer():
    write([[1]])
    Path("notes.bin").write_text("more than eight bytes")
    for arguments, error, message in [
        (("x.idx", "x.bin", "int32"), ValueError, "holds int64"),
        (("new.idx", "notes.bin", "int64"), ArchiveError, "notes.bin holds data"),
        (("x.idx", "notes.bin", "int64"), ArchiveError, "notes.bin holds data"),
        (("notes.bin", "x.bin", "int64"), ArchiveError, "not a Torchnet index"),
        (("new.idx", "new.bin", "complex64"), ValueError, "the types are"),
        (("new.idx", "new.bin"), TypeError, "needs a `dtype`"),
    ]:
        with pytest.raises(error, match=message):
            tnl.IndexedDatasetWriter(*arguments, append=True)
    with tnl.IndexedDatasetWriter("x.idx", append=True) as writer:
        writer.add([2])
        with pytest.raises(BlockingIOError, match="another writer"):
            tnl.IndexedDatasetWriter("x.idx", append=True)
        assert (len(writer), read()) == (2, [[1]])
    with pytest.raises(ValueError, match="closed"):
        writer.add([3])
    assert read() == [[1], [2]]
    assert Path("notes.bin").read_text() == "more than eight bytes"
    assert sorted(os.listdir()) == ["notes.bin", "x.bin", "x.idx"]


GOOD = [1, 4, 4, 3, 4, 0, 2, 3, 4, 0, 6, 8, 12, 2, 3, 2, 4]


def test_a_file_that_is_cut_short_is_named():
    Path("x.bin").write_bytes(bytes(48))
    for length in range(len(index_bytes(*GOOD))):
        Path("x.idx").write_bytes(index_bytes(*GOOD)[:length])
        with pytest.raises(ArchiveError, match=r"x\.idx"):
            tnl.IndexedDatasetReader("x.idx")
    Path("x.idx").write_bytes(index_bytes(*GOOD))
    Path("x.bin").write_bytes(bytes(47))
    with pytest.raises(ArchiveError, match=r"x\.bin is cut short"):
        tnl.IndexedDatasetReader("x.idx")


WORDS = st.integers(-2, 13) | st.sampled_from([2**60, 2**62, 2**63 - 1, -(2**63), 2**32, 100])
UNIFORM = [1, 4, 4, 3, 6, 0, 2, 4, 6, 0, 4, 8, 12, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("checked_on_opening", [True, False])
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([GOOD, UNIFORM]), st.dictionaries(st.integers(0, 16), WORDS, min_size=1, max_size=3))
@example(GOOD, {3: 2**60})
def test_a_damaged_index_is_named_or_stays_inside_its_data(checked_on_opening, monkeypatch, words, damage):
    monkeypatch.setattr(index_module, "_BLOCK", 100 if checked_on_opening else 2)
    Path("x.idx").unlink(missing_ok=True)
    Path("x.idx").write_bytes(index_bytes(*(damage.get(k, word) for k, word in enumerate(words))))
    Path("x.bin").write_bytes(np.arange(12, dtype="<i4").tobytes())
    reader = None
    try:
        reader = tnl.IndexedDatasetReader("x.idx")
        entries = [reader[[i]][0] for i in range(len(reader))]
    except ArchiveError as error:
        assert "x.idx" in str(error)
        assert reader is None or not checked_on_opening
    else:
        data = b"".join(entry.numpy().tobytes() for entry in entries)
        assert Path("x.bin").read_bytes().startswith(data)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=100), st.integers(0, 48))
def test_any_bytes_after_a_good_beginning_get_an_error(noise, kept):
    Path("x.idx").write_bytes(index_bytes(*GOOD)[:kept] + noise)
    Path("x.bin").write_bytes(bytes(48))
    with pytest.raises(ArchiveError, match=r"x\.idx"):
        tnl.IndexedDatasetReader("x.idx")


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 90), st.sampled_from(list(b'0-9"[]{},:e\xff')))
def test_a_damaged_record_is_named_or_read(position, byte):
    for file in Path().glob("x.*"):
        file.unlink()
    write([{"a": torch.ones(2, 2), "b": (b"xy", 1)}], "record")
    data = bytearray(Path("x.bin").read_bytes())
    data[position] = byte
    Path("x.bin").write_bytes(data)
    try:
        assert tnl.IndexedDatasetReader("x.idx")[0] is not None
    except ArchiveError as error:
        assert "x.bin" in str(error)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("extra", [torch.ones(3), torch.ones(1, 3)])
def test_many_ragged_entries_are_read_as_each_is_alone(dtype, extra):
    entries = [torch.randint(100, (length % 7,)).to(dtype) for length in range(40)] + [extra.to(dtype)]
    with tnl.IndexedDatasetWriter("x.idx", dtype=dtype) as writer:
        for entry in entries:
            writer.add(entry)
    reader = tnl.IndexedDatasetReader("x.idx")
    for order in ([*torch.randperm(41).tolist(), 5, 5], [0, 7] * 10):
        for _ in range(2):  # The second round shows that the edits reached nothing else.
            for number, found in zip(order, reader.__getitems__(order), strict=True):
                assert found.dtype == dtype and torch.equal(found, entries[number])
                found.zero_()


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(5, 18), WORDS, min_size=1, max_size=2))
def test_reading_many_entries_finds_the_damage_that_reading_each_does(monkeypatch, damage):
    def outcome(read):
        try:
            reader = tnl.IndexedDatasetReader("x.idx")
            return [entry.tolist() for entry in read(reader, [0, 1, 2, 3] * 4)]
        except ArchiveError as error:
            return str(error)

    monkeypatch.setattr(index_module, "_BLOCK", 2)
    words = [1, 4, 4, 4, 4, 0, 1, 2, 3, 4, 0, 1, 3, 7, 12, 1, 2, 4, 5]
    Path("x.idx").unlink(missing_ok=True)
    Path("x.idx").write_bytes(index_bytes(*(damage.get(k, word) for k, word in enumerate(words))))
    Path("x.bin").write_bytes(np.arange(12, dtype="<i4").tobytes())
    alone = outcome(lambda reader, numbers: [reader[number] for number in numbers])
    assert outcome(tnl.IndexedDatasetReader.__getitems__) == alone


def test_a_record_refuses_masked_entries(tmp_path):
    with tnl.IndexedDatasetWriter(tmp_path / "a.idx", dtype="record") as writer:
        with pytest.raises(ValueError, match="masked entries"):
            writer.add({"level": np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=-9999)})
        writer.add({"level": np.ma.array([1, 2, 3])})
    assert [each["level"].tolist() for each in tnl.IndexedDatasetReader(tmp_path / "a.idx")] == [[1, 2, 3]]
