"""Carrying a network's state from one chunk to the next."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from .._internal.isolated_eval import scratch_buffers
from .._internal.tree import map_tensors, replace_tensors, tensors
from .cuda_graph.replay import Replay
from .stateful.lanes import Nest, SavedLanes, copied, redeal
from .stateful.network import Forward, StatefulNetwork, steps_of

Boundary = Literal["detach", "reset"]


class SavedMemory(TypedDict):
    """A `Memory` as a checkpoint holds it."""

    lanes: int
    state: SavedLanes | None
    anchor: SavedLanes | None
    past: SavedLanes | None


class Memory(NamedTuple):
    """All that a Carry keeps between two chunks. It is replaced, never changed.

    Attributes:
        lanes: Those of the latest chunk.
        state: What that chunk has left.
        anchor: With a horizon, the state before the steps in `past`.
        past: The input, `reset` and `valid` of the steps within the horizon.
        saved: A checkpoint's memory, which waits for an input: only a trial shows the state's containers.
    """

    lanes: int = 0
    state: Nest = None
    anchor: Nest = None
    past: tuple[Nest, Tensor, Tensor] | None = None
    saved: SavedMemory | None = None


class Carry:
    """Runs a network on successive chunks, and keeps each lane's state between them.

    Keep one for each stage: validation in the middle of a sequence must not touch training's state.

    Args:
        network: A module or a function, as `TBPTTEngine` takes it.
        boundary: "detach" keeps the state's value across chunks and stops its gradient; "reset" drops it.
        horizon: How many steps before a chunk its gradient runs back through, as in `TBPTTEngine`.
        cuda_graph: Whether to replay the network from a CUDA graph, as in `TBPTTEngine`.
        strict: Whether to refuse a state that holds anything but tensors. Without it, such things are handed
            on as they are, also from one sequence to the next.

    Example:
        >>> def running_sum(input, state):
        ...     sums = input.cumsum(0) + (0 if state is None else state)
        ...     return sums, sums[-1]
        >>> data = tnl.SequenceDataModule(val=[{"input": [1, 2, 3]}, {"input": [10]}], lanes=1, chunk=2)
        >>> carry = tnl.Carry(running_sum)
        >>> [carry(chunk)[:, 0].tolist() for chunk in data.val_dataloader()]
        [[1, 3], [6, 10]]
    """

    def __init__(
        self,
        network: Forward,
        boundary: Boundary = "detach",
        *,
        horizon: int = 0,
        cuda_graph: bool = False,
        strict: bool = True,
    ) -> None:
        if boundary not in ("detach", "reset"):
            raise ValueError(f"boundary is {boundary!r}; use 'detach' or 'reset'.")
        if isinstance(horizon, bool) or not isinstance(horizon, int) or horizon < 0:
            raise ValueError(f"horizon is {horizon!r}; give a whole number of steps, 0 or more.")
        if horizon and boundary == "reset":
            raise ValueError("boundary='reset' leaves no state for a horizon to run back through; drop one.")
        if horizon and cuda_graph:
            raise ValueError(
                "A CUDA graph holds one call of the network, and a horizon needs more; drop one."
            )
        self.network, self.boundary, self.horizon = network, boundary, horizon
        self.stateful = StatefulNetwork(network, strict=strict)
        self.takes_reset = self.stateful.takes_reset
        self.memory = Memory()
        self._replay: Replay | None = None
        if cuda_graph:
            if not isinstance(network, nn.Module):
                raise TypeError("cuda_graph=True needs an nn.Module as the network, to find its parameters.")
            self._replay = Replay(network)

    @property
    def state(self) -> Nest:
        """What the latest chunk has left, detached. No gradient runs back beyond a state that is set here."""
        return self.memory.state

    @state.setter
    def state(self, state: Nest) -> None:
        self.memory = Memory(self.memory.lanes, state)

    def __call__(self, chunk: Mapping[str, Nest]) -> Nest:
        """Run the network on the next chunk.

        Args:
            chunk: A `Chunk`.

        Returns:
            The network's output (T, B, ...).
        """
        input, reset, valid = chunk["input"], chunk["reset"], chunk["sequence_id"] >= 0
        self.resume(input)
        if self.boundary == "reset":
            reset = torch.cat([torch.ones_like(reset[:1]), reset[1:]])
        lanes = reset.shape[1]
        memory = Memory() if (reset[0] | ~valid[0]).all() else self._first_lanes(lanes)
        if self.horizon:
            output, self.memory = self._run_with_horizon(memory, (input, reset, valid))
        else:
            output, state = self.run(input, copied(memory.state), reset, valid)
            self.memory = Memory(lanes, _detached(state))
        return output

    def run(self, input: Nest, state: Nest, reset: Tensor, valid: Tensor | None = None) -> tuple[Nest, Nest]:
        """Run the network from a state, and keep nothing.

        Args:
            input: Tensors (T, B, ...).
            state: What the network has returned for these lanes, or None.
            reset: Booleans (T, B) on the CPU: where a lane starts afresh.
            valid: Booleans (T, B) that are false on padding.

        Returns:
            The output, and the state after it.
        """
        return self.stateful.run(input, state, reset, valid, self._replay)

    def _first_lanes(self, lanes: int) -> Memory:
        """Return the memory without the lanes that have run out."""
        had, state, anchor, past, _ = self.memory
        if 0 < had < lanes and state is not None:
            raise ValueError(
                f"The carried state has {had} lanes, but the chunk has {lanes}. Chunks must come in their "
                "order; for streams that come and go, use tnl.Streams."
            )
        if had == lanes:
            return self.memory
        state, anchor = (
            s if s is None else self.stateful.layout.select(s, 0, lanes) for s in (state, anchor)
        )
        return Memory(lanes, state, anchor, map_tensors(lambda each: each[:, :lanes], past))

    def _run_with_horizon(self, memory: Memory, steps: tuple[Nest, Tensor, Tensor]) -> tuple[Nest, Memory]:
        """Recompute the chunk's incoming state from the anchor, run the chunk, and move the anchor up."""
        self.stateful.refuse_sync_batch_norm("a horizon", "drop it")
        input, reset, valid = steps
        if memory.past is None:
            anchor, window = memory.state, copied(_detached(steps))
        else:
            joined = map(torch.cat, zip(tensors(memory.past), tensors(_detached(steps)), strict=True))
            anchor, window = memory.anchor, replace_tensors(steps, joined)
        start, kept = len(window[1]) - len(reset), max(len(window[1]) - self.horizon, 0)

        def advance(state: Nest, first: int, stop: int) -> Nest:
            if first >= stop:
                return state
            input, reset, valid = copied(steps_of(window, first, stop))
            with scratch_buffers(self.stateful.module):  # BatchNorm counts each step once, in its own chunk.
                return self.run(input, copied(state), reset, valid)[1]

        anchor = advance(anchor, 0, min(kept, start))
        output, state = self.run(input, copied(advance(anchor, kept, start)), reset, valid)
        with torch.no_grad():
            anchor = advance(anchor, start, kept)
        return output, Memory(
            reset.shape[1], _detached(state), _detached(anchor), steps_of(window, kept, None)
        )

    def save(self, memory: Memory) -> SavedMemory:
        """Return a memory of this Carry's as CPU tensors and primitives."""
        if memory.saved is not None:
            return memory.saved
        state, anchor = (s if s is None else self.stateful.layout.save(s) for s in memory[1:3])
        steps = [each.cpu().clone() for each in tensors(memory.past)]
        past: SavedLanes | None = {"tensors": steps, "axes": [1] * len(steps)} if steps else None
        return {"lanes": memory.lanes, "state": state, "anchor": anchor, "past": past}

    def load(self, parts: Sequence[SavedMemory], rank: int = 0, world: int = 1) -> None:
        """Go on from what `save` has returned in each process of a run, on any number of processes."""
        if len(parts) == world:
            self.memory = Memory(saved=parts[rank])
            return
        width = max(part["lanes"] for part in parts)
        saved: SavedMemory = {
            "lanes": len(range(rank, width * len(parts), world)),
            "state": redeal([part["state"] for part in parts], width, rank, world),
            "anchor": redeal([part["anchor"] for part in parts], width, rank, world),
            "past": redeal(_equally_long([part["past"] for part in parts]), width, rank, world),
        }
        self.memory = Memory(saved=saved) if saved["lanes"] else Memory()

    def resume(self, input: Nest) -> None:
        """Show the Carry an input, with which it rebuilds a memory that was loaded."""
        self.stateful.note_example(input)
        if (saved := self.memory.saved) is None:
            return
        state, anchor = (s and self.stateful.layout.load(s) for s in (saved["state"], saved["anchor"]))
        past = None
        if self.horizon and saved["past"] is not None:
            *inputs, reset, valid = saved["past"]["tensors"]
            device = tensors(input)[0].device
            past = replace_tensors(input, (each.to(device) for each in inputs)), reset, valid
        self.memory = Memory(saved["lanes"], state, anchor, past)

    def release(self) -> None:
        """Free the memory of a CUDA graph, if there is one."""
        if self._replay is not None:
            self._replay.release()


def _detached(nest: Nest) -> Nest:
    return map_tensors(Tensor.detach, nest)


def _equally_long(pasts: list[SavedLanes | None]) -> list[SavedLanes | None]:
    """Put idle steps before a shorter past, in which every lane has started afresh."""
    longest = max((len(past["tensors"][0]) for past in pasts if past), default=0)
    return map_tensors(lambda x: torch.cat([x.new_zeros(longest - len(x), *x.shape[1:]), x]), pasts)
