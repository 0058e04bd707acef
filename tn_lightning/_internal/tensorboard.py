"""What TensorBoard's SummaryWriter has no method for."""

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import SummaryWriter


def writer_of(logger: Logger) -> SummaryWriter | None:
    """Return a logger's SummaryWriter, if it has one. Only the first process's loggers do."""
    writer = getattr(logger, "experiment", None)
    return writer if isinstance(writer, SummaryWriter) else None


def writers(trainer: Trainer) -> list[SummaryWriter]:
    """Return the SummaryWriters of a Trainer's loggers."""
    return [writer for logger in trainer.loggers if (writer := writer_of(logger))]


def add_event(writer: SummaryWriter, event: Event) -> None:
    """Write an event as it is."""
    # The private call opens a file again if the writer was closed.
    writer._get_file_writer().add_event(event, walltime=event.wall_time or None)


def forget_from(writer: SummaryWriter, step: int) -> None:
    """Have TensorBoard drop what was written in this folder from `step` on."""
    for _ in range(2):  # It takes a run's first such mark for its start, and drops nothing.
        add_event(writer, Event(step=step, session_log=SessionLog(status=SessionLog.START)))


def verbatim(text: str) -> str:
    """Indent text, so that TensorBoard does not read it as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())
