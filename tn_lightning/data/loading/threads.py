"""Load ahead in threads."""

import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from .pool import GRACE_SECONDS, timed_out

R = TypeVar("R")


def prefetch_in_threads(
    start: Callable[[int], Callable[[int], R]],
    tasks: Sequence[int],
    *,
    num_workers: int,
    ordered: bool,
    ahead: int,
    timeout: float | None,
    describe: Callable[[int], str],
) -> Generator[R, None, None]:
    """Yield a result for each task, as `Workers.run` does, from threads.

    Each thread calls `start(worker_id)` for its loading function, and none loads before all have one. A
    thread cannot be killed: one that is stuck in a call ends when the call returns.
    """
    if len(tasks) == 0:
        return
    pool = ThreadPoolExecutor(num_workers, "tn-lightning-loader")
    own, all_there = threading.local(), threading.Barrier(num_workers)
    pending: dict[Future, int | None] = {}  # In the order submitted, each with its task.
    remaining = iter(tasks)

    def set_up(worker_id: int) -> None:
        all_there.wait()  # So that no thread takes two of these.
        own.load = start(worker_id)

    def submit(count: int) -> None:
        for task in itertools.islice(remaining, count):
            pending[pool.submit(lambda task: own.load(task), task)] = task

    def receive() -> R:
        done = wait(list(pending)[: 1 if ordered else None], timeout, FIRST_COMPLETED).done
        if not done:
            busy = [task for future, task in pending.items() if future.running() and task is not None]
            raise timed_out(timeout, list(map(describe, busy)))
        first = next(future for future in pending if future in done)
        del pending[first]
        return first.result()

    try:
        for worker_id in range(num_workers):
            pending[pool.submit(set_up, worker_id)] = None
        while pending:
            receive()
        submit(ahead * num_workers)
        for _ in range(len(tasks) - 1):
            result = receive()
            submit(1)
            yield result
        last = receive()
    finally:
        all_there.abort()
        stuck = wait([future for future in pending if not future.cancel()], 2 * GRACE_SECONDS).not_done
        pool.shutdown(wait=not stuck)
    yield last
