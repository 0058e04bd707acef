"""What a hook of a TBPTTEngine sees."""

from dataclasses import dataclass, field

from torch import Tensor

from ..engine import State
from .carry import Carry, Memory
from .position_loss import PositionLoss
from .stateful.lanes import Nest


@dataclass(eq=False, repr=False)
class RecurrentState(State):
    """A State whose `sample` is a Chunk, and whose `output` has all of the chunk's steps and lanes.

    Example:
        >>> import lightning
        >>> engine = tnl.TBPTTEngine(nn.GRU(1, 3))
        >>> @engine.hooks.on_forward
        ... def show(state: tnl.RecurrentState):
        ...     print(state.sequence_id.T.tolist(), tuple(state.carry.shape))
        >>> data = tnl.SequenceDataModule(predict=[torch.ones(3, 1), torch.ones(1, 1)], lanes=2, chunk=2)
        >>> _ = lightning.Trainer(logger=False, enable_progress_bar=False).predict(engine, data)
        [[0, 0], [1, -1]] (1, 2, 3)
        [[0]] (1, 1, 3)
    """

    runner: Carry = field(init=False)
    incoming: Memory = field(default_factory=Memory)  # Where each evaluation of this chunk starts from.
    position_loss: PositionLoss | None = None

    @property
    def carry(self) -> Nest:
        """The network's state, detached: from before the chunk in `on_sample`, and from after it later."""
        if self.runner.memory.saved is not None and self.sample is not None:
            self.runner.resume(self.sample["input"])
        return self.runner.state

    @carry.setter
    def carry(self, value: Nest) -> None:
        self.runner.state = value

    @property
    def reset(self) -> Tensor:
        """Booleans (T, B): where a lane starts a sequence."""
        return self.sample["reset"]

    @property
    def mask(self) -> Tensor:
        """Booleans (T, B): the positions to score."""
        return self.sample["mask"]

    @property
    def sequence_id(self) -> Tensor:
        """Integers (T, B): each position's sequence, or -1 where a lane is idle."""
        return self.sample["sequence_id"]
