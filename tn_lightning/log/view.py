"""The contract between a Log and whatever writes its records somewhere."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any


class Record(dict[str, Any]):
    """The values of one flush, with `"step"` first where the step is known.

    Values are plain Python: None, bool, int, float (NaN and infinities too), str, and lists and dicts of
    them. All the views of a Log get the same record, so none may change it.

    Attributes:
        evaluation: True if the step does not tell where training stands, because the record comes from
            `Trainer.validate` or `Trainer.test`, or is numbered by validation batches.

    Example:
        >>> tnl.Log().set(error=torch.tensor([7.5, 1.0])).record
        {'error': [7.5, 1.0]}
    """

    evaluation: bool = False


class LogView(ABC):
    """The base of all views, and the contract of the `tn_lightning.log_views` plugins.

    A subclass writes `write`, and the other methods if it has a use for them. It opens nothing in its
    constructor, since the constructor runs on every rank. It can be pickled at any time, and it appends to
    what an earlier run has left.

    Attributes:
        every_rank: Whether the view writes in every process of a distributed job, or on rank 0 alone.
        keys: The keys that the view is limited to, if any. A Log refuses a view that asks for other keys
            than it has.
        folder: Where the view's files are, if it has any. The Trainer puts checkpoints there.

    Example:
        >>> class Shout(tnl.LogView):
        ...     def write(self, record):
        ...         print(str(record).upper())
        >>> tnl.Log(on_flush=Shout()).set(loss=0.5).flush()
        {'LOSS': 0.5}
    """

    every_rank: bool = False
    keys: Sequence[str] | None = None
    folder: Path | None = None

    @abstractmethod
    def write(self, record: Record) -> None:
        """Take the record of one flush. It is never empty, but may lack some of the declared keys."""

    def status(self, message: str, time: datetime) -> None:  # noqa: B027
        """Take a message from `Log.status`, with its time in the local zone."""

    def hyperparameters(self, values: Mapping[str, Any]) -> None:  # noqa: B027
        """Take the hyperparameters, as plain Python values, at the start of a Trainer call."""

    def close(self) -> None:  # noqa: B027
        """Finish writing and release what is open.

        This is called after every Trainer call and by `Log.close`, so it may come twice in a row or before
        any record, and a later `write` must open again what it needs.
        """
