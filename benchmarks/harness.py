"""Time contenders side by side: interleaved in one process, compared by their medians."""

import logging
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch


def race(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 7, round_seconds: float = 0.02
) -> dict[str, float]:
    """Give each contender's median seconds per call.

    Each is warmed up once. Quick calls are then repeated to fill `round_seconds`, and the contenders take
    turns in every round, so that a drift in the machine's speed reaches them all.
    """
    repeats = {}
    for name, call in contenders.items():
        seconds = _time(call, 1)
        if seconds < 100 * round_seconds:  # The first call may have loaded something.
            seconds = _time(call, 1)
        repeats[name] = max(1, int(round_seconds / seconds))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(_time(call, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _time(call: Callable[[], object], repeats: int) -> float:
    _wait_for_device()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait_for_device()
    return (time.perf_counter() - start) / repeats


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def duration(seconds: float) -> str:
    """Write a time with three significant digits, in the unit that suits it."""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def machine() -> str:
    """Describe what the figures are measured on."""
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cpu = f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}"


def trainer(**options: Any) -> lightning.Trainer:
    """Give a Trainer for one epoch on the CPU; logger, bar and checkpoints must be asked for."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    extras = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    return lightning.Trainer(
        **dict.fromkeys(extras, False) | {"accelerator": "cpu", "devices": 1, "max_epochs": 1} | options
    )


def onnx_session(model: bytes | Path) -> Any:
    """Open a model in ONNX Runtime, on as many threads as torch has. They leave the cores after a run."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
