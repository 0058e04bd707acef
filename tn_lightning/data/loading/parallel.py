"""Walk a dataset with worker processes or threads."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal

from torch.utils.data import get_worker_info

from ..._internal.rng import default_seed, derive_seed, seeded
from ..dataset import Dataset, as_dataset
from ..indices import check_count
from ..wrappers.batch import Perm
from .iterator import DatasetIterator
from .threads import prefetch_in_threads
from .workers import Workers

# A recorded `exec`: the worker that it is for (None for all), the method's name, and its arguments.
Call = tuple[int | None, str, tuple, dict[str, Any]]

_building = threading.Lock()  # Threads share the global generators, so they build their datasets in turn.


class ParallelDatasetIterator(DatasetIterator):
    """Yields a dataset's samples, loaded ahead by workers; each `for` loop over it is one pass.

    Workers start with a pass and end with it, however it ends. In processes, randomness follows from the
    seed, the pass and the position in it, whatever their number. Threads share the global generators with the
    caller, so their draws are fresh but cannot be repeated.

    Args:
        dataset: Any map-style dataset. Batch it first: each sample is sent by itself.
        num_workers: How many processes or threads. With 0, samples are loaded by the caller.
        closure: In place of `dataset`, builds one in each worker from the worker's number. All must hold
            the same samples; the global generators are seeded alike in every worker while it runs.
        init: Called with the worker's number when it starts, before `closure`.
        ordered: Keep the dataset's order, rather than yield the first sample that is ready.
        backend: `"process"`, or `"thread"` for I/O and for decoders that release the GIL.
        perm: The order of a pass: indices, or a function of the index, or of the index and the size.
        filter: Skips the samples for which it is false. The iterator then has no length.
        transform: A function of each sample, applied in the worker, before `filter`.
        prefetch: Samples that each worker may be ahead of the caller.
        timeout: Seconds to wait for one sample before raising TimeoutError.
        seed: By default, each pass draws one from torch's global generator.
        start_method: For processes, `"fork"`, `"spawn"` or `"forkserver"`.

    Example:
        >>> squares = tnl.ListDataset(range(6), lambda n: n * n).batch(3)
        >>> list(tnl.ParallelDatasetIterator(squares, num_workers=2, ordered=True, backend="thread"))
        [tensor([0, 1, 4]), tensor([ 9, 16, 25])]
    """

    def __init__(
        self,
        dataset: Any = None,
        num_workers: int = 2,
        *,
        closure: Callable[[int], Any] | None = None,
        init: Callable[[int], object] | None = None,
        ordered: bool = False,
        backend: Literal["process", "thread"] = "process",
        perm: Perm | None = None,
        filter: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        timeout: float | None = None,
        seed: int | None = None,
        start_method: str | None = None,
    ) -> None:
        name = type(self).__name__
        if (dataset is None) == (closure is None):
            raise TypeError(f"{name}: give either a `dataset` or a `closure` that builds one.")
        if backend not in ("process", "thread"):
            raise ValueError(f'{name}: `backend` must be "process" or "thread"; got {backend!r}.')
        if backend == "thread" and (seed is not None or start_method is not None):
            raise ValueError(f'{name}: `seed` and `start_method` have no effect on threads; use "process".')
        if timeout is not None and not timeout > 0:
            raise ValueError(f"{name}: `timeout` must be a positive number of seconds; got {timeout}.")
        if dataset is not None:
            self.dataset = as_dataset(dataset)
        self._configure(perm, filter, transform, seed)
        self.num_workers = check_count(name, "num_workers", num_workers)
        self.prefetch = check_count(name, "prefetch", prefetch, least=1)
        self.closure, self.init, self.ordered, self.backend = closure, init, ordered, backend
        self.timeout, self.start_method = timeout, start_method
        self._build_seed = derive_seed(default_seed() if seed is None else seed, "closure")
        self._calls: list[Call] = []
        self._known_size: int | None = None

    @property
    def batched(self) -> bool:
        """Whether each item is a batch. Those from a `closure` are taken to be."""
        return self.closure is not None or self.dataset.batched

    def __iter__(self) -> Iterator[Any]:
        seed, number = self._next_pass(seeded=self.backend == "process" or callable(self.perm))
        return self._iterate(seed, number, repeatable=self.ordered)

    def _iterate(self, seed: int, number: int, repeatable: bool) -> Iterator[Any]:
        size = self._size()
        order = self._order(size, seed, number)

        def start(worker_id: int) -> Callable[[int], tuple]:
            dataset, _ = self._build(worker_id, self._calls)
            if len(dataset) != size:
                raise ValueError(
                    f"{type(self).__name__}: worker {worker_id} has {len(dataset)} samples and worker 0 has "
                    f"{size}. Every worker needs the whole dataset; the iterator shares out the indices."
                )
            return self._loader(dataset, order, None if self.backend == "thread" else seed, number)

        def describe(position: int) -> str:
            return f"index {order[position]}"

        tasks, workers_seed = range(len(order)), derive_seed(seed, number, "workers")
        return _unwrap(self._run(start, tasks, self.num_workers, repeatable, describe, workers_seed))

    def exec(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every worker's dataset, from the next pass on.

        A `dataset` is shared, so the method runs once. Datasets from a `closure` are built anew for each
        pass, and all calls so far are made on them again.

        Returns:
            Each worker's result.
        """
        if self.closure is None:
            return [super().exec(name, *args, **kwargs)] * max(1, self.num_workers)
        return self._record((None, name, args, kwargs), self.num_workers)

    def exec_single(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method on one worker's dataset, as in `exec_single("size")`, and return its result."""
        if self.closure is None:
            return super().exec(name, *args, **kwargs)
        return self._record((0, name, args, kwargs), min(1, self.num_workers))[0]

    def _size(self) -> int:
        if self.closure is None:
            return len(self.dataset)
        if self._known_size is None:
            self._known_size = self._ask(self._calls, min(1, self.num_workers))[0][0]
        return self._known_size

    def _record(self, call: Call, num_workers: int) -> list[Any]:
        answers = self._ask([*self._calls, call], num_workers)
        self._calls = [*self._calls, call]
        self._known_size = answers[0][0]
        return [result for _, result in answers]

    def _ask(self, calls: Sequence[Call], num_workers: int) -> list[tuple[int, Any]]:
        """Return the size and the last call's result from each of that many workers."""

        def answer(worker_id: int) -> tuple[int, Any]:
            dataset, result = self._build(worker_id, calls)
            return len(dataset), None if isinstance(result, Dataset) else result

        describe = "the dataset of worker {}".format
        return list(self._run(lambda _: answer, range(max(1, num_workers)), num_workers, True, describe))

    def _build(self, worker_id: int, calls: Sequence[Call]) -> tuple[Dataset, Any]:
        """Set a worker up, and return its dataset and the last call's result."""
        if self.init is not None:
            self.init(worker_id)
        if self.closure is None:
            return self.dataset, None
        result = None
        with _building, seeded(self._build_seed):
            dataset = as_dataset(self.closure(worker_id))
            for target, name, args, kwargs in calls:
                if target in (None, worker_id):
                    result = dataset.exec(name, *args, **kwargs)
        return dataset, result

    def _run(
        self,
        start: Callable[[int], Callable[[int], Any]],
        tasks: range,
        num_workers: int,
        ordered: bool,
        describe: Callable[[int], str],
        seed: int | None = None,
    ) -> Generator[Any, None, None]:
        options: dict[str, Any] = {"ordered": ordered, "ahead": self.prefetch, "timeout": self.timeout}
        if self.backend == "thread" and num_workers:
            return prefetch_in_threads(start, tasks, num_workers=num_workers, describe=describe, **options)

        def start_here(_: None) -> Callable[[int], Any]:
            worker = get_worker_info()
            return start(worker.id if worker and num_workers else 0)

        workers = Workers(start_here, num_workers, start_method=self.start_method, **options)
        return workers.run(None, tasks, seed=seed, describe=describe)


def _unwrap(results: Generator[tuple, None, None]) -> Generator[Any, None, None]:
    try:
        for result in results:
            yield from result
    finally:
        results.close()
