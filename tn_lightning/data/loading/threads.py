"""Load ahead in threads."""

import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from .workers import GRACE_SECONDS, timed_out

T = TypeVar("T")
R = TypeVar("R")


def prefetch_in_threads(
    start: Callable[[int], Callable[[T], R]],
    tasks: Sequence[T],
    *,
    num_workers: int,
    ordered: bool,
    ahead: int,
    timeout: float | None,
    describe: Callable[[T], str],
) -> Generator[R, None, None]:
    """Yield a result for each task, as `prefetch` does, from threads.

    Each thread calls `start(worker_id)` for its loading function, and none loads before all have one. A
    thread cannot be killed: one that is stuck in a call ends when the call returns, and holds up neither the
    caller nor the interpreter's exit.
    """
    if len(tasks) == 0:
        return
    todo: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    done: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    stopping = threading.Event()
    started = threading.Barrier(num_workers)
    busy_with: dict[int, T] = {}

    def work(worker_id: int) -> None:
        position: int | None = -1
        try:
            load = start(worker_id)
            started.wait()
            while (position := todo.get()) is not None and not stopping.is_set():
                busy_with[worker_id] = tasks[position]
                result = load(tasks[position])
                del busy_with[worker_id]
                done.put((position, result, None))
        except BaseException as error:
            done.put((position or 0, None, error))

    threads = [
        threading.Thread(target=work, args=(number,), name=f"tn-lightning-loader-{number}", daemon=True)
        for number in range(num_workers)
    ]
    positions = iter(range(len(tasks)))
    early: dict[int, tuple[Any, BaseException | None]] = {}

    def receive(wanted: int) -> Any:
        while wanted not in early:
            try:
                position, result, error = done.get(timeout=timeout)
            except queue.Empty:
                raise timed_out(timeout, [describe(task) for task in list(busy_with.values())]) from None
            early[position if ordered and position >= 0 else wanted] = result, error
        result, error = early.pop(wanted)
        if error is not None:
            raise error
        if (position := next(positions, -1)) >= 0:
            todo.put(position)
        return result

    def stop() -> None:
        stopping.set()
        started.abort()
        for _ in threads:
            todo.put(None)
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0.0, deadline - time.monotonic()))

    try:
        for position in itertools.islice(positions, ahead * num_workers):
            todo.put(position)
        for thread in threads:
            thread.start()
        for wanted in range(len(tasks) - 1):
            yield receive(wanted)
        last = receive(len(tasks) - 1)
    finally:
        if not sys.is_finalizing():  # By then the threads are frozen, perhaps holding a lock.
            stop()
    yield last
