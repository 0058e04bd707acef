"""Time the data layer beside torch's DataLoader: `python -m benchmarks.data [TABLE ...]`.

The tables are `memory`, `interfaces`, `archive`, `python`, `workers`, `waiting`, `short` and `sizes`.
Fashion-MNIST is read from the folder that Debian's dataset-fashion-mnist installs, or that FASHION_MNIST
names.
"""

import functools
import gzip
import os
import random
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

import tn_lightning as tnl
from benchmarks.harness import duration, machine, race, table

Rows = Iterator[list[str]]


@functools.cache
def fashion_mnist() -> tuple[Tensor, Tensor]:
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())[header:]), dtype=torch.uint8)
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    return images.view(-1, 784), labels.long()


def epoch(loader: Iterable[Any], step: Callable[[Any], object] = lambda _: None) -> Callable[[], None]:
    def run() -> None:
        for batch in loader:
            step(batch)

    return run


def ours(dataset: Any, batch_size: int, num_workers: int = 0) -> Iterable[Any]:
    return tnl.DataModule(
        train=dataset, batch_size=batch_size, num_workers=num_workers, seed=0
    ).train_dataloader()


def compare(label: str, contenders: dict[str, Callable[[], object]], rounds: int = 5) -> list[str]:
    """Give our time, then each peer's with its ratio to ours."""
    own, *peers = race(contenders, rounds=rounds).values()
    return [label, duration(own), *(f"{duration(peer)} ({peer / own:.2f}×)" for peer in peers)]


def in_memory(
    label: str, x: Tensor, y: Tensor, batch_size: int, convert: Callable[[Tensor], Tensor]
) -> list[str]:
    parts = tnl.TensorDataset({"input": x, "target": y}).shuffle(seed=0).split({"train": 0.9, "val": 0.1})
    train = parts["train"].transform(convert, "input", batched=True)
    # The peers get their part as plain tensors, and convert whole batches too.
    x, y = parts["train"][:].values()
    tensors = torch_data.TensorDataset(x, y)
    sampler = torch_data.BatchSampler(torch_data.RandomSampler(tensors), batch_size, drop_last=False)

    def bare() -> None:
        for indices in torch.randperm(len(x)).split(batch_size):
            convert(x.index_select(0, indices)), y.index_select(0, indices)

    plain = torch_data.DataLoader(tensors, batch_size, shuffle=True)
    sampled = torch_data.DataLoader(tensors, None, sampler=sampler)
    peers = {
        str(k): epoch(loader, lambda batch: convert(batch[0])) for k, loader in enumerate((plain, sampled))
    }
    return compare(label, {"ours": epoch(ours(train, batch_size)), **peers, "bare": bare})


def memory() -> Rows:
    yield [
        "Shuffle, split, batched transform",
        "Ours",
        "DataLoader",
        "With a BatchSampler",
        "Bare `index_select`",
    ]
    x, y = fashion_mnist()
    yield in_memory("Fashion-MNIST as bytes, `x / 256`, batch 128", x, y, 128, lambda x: x / 256)
    yield in_memory("As floats, `x.div_(256)`, batch 128", x.float(), y, 128, lambda x: x.div_(256))
    yield in_memory("As bytes, batch 16, 10,000 samples", x[:10_000], y[:10_000], 16, lambda x: x / 256)
    yield in_memory("As bytes, batch 1,024", x, y, 1024, lambda x: x / 256)
    yield in_memory("60,000 rows of 20 floats, batch 256", torch.rand(60_000, 20), y, 256, torch.neg)
    images = torch.randint(256, (1000, 3, 224, 224), dtype=torch.uint8)
    yield in_memory("1,000 images of 3 x 224 x 224 bytes, batch 64", images, y[:1000], 64, lambda x: x)


def interfaces() -> Rows:
    yield ["Fashion-MNIST, `x / 256`, batch 128", "Ours", "DataLoader"]
    x, y = fashion_mnist()
    source = tnl.TensorDataset((x, y)).shuffle()
    by_batch, by_sample = (
        source.transform(lambda x: x / 256, 0, batched=batched) for batched in (True, False)
    )
    plain = torch_data.DataLoader(torch_data.TensorDataset(x, y), 128, shuffle=True)
    peer = epoch(plain, lambda batch: batch[0] / 256)
    yield compare(
        "DatasetIterator", {"ours": epoch(tnl.DatasetIterator(by_batch.batch(128))), "peer": peer}, 3
    )
    yield compare(
        "A DataLoader over our stack", {"ours": epoch(torch_data.DataLoader(by_batch, 128)), "peer": peer}, 3
    )
    peer = epoch(torch_data.DataLoader(PerSample(lambda i: (x[i] / 256, y[i]), len(x)), 128, shuffle=True))
    yield compare("DataModule, transform per sample", {"ours": epoch(ours(by_sample, 128)), "peer": peer}, 3)


def archive() -> Rows:
    yield ["One shuffled epoch, batch 128", "Archive", "The same in memory"]
    x, y = fashion_mnist()
    lengths = np.random.default_rng(0).integers(5, 100, 20_000)
    ragged = [torch.arange(length) for length in lengths]
    for label, fields in {
        "Fashion-MNIST": {"input": x, "target": y},
        "200,000 rows of 8 floats": {"input": torch.rand(200_000, 8)},
        "20,000 ragged sentences, padded": {"input": ragged},
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, rows in fields.items():
                with tnl.IndexedDatasetWriter(f"{folder}/{name}.idx", dtype=rows[0].dtype) as writer:
                    for row in rows:
                        writer.add(row)
            stored: Any = tnl.IndexedDataset(list(fields), folder)
            if fields["input"] is ragged:
                sources = (stored, tnl.TableDataset({"input": row} for row in ragged))
                stored, held = (source.shuffle().batch(128, merge=tnl.transforms.pad()) for source in sources)
            else:
                held = tnl.TensorDataset(fields)
            yield compare(label, {"archive": epoch(ours(stored, 128)), "memory": epoch(ours(held, 128))})


class PerSample(torch_data.Dataset):
    def __init__(self, load: Callable[[int], Any], size: int) -> None:
        self.load, self.size = load, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def sources() -> dict[str, Callable[[int], Any]]:
    x, y = fashion_mnist()
    arrays, labels, rows = x.numpy(), y.tolist(), x[:10_000].unbind()

    def augment(index: int) -> Any:
        image = x[index].view(28, 28) / 256
        return image.flip(1) if torch.rand(()) < 0.5 else image, labels[index]

    def busy(index: int) -> Any:
        end = time.perf_counter() + 100e-6
        while time.perf_counter() < end:
            pass
        return rows[index], labels[index]

    return {
        "100 µs of work": busy,
        "A ready tensor and an int": lambda i: (rows[i], labels[i]),
        "Tensor rows, scaled": lambda i: {"input": x[i] / 256, "target": y[i]},
        "NumPy rows": lambda i: (arrays[i], labels[i]),
        "A random flip (torch)": augment,
        "Noise (NumPy and `random`)": lambda i: (arrays[i] + np.random.rand() * random.random(), labels[i]),
    }


def against_loader(
    label: str, source: PerSample, batch_size: int, workers: int, rounds: int = 5
) -> list[str]:
    peer = torch_data.DataLoader(source, batch_size, shuffle=True, num_workers=workers)
    return compare(label, {"ours": epoch(ours(source, batch_size, workers)), "peer": epoch(peer)}, rounds)


def python() -> Rows:
    yield ["A torch dataset read sample by sample", "Ours", "DataLoader"]
    for label, load in sources().items():
        for batch_size, size in ((128, 10_000), (8, 4000), (1, 1000)):
            yield against_loader(f"{label}, batch {batch_size}", PerSample(load, size), batch_size, 0)
    sentences = [torch.arange(length) for length in np.random.default_rng(0).integers(5, 100, 10_000)]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    padded = tnl.ShuffleDataset(sentences).batch(128, merge=tnl.transforms.pad())
    peer = torch_data.DataLoader(sentences, 128, shuffle=True, collate_fn=pad)  # type: ignore[arg-type]
    yield compare(
        "A list of sentences, padded, batch 128", {"ours": epoch(ours(padded, 128)), "peer": epoch(peer)}
    )


def workers() -> Rows:
    yield ["The same with 2 worker processes", "Ours", "DataLoader"]
    loads = sources()
    for label in ("Tensor rows, scaled", "A random flip (torch)"):
        yield against_loader(f"{label}, batch 128", PerSample(loads[label], 20_000), 128, 2, 3)
    for side, size in ((64, 6400), (224, 1280)):
        images = PerSample(lambda i, side=side: (torch.full((3, side, side), i / 2), i), size)  # type: ignore[misc]
        yield against_loader(f"Images of 3 x {side} x {side} floats, batch 32", images, 32, 2, 3)


def hiding(network: torch.nn.Module, size: int, batch_size: int) -> Rows:
    x, y = fashion_mnist()
    optimizer = torch.optim.Adam(network.parameters())

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(batch[0] / 256), batch[1]).backward()
        optimizer.step()

    def load(index: int) -> Any:
        time.sleep(0.001)
        return x[index], y[index]

    slow = PerSample(load, size)
    batches = tnl.BatchDataset(slow, batch_size)
    loaders = {
        "Ready batches": list(tnl.TensorDataset((x[:size], y[:size])).batch(batch_size)),
        "DataModule": ours(slow, batch_size, 6),
        "ParallelDatasetIterator, processes": tnl.ParallelDatasetIterator(batches, 6),
        "ParallelDatasetIterator, threads": tnl.ParallelDatasetIterator(batches, 6, backend="thread"),
        "DataLoader": torch_data.DataLoader(slow, batch_size, shuffle=True, num_workers=6),
    }
    times = race({name: epoch(loader, step) for name, loader in loaders.items()}, rounds=3)
    for name, seconds in times.items():
        hidden = 1 - (seconds - times["Ready batches"]) / (size * 0.001)
        yield [name, duration(seconds), "" if name == "Ready batches" else f"{hidden:.0%}"]


def waiting() -> Rows:
    yield ["Convolutional network, 100 steps of 64; 6.4 s of waiting; 6 workers", "Epoch", "Wait hidden"]
    nn = torch.nn
    layers = [nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    yield from hiding(nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(9216, 10)), 6400, 64)


def short() -> Rows:
    yield ["3 million weights, 128 steps of 16; 2 s of waiting; 6 workers", "Epoch", "Wait hidden"]
    nn = torch.nn
    yield from hiding(nn.Sequential(nn.Linear(784, 4096), nn.ReLU(), nn.Linear(4096, 10)), 2048, 16)


def sizes() -> Rows:
    yield ["10 million samples", "Time", "Bytes kept per sample"]
    size = 10**7
    with tempfile.TemporaryDirectory() as folder:
        with tnl.IndexedDatasetWriter(f"{folder}/label.idx", dtype="uint8") as writer:
            writer.add_rows((np.arange(size) % 100 % 7).astype(np.uint8)[:, None])
        source = tnl.IndexedDataset("label", folder)
        work: dict[str, Callable[[], object]] = {
            "Open an archive": lambda: tnl.IndexedDataset("label", folder),
            "Open it and read a first batch": lambda: tnl.IndexedDataset("label", folder)[:128],
            "`shuffle`": source.shuffle,
            "`split`": lambda: source.split({"train": 0.9, "val": 0.1}),
            "`filter`, batched": lambda: source.filter(lambda y: y[:, 0] < 9, "label", batched=True),
            "`balance`": lambda: source.balance("label"),
        }
        for label, build in work.items():
            seconds = race({label: build}, rounds=1)[label]
            tracemalloc.start()
            built = build()
            kept, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            del built
            yield [label, duration(seconds), f"{kept / size:.1f}"]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    tables = {
        rows.__name__: rows for rows in (memory, interfaces, archive, python, workers, waiting, short, sizes)
    }
    print(machine(), end="\n\n")
    for name in sys.argv[1:] or tables:
        rows = tables[name]()
        table(next(rows), rows)
