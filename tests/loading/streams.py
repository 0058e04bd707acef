"""Streams of the numbers below a count, in the styles that users write them."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.loading.support import numbers, sample


class Buffered(IterableDataset):
    """Shuffles through a buffer, with the global `random` or a generator of its own."""

    def __init__(self, count, generator=random, by_rank=False):
        self.count, self.generator, self.by_rank = count, generator, by_rank

    def __iter__(self):
        first, stride = (torch.distributed.get_rank(), 2) if self.by_rank else (0, 1)
        buffer = []
        for number in range(first, self.count, stride):
            buffer.append(number)
            if len(buffer) > 5:
                yield sample(buffer.pop(self.generator.randrange(len(buffer))))
        yield from map(sample, buffer)


class Sized(Buffered):
    def __len__(self):
        return len(range(torch.distributed.get_rank(), self.count, 2)) if self.by_rank else self.count


class Continuing(IterableDataset):
    """Goes on where it stands, in an order from a generator that is part of its state."""

    def __init__(self, count, by_rank=False):
        self.count, self.by_rank, self.reads = count, by_rank, 0
        self.generator, self.left = np.random.RandomState(0), np.empty(0, int)

    def __iter__(self):
        if not len(self.left):
            order = self.generator.permutation(self.count)
            self.left = order[torch.distributed.get_rank() :: 2] if self.by_rank else order
        while len(self.left):
            number, self.left, self.reads = self.left[0], self.left[1:], self.reads + 1
            yield sample(number)

    def state_dict(self):
        return {"generator": self.generator.get_state(), "left": self.left}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.left = state["left"]


class Restarting(IterableDataset):
    """Starts every pass where the latest loaded state says, and counts on in its state."""

    def __init__(self, count):
        self.count, self.start, self.position, self.reads = count, 0, 0, 0

    def __iter__(self):
        self.position = self.start
        while self.position < self.count:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield sample(self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Forgetful(Restarting):
    """Leaves its shuffle buffer out of its state, as Hugging Face's streams do."""

    def __iter__(self):
        buffer = []
        for each in super().__iter__():
            buffer.append(each)
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


def own_generator(count, seed=0):
    return DataLoader(numbers(count), 4, shuffle=True, generator=torch.Generator().manual_seed(seed))


def distributed(count):
    return DataLoader(dataset := numbers(count), 4, sampler=DistributedSampler(dataset))
