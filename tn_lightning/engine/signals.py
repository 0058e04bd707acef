"""Postponing signal handlers, so that one which saves a checkpoint never finds half an update."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class PostponedSignals:
    """Stands in front of the Python handlers that are set while one run trains, and calls them at `deliver`.

    Ctrl-C waits only inside a batch, and a signal that comes a second time does not wait at all.

    Args:
        trainer: The Trainer, which has set its own handlers.
        in_batch: Returns whether a training batch is running.
    """

    def __init__(self, trainer: Trainer, in_batch: Callable[[], bool]) -> None:
        self.trainer, self._in_batch = trainer, in_batch
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._waiting: list[int] = []
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
        self._requeue: int | None = cluster.requeue_signal if requeues else None  # type: ignore[union-attr]

    def install(self) -> None:
        """Start postponing."""
        if threading.current_thread() is threading.main_thread():
            for number in {self._requeue, *(getattr(signal, name, None) for name in _NAMES)}:
                if number is not None and callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)

    def remove(self) -> None:
        """Put the handlers back, unless others have taken their place since."""
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            self._waiting.remove(number)
        elif number != signal.SIGINT or self._in_batch():
            self._waiting.append(number)
            return
        self._handlers[number](number, frame)

    def deliver(self, together: bool) -> None:
        """Call the handlers of the signals that have come.

        Args:
            together: Whether all processes are here. SLURM's requeue saves, so it needs them all.
        """
        shared = self._requeue if self.trainer.world_size > 1 and self._requeue in self._handlers else None
        for number in [number for number in self._waiting if number != shared]:
            self._waiting.remove(number)
            self._handlers[number](number, None)
        if shared and together and self.trainer.strategy.reduce_boolean_decision(shared in self._waiting):
            self._waiting.remove(shared)
            self._handlers[shared](shared, None)
