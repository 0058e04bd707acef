"""The processes of a run, before Lightning has joined them and after it is done."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

_SHARED = "TN_LIGHTNING_RUN_FOLDER"
_PARENT = os.getppid()


def is_first() -> bool:
    """Tell whether this is the process of rank 0, under any launcher."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "SLURM_PROCID", "NODE_RANK"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def is_left_to_speak() -> bool:
    """Tell whether to print a mistake. The first process does; if it has met the same, it ends the others."""
    for _ in range(0 if is_first() else 100):
        if os.getppid() != _PARENT:
            return False
        time.sleep(0.1)
    return True


def _torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def launcher_settings(strategy: Any) -> dict[str, Any]:
    """Give the Trainer's arguments that follow from how the processes start."""
    settings: dict[str, Any] = {}
    # Spawned processes would take their meters and their state with them before the report.
    if isinstance(strategy, str) and strategy.startswith(("ddp_spawn", "ddp_fork")):
        settings["strategy"] = re.sub("_spawn|_fork", "", strategy)
    if _torchrun_size() > 1:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        settings |= {"devices": local, "num_nodes": _torchrun_size() // local}
    return settings


def agree(choose: Callable[[], str], guess: str) -> str:
    """Have the first process choose the run's folder, and tell the others. Those out of reach guess."""
    if _torchrun_size() > 1:
        from torch.distributed import rendezvous

        store, rank, _ = next(rendezvous("env://"))
        key = f"{_SHARED}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        if rank == 0:
            store.set(key, os.fsencode(choose()))
        return os.fsdecode(store.get(key))
    # The processes that Lightning starts inherit the environment.
    if is_first():
        os.environ[_SHARED] = choose()
    return os.environ.get(_SHARED, guess)
