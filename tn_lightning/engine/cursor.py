"""The engine's own record of where training stands, since Lightning's counters are ambiguous."""

from dataclasses import dataclass


@dataclass
class Cursor:
    """Where training stands.

    Attributes:
        epochs: Finished epochs.
        in_epoch: Whether the next epoch has started, for every callback.
        batches: Finished batches of that epoch.
        total_batches: Finished batches of the run.
        exhausted: Whether those were all of the epoch's batches.
        may_validate: Whether a validation that is due after the latest batch has yet to run.
        validated: Whether one has run in this epoch.
        hooks_fired: Whether the engine has begun or ended the epoch, and other callbacks have yet to.
        cut_short: Whether the callbacks have ended an epoch in which the run stopped.
        plateau_due: Whether ReduceLROnPlateau has yet to see the epoch that ended last.
        finished: Whether the callbacks have ended the run.
    """

    epochs: int = 0
    in_epoch: bool = False
    batches: int = 0
    total_batches: int = 0
    exhausted: bool = False
    may_validate: bool = False
    validated: bool = False
    hooks_fired: bool = False
    cut_short: bool = False
    plateau_due: bool = False
    finished: bool = False

    @property
    def next_batch(self) -> tuple[int, int]:
        """The numbers of the epoch and the batch that come next."""
        return (self.epochs + 1, 0) if self.exhausted else (self.epochs, self.batches)
