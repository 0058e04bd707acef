"""The streams of one network."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..._internal.isolated_eval import eval_mode, isolated_eval
from ..._internal.tree import map_tensors, tensors
from ...data.indices import check_count
from ...engine import Engine
from ..layers import GRU, LSTM
from ..stateful.check import Usage, check_network
from ..stateful.lanes import LaneLayout, Nest, copied
from ..stateful.network import StatefulNetwork, steps_of
from . import saving
from .steps import (
    Key,
    as_lane,
    as_steps,
    first_step,
    from_calls,
    from_lanes,
    joined,
    lanes_at,
    to_lanes,
    window_of,
)
from .store import Batch, StateStore

_PLAIN_LAYERS = (nn.LSTM, nn.GRU, nn.RNN, LSTM, GRU)  # They need no mask, and never write into a state.


class Streams:
    """Runs a network on any number of streams, each of which gets the outputs that it would get alone.

    The network runs in evaluation mode and without gradients, and keeps its own mode. `len`, `in` and
    iteration tell of the live streams' keys. Use it from one thread at a time.

    Args:
        network: A network as `TBPTTEngine` takes it, or an engine that has one.
        lanes: The most streams in one call of the network.
        chunk: The most steps in one call. With `lanes`, it bounds the working memory.
        check: Whether to try, on the first input, that the network keeps streams apart and carries its state.

    Example:
        >>> streams = tnl.Streams(nn.GRU(2, 4))
        >>> outputs = streams.feed({"pump-7": torch.ones(3, 2), "pump-9": torch.ones(1, 2)})
        >>> outputs["pump-7"].shape
        torch.Size([3, 4])
        >>> later = streams.feed({"pump-9": torch.ones(2, 2)})
        >>> torch.allclose(later["pump-9"], outputs["pump-7"][1:], atol=1e-6)
        True
        >>> streams.end("pump-7")
        >>> list(streams)
        ['pump-9']
    """

    def __init__(self, network: nn.Module, *, lanes: int = 256, chunk: int = 64, check: bool = True) -> None:
        self.network = network.network if isinstance(network, Engine) else network
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"Streams needs an nn.Module as the network, not a {type(network).__name__}.")
        self.lanes = check_count("Streams", "lanes", lanes, 1)
        self.chunk = check_count("Streams", "chunk", chunk, 1)
        self.check = check
        self._stateful = StatefulNetwork(self.network)
        self._store = StateStore(LaneLayout(None, None))  # The first input shows the real layout.

    def __len__(self) -> int:
        return len(self._store.keys())

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._store.keys()))  # A copy, so that the loop may end streams.

    def __contains__(self, key: Hashable) -> bool:
        return key in self._store.keys()  # noqa: SIM118

    def feed(self, inputs: Mapping[Key, Nest]) -> dict[Key, Nest]:
        """Run streams on their next steps. A new key starts fresh. If the call fails, no stream has moved.

        Args:
            inputs: By key, an array (t, ...) or a mapping of several. Each stream may have its own t.

        Returns:
            By key, the network's output (t, ...).
        """
        return self._feed_again(inputs) or self._feed(inputs)

    def advance(self, inputs: Mapping[Key, Nest]) -> None:
        """Feed streams and keep no outputs, so that histories of any length need little memory.

        Args:
            inputs: As in `feed`.
        """
        self._feed(inputs, keep_outputs=False)

    def rollout(
        self, inputs: Mapping[Key, Nest], steps: int, next_input: Callable[[Nest], Nest]
    ) -> dict[Key, Nest]:
        """Run streams into the future on their own outputs, and change none of them.

        Args:
            inputs: By key, the first step's input (1, ...). A new key starts fresh, and does not join.
            steps: How many steps to run, that one included.
            next_input: Returns a step's input (B, ...) from the output (B, ...) of the step before. Its rows
                are the streams, in the order of `inputs`.

        Returns:
            By key, the outputs (steps, ...).
        """
        check_count("rollout", "steps", steps)
        inputs, lengths = self._prepare(inputs)
        if wrong := [key for key, length in lengths.items() if length != 1]:
            raise ValueError(
                f"A rollout starts from one step, (1, ...), but the stream {wrong[0]!r} brings "
                f"{lengths[wrong[0]]}; feed it the earlier ones first."
            )
        if not inputs:
            return {}
        if not steps:
            return {key: self._whole([]) for key in inputs}
        keys, example = list(inputs), self._stateful.example
        batches, row_of = list(self._store.read(keys, self.lanes)), {key: n for n, key in enumerate(keys)}
        rows = [torch.tensor([row_of[key] for key in batch.keys], device="cpu") for batch in batches]
        outputs: list[Nest] = []
        back, input = torch.cat(rows).argsort(), to_lanes(keys, list(inputs.values()), example)
        with self._evaluating():
            for step in range(steps):
                if step:
                    input = self._as_step(next_input(first_step(outputs[-1])), len(keys))
                results = [self._call(b, lanes_at(input, own)) for b, own in zip(batches, rows, strict=True)]
                batches = [Batch(b.keys, state) for b, (_, state) in zip(batches, results, strict=True)]
                outputs.append(lanes_at(joined(torch.cat, [output for output, _ in results], 1), back))
        return dict(zip(keys, from_lanes(joined(torch.cat, outputs), len(keys)), strict=True))

    def end(self, *keys: Hashable) -> None:
        """Forget streams. Feeding one of their keys again starts a new stream.

        Args:
            *keys: Those of live streams.
        """
        self._refuse_unknown(*keys)
        for key in dict.fromkeys(keys):
            self._store.remove(key)

    def state(self, key: Hashable) -> Nest:
        """Return a copy of a stream's state.

        Args:
            key: That of a live stream.

        Returns:
            The state as the network returns it for one lane, or None before the stream's first step.
        """
        self._refuse_unknown(key)
        return next(self._store.read([key], 1)).state

    def state_dict(self) -> dict[str, Any]:
        """Return the states of all streams, for `torch.save`. They load under `weights_only=True`.

        Returns:
            Tensors and primitives: a format number, a checksum of the weights, the keys and the states.
        """
        return saving.save(self.network, self._stateful.example, self._store)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Replace all streams by saved ones. If they are refused, nothing has changed.

        Args:
            state_dict: What `state_dict` has returned.
            strict: Whether the network must have the same weights, and not only a state of the same shapes.
        """
        saving.check_origin(state_dict, self.network, strict)
        if (example := state_dict["example"]) is None:
            self.end(*self)
            return
        stateful = self._tried("saved", map_tensors(lambda each: each[:, 0], example))
        self._stateful, self._store = stateful, saving.load(state_dict, stateful.layout)

    def _refuse_unknown(self, *keys: Hashable) -> None:
        if unknown := [key for key in keys if key not in self]:
            raise KeyError(f"There is no stream {unknown[0]!r}: it has ended, or was never fed.")

    def _weight(self) -> Tensor:
        """Return a tensor on the network's device, of its type of reals."""
        own = chain(self.network.parameters(), self.network.buffers())
        return next((each for each in own if each.is_floating_point()), torch.empty(0))

    def _prepare(self, given: Mapping[Key, Nest]) -> tuple[dict[Key, Nest], dict[Key, int]]:
        """Return the inputs as tensors, and their lengths. The network is tried on the first that come."""
        inputs, lengths = as_steps(given, self._weight().dtype)
        if inputs and self._stateful.example is None:
            key = max(inputs, key=lengths.__getitem__)
            self._stateful = self._tried(key, inputs[key])
            self._store = StateStore(self._stateful.layout)
        return inputs, lengths

    def _tried(self, key: Hashable, steps: Nest) -> StatefulNetwork:
        """Check the network on a stream's values, and return it with the first step as its example."""
        stateful, fields, device = StatefulNetwork(self.network), tensors(steps), self._weight().device
        lane = map_tensors(lambda field: as_lane(field[: self.chunk], device), steps)
        stateful.note_example(steps_of(lane, 0, 1))
        try:
            if self.check:
                real = torch.ones(len(tensors(lane)[0]), 1, dtype=torch.bool, device="cpu")
                check_network(self.network, lane, real, Usage(len(fields[0]), refills=False, trains=False))
            _ = stateful.layout
        except Exception as error:
            shapes = ", ".join(str(tuple(each.shape)) for each in fields)
            error.add_note(f"The stream {key!r} brought {shapes}, taken as (t, ...) with no axis of lanes.")
            raise
        return stateful

    def _feed_again(self, inputs: Mapping[Key, Nest]) -> dict[Key, Nest] | None:
        """Feed the streams of the latest call equally many steps, or return None for any other call.

        That is the usual call of a server, and `_feed` would cost as much as a small network does.
        """
        latest, example = self._store.latest, self._stateful.example
        if latest is None or type(inputs) is not dict or list(inputs) != latest.keys:
            return None
        try:
            input = torch.stack(list(inputs.values()), 1).to(example.device)
        except (TypeError, RuntimeError, IndexError, AttributeError):  # Not plain tensors of one shape.
            return None
        steps, lanes = input.shape[:2]
        usual = input.dtype == example.dtype and input.shape[2:] == example.shape[2:]
        if not usual or not 0 < steps <= self.chunk or lanes > self.lanes or self._is_training():
            return None
        with torch.no_grad():
            if type(self.network) in _PLAIN_LAYERS:
                output, state = self.network(input, latest.state)
            else:
                output, state = self._call(Batch(latest.keys, copied(latest.state)), input)
            outputs = dict(zip(inputs, from_lanes(output, lanes), strict=True))
        self._store.latest = Batch(latest.keys, state)
        return outputs

    def _as_step(self, rows: Nest, lanes: int) -> Nest:
        """Return what `next_input` has returned as one step of so many lanes."""
        name = "next_input"
        converted, counts = as_steps({name: rows}, self._weight().dtype)
        if counts[name] != lanes:
            raise ValueError(f"next_input returns {counts[name]} rows for {lanes} streams.")
        lane = to_lanes([name], [converted[name]], self._stateful.example)
        return map_tensors(lambda each: each.transpose(0, 1), lane)

    def _call(self, batch: Batch, input: Nest) -> tuple[Nest, Nest]:
        """Run the network on a batch's next steps. Streams that have not started do so here."""
        first = tensors(input)[0]
        reset, state = torch.zeros(first.shape[:2], dtype=torch.bool, device="cpu"), batch.state
        if not batch.started:
            reset[0], state = True, self._stateful.fresh(len(batch.keys), first.device)
        return self._stateful.call(input, state, reset)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with torch.no_grad(), eval_mode(self.network) if self._is_training() else nullcontext():
            yield

    def _is_training(self) -> bool:
        return any(module.training for module in self.network.modules())

    def _feed(self, given: Mapping[Key, Nest], *, keep_outputs: bool = True) -> dict[Key, Nest]:
        inputs, lengths = self._prepare(given)
        if not inputs:
            return {}
        store, keys = self._store, sorted(inputs, key=lengths.__getitem__, reverse=True)
        pieces: dict[Key, list[Nest]] = {key: [] for key in inputs} if keep_outputs else {}
        after = []
        if not lengths[keys[-1]]:
            after.append(Batch([key for key in keys if not lengths[key]], started=False))
            keys = [key for key in keys if lengths[key]]
        with self._evaluating():
            for batch in store.read(keys, self.lanes):
                after += self._run(batch, inputs, lengths, pieces)
        outputs = {key: own[0] if len(own) == 1 else self._whole(own) for key, own in pieces.items()}
        store.write(after)
        return outputs

    def _run(
        self, batch: Batch, inputs: Mapping[Key, Nest], lengths: dict[Key, int], pieces: dict[Key, list[Nest]]
    ) -> list[Batch]:
        """Run a batch whose longest input is first. Each stream leaves at its end, so no padding is run."""
        (keys, state, started), layout, after = batch, self._stateful.layout, list[Batch]()
        for start in range(0, lengths[keys[0]], self.chunk):
            stop, present, outputs = start + self.chunk, keys, []
            parts = [
                inputs[k] if lengths[k] <= self.chunk else steps_of(inputs[k], start, stop) for k in keys
            ]
            window, left = to_lanes(keys, parts, self._stateful.example), [lengths[k] - start for k in keys]
            for first, last in pairwise([0, *sorted({min(each, self.chunk) for each in left})]):
                input = window_of(window, first, last, len(keys))
                output, state = self._call(Batch(keys, state, started), input)
                outputs.append(output)
                started, staying = True, sum(each > last for each in left)
                if not staying:
                    after.append(Batch(keys, copied(state)))  # A view would keep a whole chunk alive.
                elif staying < len(keys):
                    after.append(Batch(keys[staying:], layout.select(state, staying, len(keys))))
                    keys, state = keys[:staying], layout.select(state, 0, staying)
            if pieces:
                for key, own in zip(present, from_calls(outputs, len(present)), strict=True):
                    pieces[key].append(own)
        return after

    def _whole(self, pieces: list[Nest]) -> Nest:
        """Join a stream's outputs. For one that has brought no step, a trial shows their shapes."""
        if pieces:
            return joined(torch.cat, pieces)
        with isolated_eval(self.network):
            reset = torch.ones(1, 1, dtype=torch.bool, device="cpu")
            output = self._stateful.run(copied(self._stateful.example), None, reset)[0]
        return steps_of(from_lanes(output, 1)[0], 0, 0)
