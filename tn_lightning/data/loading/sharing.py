"""Comparing data between processes, to find out whether and how they can share it."""

from collections.abc import Callable
from enum import Enum

from ..._internal.distributed import all_gather
from ..._internal.splits import check_splits
from .source import Source

# How far the processes read ahead, twice, if their first steps differ.
_COMPARED_STEPS = 128


SAY_HOW = (
    "Pass sharded=True if it gives each process a share of its own, or sharded=False if it gives each of "
    "them all the data."
)


class Sharing(Enum):
    """What a stream gives to several processes."""

    REPLICATED = "All get the same items, and each keeps its turn's."
    DISPATCHED = "All would get the same samples in other orders or forms, so the first reads for all."
    SHARDED = "Each gets a share of its own."


def agree(owner: str, sources: list[Source], seed: int, world: int) -> int:
    """Give the datasets the first process's draws, and return its seed. All processes call this together.

    Raises:
        ValueError: If their splits differ, or the samples of a map-style dataset.
    """
    splits = [each for source in sources for each in source.fingerprints]
    (seed, splits, stacks), *others = all_gather((seed, splits, [each.stack() for each in sources]), world)
    for _, other_splits, _ in others:
        check_splits(splits, other_splits, whose="process 0's")
    for source, stack in zip(sources, stacks, strict=True):
        source.adopt(stack)
    members = all_gather([source.members() for source in sources], world)
    for source, *kinds in zip(sources, *members, strict=True):
        if len(set(kinds)) > 1:
            raise ValueError(
                f"{owner}: `{source.stage}` has other samples, or another order, on another process. Give "
                "every process all the data, with the same seeds; the module shares it out."
            )
        source.agreed = True
    return seed


def find_sharing(read: Callable[[int], tuple[list[int], bool]], world: int, stage: str) -> Sharing:
    """Compare the start of an epoch between the processes, which all call this together.

    The loader goes on checking the answer as it reads.

    Args:
        read: Starts the epoch anew, under the same seed on every process. Given a number of steps, it
            returns their items' checksums and whether the stream has run out.
        world: The number of processes.
        stage: Names the stream in the error.

    Raises:
        ValueError: If the stream's content is random beyond the seed, so that nothing can be compared.
    """
    first, *others = all_gather(read(1), world)
    if all(each == first for each in others):
        return Sharing.REPLICATED
    checksums, ended = read(_COMPARED_STEPS)
    totals, ends = zip(*all_gather((sum(checksums), ended), world), strict=True)
    if all(ends) and len(set(totals)) == 1:
        return Sharing.DISPATCHED
    if sum(all_gather(sum(read(_COMPARED_STEPS)[0]), world)) == sum(totals):
        return Sharing.SHARDED
    raise ValueError(
        f"DataModule: `{stage}` draws from a generator of its own, so there is no telling whether it shards "
        f"itself. {SAY_HOW}"
    )
