"""Load ahead in worker processes."""

from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

import torch

from .pool import Pool, pinned

K = TypeVar("K")
R = TypeVar("R")


class Workers(Generic[K, R]):
    """Runs passes of numbered tasks in worker processes. The caller's global random state is not touched.

    Args:
        start: Returns the function that loads a task, given a pass's key. Each worker calls it once per
            pass. It may be a closure.
        num_workers: Processes to start. With 0, each task is loaded by the caller when it is asked for.
        persistent: Keep the processes from pass to pass, until `close` or an error.
        pin_memory: Put the results' tensors into pinned memory, if there is a CUDA device.
        ordered: Keep the order of the tasks, rather than yield the first result that is ready.
        ahead: Tasks that each worker may be ahead of the caller.
        timeout: Seconds to wait for one result before raising TimeoutError.
        start_method: `"fork"`, `"spawn"` or `"forkserver"`; by default, that of `multiprocessing`.
    """

    def __init__(
        self,
        start: Callable[[K], Callable[[int], R]],
        num_workers: int,
        *,
        persistent: bool = False,
        pin_memory: bool = False,
        ordered: bool = True,
        ahead: int = 2,
        timeout: float | None = None,
        start_method: str | None = None,
    ) -> None:
        self.start, self.num_workers, self.persistent = start, num_workers, persistent
        self.pin_memory = pin_memory and torch.cuda.is_available()
        self._options = {
            "in_order": ordered,
            "prefetch_factor": ahead,
            "timeout": timeout or 0,
            "persistent_workers": persistent,
            "pin_memory": self.pin_memory,
        }
        self._start_method = start_method
        self._idle: Pool | None = None

    def run(
        self,
        key: K,
        tasks: Sequence[int],
        *,
        seed: int | None = None,
        describe: Callable[[int], str] = "step {}".format,
    ) -> Generator[R, None, None]:
        """Yield the result of each task.

        The pass ends as the last result is yielded, when the generator is closed, or when anything is raised.
        Ordered tasks go to the workers in turn.

        Args:
            key: What `start` is called with. It is pickled with each task.
            tasks: The tasks' numbers.
            seed: The workers' seeds follow from it, and so do new states for users' own generators.
            describe: Names a task in the error for a timeout or a dead worker.
        """
        if len(tasks) == 0:
            return
        if self.num_workers == 0:
            load = self.start(key)
            for task in tasks:
                yield pinned(load(task)) if self.pin_memory else load(task)
            return
        pool = self._idle or Pool(self.start, self.num_workers, self._start_method, **self._options)
        self._idle, keep = None, False
        try:
            pool.begin(key, tasks, seed)
            for _ in range(len(tasks) - 1):
                yield pool.receive(describe)
            last = pool.receive(describe)
            keep = self.persistent
        except GeneratorExit:
            keep = self.persistent
            raise
        finally:
            if keep and self._idle is None:
                self._idle = pool
            else:
                pool.stop()
        yield last

    def close(self) -> None:
        """End the processes that are kept between passes."""
        if self._idle is not None:
            self._idle.stop()
            self._idle = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_idle": None}


def prefetch(
    load: Callable[[int], R],
    tasks: Sequence[int],
    *,
    num_workers: int,
    seed: int | None = None,
    describe: Callable[[int], str] = "step {}".format,
    start_method: str | None = None,
) -> Generator[R, None, None]:
    """Yield `load(task)` for each task, from `Workers` that serve this one pass."""
    workers: Workers[None, R] = Workers(lambda _: load, num_workers, start_method=start_method)
    return workers.run(None, tasks, seed=seed, describe=describe)
