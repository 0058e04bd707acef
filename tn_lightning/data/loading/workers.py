"""Load ahead in worker processes, on torch's DataLoader."""

import contextlib
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..._internal.pickling import Parcel

T = TypeVar("T")
R = TypeVar("R")

# How long a worker may go on with its task once its result is no longer wanted.
GRACE_SECONDS = 0.5


def prefetch(
    load: Callable[[T], R],
    tasks: Sequence[T],
    *,
    num_workers: int,
    ordered: bool = True,
    ahead: int = 2,
    timeout: float | None = None,
    start_method: str | None = None,
    describe: Callable[[T], str] = "step {}".format,
) -> Generator[R, None, None]:
    """Yield `load(task)` for each task. The caller's global random state is not touched.

    No worker is left once the last result is yielded, the generator is closed, or anything is raised.

    Args:
        load: Any function, closures included.
        tasks: A sequence, which may be lazy; each worker looks its tasks up itself.
        num_workers: Processes to start. With 0, each task is loaded here when it is asked for.
        ordered: Keep the order of the tasks, rather than yield the first result that is ready.
        ahead: Tasks that each worker may be ahead of the caller.
        timeout: Seconds to wait for one result before raising TimeoutError.
        start_method: `"fork"`, `"spawn"` or `"forkserver"`; by default, that of `multiprocessing`.
        describe: Names a task in the error for a timeout or a dead worker.
    """
    if num_workers == 0 or len(tasks) == 0:
        for position in range(len(tasks)):
            yield load(tasks[position])
        return
    job, owner = _Job(load, tasks, num_workers), os.getpid()
    with warnings.catch_warnings():
        # Workers that wait for a disk or a network are rightly more than the cores.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            job,
            batch_size=None,
            collate_fn=_as_is,
            num_workers=num_workers,
            prefetch_factor=ahead,
            in_order=ordered,
            timeout=timeout or 0,
            multiprocessing_context=start_method,
            generator=torch.Generator(),
        )
        results = iter(loader)
    try:
        for _ in range(len(tasks) - 1):
            yield _receive(results, job, timeout, describe)
        last = _receive(results, job, timeout, describe)
    finally:
        # A worker forked later may collect its copy of this generator. At exit, multiprocessing has ended
        # the workers already, and starting a thread would hang.
        if os.getpid() == owner and not sys.is_finalizing():
            _stop(results)
    yield last


class _Job(torch.utils.data.Dataset):
    """The tasks as a dataset. It is pickled only for workers that are not forked."""

    def __init__(self, load: Callable[[Any], Any], tasks: Sequence[Any], num_workers: int) -> None:
        self.load, self.tasks = load, tasks
        self.busy_with = torch.full((num_workers,), -1, device="cpu").share_memory_()
        self._parcel: Parcel | None = None

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, position: int) -> Parcel:
        worker = get_worker_info()
        assert worker is not None
        busy_with = self.busy_with.numpy()
        busy_with[worker.id] = position
        try:
            if self._parcel is not None:
                (self.load, self.tasks), self._parcel = self._parcel.open(), None
            # Pickling here makes a failure an error; the queue's own thread would drop the result and hang.
            return Parcel(self.load(self.tasks[position]))
        except Exception as error:
            if isinstance(error, StopIteration) or not _importable(type(error)):
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            raise
        finally:
            busy_with[worker.id] = -1

    def __getstate__(self) -> dict[str, Any]:
        self._parcel = self._parcel or Parcel((self.load, self.tasks))
        return {"busy_with": self.busy_with, "_parcel": self._parcel}


def _importable(kind: type) -> bool:
    try:
        return bool(pickle.dumps(kind))
    except (pickle.PicklingError, AttributeError):
        return False


def _as_is(parcel: Any) -> Any:
    return parcel


def _receive(results: Any, job: _Job, timeout: float | None, describe: Callable[[Any], str]) -> Any:
    try:
        return next(results).open()
    except RuntimeError as error:
        if not str(error).startswith("DataLoader "):
            raise
        busy = [describe(job.tasks[position]) for position in job.busy_with.tolist() if position >= 0]
        if "timed out" in str(error):
            raise timed_out(timeout, busy) from None
        raise RuntimeError(f"A worker process died. {str(error).strip()}{_being_loaded(busy)}") from error


def timed_out(timeout: float | None, busy: list[str]) -> TimeoutError:
    """Give the error for a result that has not come, naming the tasks that the workers are busy with."""
    return TimeoutError(
        f"Loading timed out: no worker gave a result in {timeout} seconds.{_being_loaded(busy)}"
    )


def _being_loaded(busy: list[str]) -> str:
    return f" Being loaded: {', '.join(busy)}." if busy else ""


def _stop(results: Any) -> None:
    """End a DataLoader's workers now. It has no public way, and would wait 5 seconds for each busy one."""
    workers = results._workers

    def terminate() -> None:
        for worker in workers:
            worker.terminate()

    timer = threading.Timer(GRACE_SECONDS, terminate)
    timer.daemon = True
    try:
        timer.start()
        with contextlib.suppress(RuntimeError):  # torch reports a worker that a signal has ended, even here.
            results._shutdown_workers()
    finally:
        timer.cancel()
        for worker in workers:
            worker.kill()
            worker.join()
        if timer.is_alive():
            timer.join()
