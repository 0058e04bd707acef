"""The contract check for log views."""

import contextlib
import copy
import io
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from ..log.view import LogView, Record
from .promises import pickled, promise, require, same, sandbox

_RECORDS = (
    {"step": 0, "loss": 0.5, "count": 3},
    {"step": 1, "loss": float("nan"), "rate": float("inf"), "done": True, "nothing": None},
    {"note": 'naïve, "quoted"\n\x1b[0m', "curve": [1, 2.5], "parts": {"a": 1}},
)


def check_log_view(make: Callable[[Path], LogView]) -> None:
    """Check that a view takes every kind of record, changes none, pickles, reopens and appends.

    Args:
        make: Builds the view, anew on each call, given a folder for whatever files it writes.

    Example:
        >>> check_log_view(lambda folder: tnl.JsonView(folder / "log.jsonl"))
    """

    def write(view: LogView) -> None:
        for values in _RECORDS:
            record = Record(copy.deepcopy(values))
            view.write(record)
            same(record, values, where="the record")

    with sandbox() as folder, contextlib.redirect_stdout(io.StringIO()):

        def contents() -> dict[Path, bytes]:
            return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

        with promise("A view must open nothing in its constructor, which runs in every process"):
            view = make(folder)
            require(isinstance(view, LogView), f"{view!r} is no LogView")
            require(not contents(), "it has made a file")
        try:
            with promise("A view must take any plain values and messages, and leave the record unchanged"):
                view.close()
                view.hyperparameters({"lr": 0.1, "network": "Linear"})
                view.status("started", datetime.now().astimezone())
                write(view)
            with promise("A view must survive pickling at any time"):
                pickled(view)
            with promise("A view may be closed twice, and must then open again to write"):
                view.close()
                view.close()
                write(view)
        finally:
            view.close()
        with promise("A view must append to what an earlier run has left"):
            before, view = contents(), make(folder)
            view.write(Record(step=2, loss=0.25))
            view.close()
            after = contents()
            for path, content in before.items():
                require(after.get(path, b"").startswith(content), f"{path.name} has lost what it held")
