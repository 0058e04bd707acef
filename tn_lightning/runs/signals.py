"""Stop a run on SIGTERM and Ctrl-C, and requeue it on SLURM's signal."""

import contextlib
import os
import signal
import subprocess
import threading
from types import FrameType
from typing import NoReturn, Self

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from .._internal.distributed import is_rank_zero
from .._internal.lightning import leave_signals_alone


class Stopped(SystemExit):
    """A signal has stopped the run, which exits with this status."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Signals(contextlib.ExitStack):
    """Handles the signals until its block ends. They raise `Stopped` at once, unless they are deferred.

    Attributes:
        received: The number of the latest signal, or 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.received, self._deferred = 0, False
        self._process = os.getpid()
        self._trainer: Trainer | None = None
        self._requeue_signal = signal.SIGUSR1 if "SLURM_JOB_ID" in os.environ else None

    def __enter__(self) -> Self:
        self.callback(self._requeue_if_asked)
        self._listen(signal.SIGTERM, signal.SIGINT, self._requeue_signal)
        return self

    def take_over(self, trainer: Trainer) -> None:
        """Stand in for a Trainer's own handlers, which save inside a batch and broadcast from one process."""
        leave_signals_alone(trainer)
        self._trainer = trainer
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        if isinstance(cluster, SLURMEnvironment):
            self._requeue_signal = cluster.requeue_signal if cluster.auto_requeue else None
            self._listen(self._requeue_signal)

    def defer(self) -> None:
        """Only note signals from now on, since there is work to save first. A second Ctrl-C does not wait."""
        self._deferred = True
        # Again, since an engine has put a handler in front that would hold them until its batch ends.
        self._listen(signal.SIGTERM, signal.SIGINT, self._requeue_signal)

    def end_deferring(self) -> None:
        """Stop at once again, also for a signal that has been noted."""
        self._deferred = False
        if self.received:
            self._stop()

    def _listen(self, *numbers: int | None) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, numbers):
                self.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:  # A forked loader is ended by its parent.
            again, self.received = self.received == number == signal.SIGINT, number
            if again or not self._deferred:
                self._stop()

    def _stop(self) -> NoReturn:
        if self._trainer is not None and self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(self.received)
        raise Stopped(128 + self.received)

    def _requeue_if_asked(self) -> None:
        if self.received == self._requeue_signal and is_rank_zero():
            # One task of a job array has the id of the whole array as its own.
            array = [os.environ.get(f"SLURM_ARRAY_{name}_ID", "") for name in ("JOB", "TASK")]
            job = "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]
            if subprocess.call(["scontrol", "requeue", job]):
                raise OSError(f"`scontrol requeue {job}` has failed; submit the job again, with --resume.")
