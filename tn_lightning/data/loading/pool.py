"""A DataLoader's processes as a pool that runs closures, names what went wrong and ends at once."""

import functools
import itertools
import multiprocessing
import os
import pickle
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.synchronize import Semaphore
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..._internal.messages import modules_of
from ..._internal.pickling import Pickled
from ..._internal.rng import derive_seed
from ..._internal.tree import map_tensors
from .reseeding import reseed_generators

R = TypeVar("R")

# How long a worker may go on with its task once its result is no longer wanted.
GRACE_SECONDS = 0.5


class WorkerTraceback(Exception):
    """The traceback that an error had in its worker process."""


class Pool:
    """The processes of a `Workers`, which serve one pass at a time. The options are DataLoader's."""

    _owner: int | None = None

    def __init__(self, start: Callable, num_workers: int, start_method: str | None, **options: Any) -> None:
        context = multiprocessing.get_context(start_method)
        self._timeout = options["timeout"]
        self._job = _Job(start, num_workers, context.Semaphore(0))
        self._sampler = _Sampler()
        with _any_number_of_workers():
            loader = DataLoader(
                self._job,
                batch_size=None,
                sampler=self._sampler,
                num_workers=num_workers,
                worker_init_fn=_leave_when_dismissed,
                multiprocessing_context=context,
                generator=torch.Generator(),
                **options,
            )
        # The only references to the loader and its iterator, which joins the workers when it is dropped.
        self._loader: list[Any] = [loader]
        self._owner = os.getpid()

    def begin(self, key: object, tasks: Sequence[int], seed: int | None) -> None:
        """Start a pass, and the processes if it is the first."""
        self._sampler.passes += 1
        self._sampler.key, self._sampler.tasks, self._sampler.seed = key, tasks, seed
        self._loader[0].generator.manual_seed(seed or 0)
        with _any_number_of_workers():
            self._loader[1:] = [iter(self._loader[0])]

    def receive(self, describe: Callable[[int], str]) -> Any:
        """Return the next result, or raise the error that came in its stead."""
        asked = time.monotonic()
        try:
            result = next(self._loader[1])
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the loader alive.
            if not isinstance(error, RuntimeError):
                raise
            # Users' errors come as results, so this one is the DataLoader's own.
            busy = [describe(task) for task in self._job.busy_with.tolist() if task >= 0]
            if 0 < self._timeout <= time.monotonic() - asked:
                raise timed_out(self._timeout, busy) from None
            raise RuntimeError(f"A worker process died. {str(error).strip()}{_listed(busy)}") from error
        if result.traceback is not None:
            raise result.value from WorkerTraceback(result.traceback)
        return result.value

    def stop(self) -> None:
        """End the processes, and wait until they have gone."""
        if os.getpid() == self._owner:  # A worker that was forked later has a copy of the pool.
            for _ in self._job.busy_with.tolist():
                self._job.dismissed.release()
            self._loader.clear()

    def __del__(self) -> None:
        self.stop()  # In a cycle the DataLoader's queues may go first, and it then waits 5 s for each worker.


def timed_out(timeout: float | None, busy: list[str]) -> TimeoutError:
    """Return the error for a result that has not come, naming the tasks that the workers are busy with."""
    return TimeoutError(f"Loading timed out: no worker gave a result in {timeout} seconds.{_listed(busy)}")


def _listed(busy: list[str]) -> str:
    return f" Being loaded: {', '.join(busy)}." if busy else ""


def pinned(value: R) -> R:
    """Return a value with its tensors in pinned memory."""
    return map_tensors(torch.Tensor.pin_memory, value)


def _any_number_of_workers() -> warnings.catch_warnings:
    """Silence DataLoader's advice: workers that wait for a disk or a network are rightly more than cores."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


class _Sampler:
    """The tasks of the present pass, each with what a worker needs to start that pass."""

    passes = 0
    key: object = None
    tasks: Sequence[int] = ()
    seed: int | None = None

    def __iter__(self) -> Iterator[tuple]:
        return zip(itertools.repeat((self.passes, self.key, self.seed)), self.tasks)


class _Result:
    """A worker's result or error. It is pickled at once: the queue's thread would drop a faulty one."""

    def __init__(self, value: object, traceback: str | None = None) -> None:
        self.pickled, self.traceback = Pickled(value), traceback

    @functools.cached_property
    def value(self) -> Any:
        return self.pickled.load()

    def pin_memory(self) -> Self:
        """Pin the tensors. The DataLoader calls this, in a thread of its own."""
        self.value = pinned(self.value)
        return self


class _Job(torch.utils.data.Dataset):
    """What each worker holds. It is pickled only for workers that are not forked."""

    def __init__(self, start: Callable | Pickled, num_workers: int, dismissed: Semaphore) -> None:
        self.start, self.dismissed = start, dismissed
        self.busy_with = torch.full((num_workers,), -1, device="cpu").share_memory_()
        self.current = 0

    def __getitem__(self, request: tuple) -> _Result:
        (number, key, seed), task = request
        worker = get_worker_info()
        assert worker is not None
        busy_with = self.busy_with.numpy()
        busy_with[worker.id] = task
        try:
            if number != self.current:
                start = self.start = self.start.load() if isinstance(self.start, Pickled) else self.start
                self.load, self.current = start(key), number
                if seed is not None:
                    reseed_generators(self.load, derive_seed(seed, worker.id))
            return _Result(self.load(task))
        except Exception as error:
            return _Result(_sendable(error), f"in worker {worker.id}:\n{traceback.format_exc().rstrip()}")
        finally:
            busy_with[worker.id] = -1

    def __getstate__(self) -> dict[str, object]:
        if not isinstance(self.start, Pickled):
            self.start = Pickled(self.start)  # Once for all workers, so that they share its tensors.
        return vars(self)


def _sendable(error: Exception) -> Exception:
    """Return the error as it comes out of a pickle, or a RuntimeError if it does not."""
    try:
        sent = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    sent.__notes__, sent.worker_modules = getattr(error, "__notes__", []), modules_of(error)
    return sent


def _leave_when_dismissed(worker_id: int) -> None:
    """Have this worker end even in the middle of a task. The DataLoader would wait 5 seconds for each."""

    def leave(job: Any) -> None:
        job.dismissed.acquire()
        time.sleep(GRACE_SECONDS)
        os._exit(0)

    worker = get_worker_info()
    assert worker is not None
    threading.Thread(target=leave, args=(worker.dataset,), daemon=True).start()
