"""The position of training in its data: saving it from a Trainer's counters, and checking it on a resume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from ..._internal.seekable import Bookmark

Position = tuple[int, int]
"""The numbers of an epoch and of a batch in it."""

FROM_THE_WEIGHTS = (
    "start from the weights alone: build the engine with `load_from_checkpoint(path, network=..., "
    "criterion=...)` and fit without `ckpt_path`"
)


@dataclass
class Resume:
    """Where a loaded checkpoint's training data stood.

    Attributes:
        position: None in format 1.
        bookmarks: Those of the processes.
        seeks: Whether the saved run was an engine's, which calls `seek` once Lightning has opened a pass.
        opened: Whether the Trainer has opened the pass that goes on from there.
        outdated: Whether training has gone on since.
    """

    position: Position | None
    bookmarks: Sequence[Bookmark]
    seeks: bool = False
    opened: bool = False
    outdated: bool = False

    @property
    def layout(self) -> Mapping[str, Any]:
        """The settings of the latest training loader; see `EpochLoader.layout`."""
        return self.bookmarks[0].get("layout", {}) if self.bookmarks else {}

    def start(self, trainer: Trainer | None, sized: bool) -> Position:
        """Return where that pass starts. Lightning's counters rule, since it goes on from them."""
        position = self.position or (0, 0)
        if trainer and self.seeks:  # The pass is dropped, so an iterator need not skip to the position yet.
            return position[0], 0
        # Without a length, the first batch is fetched before the counters are final.
        if trainer is None or (self.position and not sized):
            return position
        batch = trainer.fit_loop.batch_idx + 1
        return position if 0 < batch == position[1] else (trainer.current_epoch, batch)


def check_layout(owner: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on inside an epoch that is now laid out in another way."""
    if changes := [
        f"{key} was {then[key]} and is {now.get(key)}" for key in then if then[key] != now.get(key)
    ]:
        raise ValueError(
            f"{owner}: cannot resume inside an epoch, since {'; '.join(changes)}. Restore these settings, "
            f"resume from an epoch's end, or {FROM_THE_WEIGHTS}."
        )
