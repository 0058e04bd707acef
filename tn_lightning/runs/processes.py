"""The processes of a run, before Lightning has joined them and after it is done."""

import contextlib
import gc
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from .._internal import rng
from .._internal.distributed import in_process_group, is_rank_zero
from ..config.errors import ConfigError

_SHARED = "TN_LIGHTNING_RUN_FOLDER"
_PARENT = os.getppid()


@contextlib.contextmanager
def torch_restored() -> Iterator[None]:
    """Put back what a run and its Trainer set in torch, and end the process group if they have made one."""
    had_group, restore_generators = in_process_group(), rng.save_point()
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        restore_generators()
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        if in_process_group() and not had_group:
            dist.destroy_process_group()
            gc.collect()  # A gloo thread that outlives Python aborts the process.


def is_left_to_speak() -> bool:
    """Return whether to print a mistake. Rank 0 does; if it has met the same, it ends the others."""
    for _ in range(0 if is_rank_zero() else 100):
        if os.getppid() != _PARENT:
            return False
        time.sleep(0.1)
    return True


def _torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def as_launched(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with the Trainer's arguments that follow from how the processes start."""
    trainer = config.get("trainer") or {}
    if not isinstance(trainer, dict):
        return dict(config)
    settings: dict[str, object] = {}
    # Spawned processes would take their meters and their state with them before the report.
    if str(trainer.get("strategy")).startswith(("ddp_spawn", "ddp_fork")):
        settings["strategy"] = re.sub("_spawn|_fork", "", trainer["strategy"])
    if _torchrun_size() > 1:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        settings |= {"devices": local, "num_nodes": _torchrun_size() // local}
    return {**config, "trainer": trainer | settings}


def check_rank(trainer: Trainer) -> None:
    """Refuse a Trainer that takes itself for rank 0 in another rank's process, and would write its files."""
    if trainer.is_global_zero and not is_rank_zero():
        raise ConfigError(
            "trainer.devices: the launcher has started several processes, but each would train alone; give "
            "--trainer.devices and --trainer.num_nodes as the job has them."
        )


def agree(choose: Callable[[], str], guess: str, is_sure: bool) -> str:
    """Have rank 0 choose the run's folder, and tell the others. Those that are sure or out of reach guess."""
    if _torchrun_size() > 1:
        store, rank, _ = next(dist.rendezvous("env://"))
        key = f"{_SHARED}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        if rank == 0:
            store.set(key, os.fsencode(choose()))
        # After a node was replaced, its count of restarts is not that of the others.
        return guess if is_sure else os.fsdecode(store.get(key))
    # The processes that Lightning starts inherit the environment.
    if is_rank_zero():
        os.environ[_SHARED] = choose()
    return os.environ.get(_SHARED, guess)
