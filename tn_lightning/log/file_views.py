"""The views that write lines to a file or to standard output."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .keys import POSITION, Keys
from .lines import LineFile
from .values import json_line, one_line
from .view import LogView, Record

Format = str | Callable[[Any], str]


class _LineView(LogView):
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        keys: Sequence[str] | None = None,
        every_rank: bool = False,
    ) -> None:
        owner = type(self).__name__
        self.every_rank = every_rank
        self._selection = None if keys is None else Keys(keys, owner)
        self.keys = None if self._selection is None else self._selection.names
        self._file = None
        if path is not None:
            if not isinstance(path, str | os.PathLike):
                raise TypeError(f"{owner}: the first argument is a file's path, not {path!r}; name keys=.")
            self._file = LineFile(Path(path).expanduser().absolute())
            self.folder = self._file.path.parent
            if self._file.path.is_dir():
                raise IsADirectoryError(f"{owner}: {self._file.path} is a folder; name a file in it.")

    def _shown(self, record: Record) -> Mapping[str, Any]:
        if self._selection is None:
            return record
        shown = self._selection.select(record)
        return {} if shown.keys() <= POSITION and not record.keys() <= POSITION else shown

    def _append(self, line: str) -> None:
        if self._file is not None:
            self._file.append(line)
            return
        encoding = sys.stdout.encoding or "utf-8"
        # Through tqdm, so that the line is not run together with a progress bar.
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), nolock=True)
        sys.stdout.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class JsonView(_LineView):
    """Writes one JSON object per flush, a line each.

    Every line is strict JSON: NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity",
    which `float` reads back, and tensors are numbers or nested lists.

    Args:
        path: The file to append to. Standard output if None.
        keys: The keys to write, where `*` stands for any text. All of the Log's if None.
        every_rank: Write in every process of a distributed job, and not on rank 0 alone.

    Example:
        >>> tnl.Log(on_flush=tnl.JsonView()).set(loss=float("nan")).flush(step=3)
        {"step": 3, "loss": "NaN"}
    """

    def write(self, record: Record) -> None:
        if shown := self._shown(record):
            self._append(json_line(shown))


class TextView(_LineView):
    """Writes one line per flush, such as `step 50 | loss 0.1234 | error 7.5`.

    Line breaks and control characters are escaped, and text that holds the separator is quoted.

    Args:
        path: The file to append to. Standard output if None.
        keys: The keys to write, where `*` stands for any text. All of the Log's if None.
        format: A mapping from keys to formats, a list in the order of `keys`, or one format for every
            value but the step and epoch. A format is `".3f"`, `"{:.1f} ms"`, `"%5.2f"` or a function of the
            value. A value that its format string does not suit, such as None, is written as it is.
        separator: What stands between two fields.
        every_rank: Write in every process of a distributed job, and not on rank 0 alone.

    Example:
        >>> view = tnl.TextView(format={"error": "{:.1f}%"})
        >>> tnl.Log(on_flush=view).set(loss=0.25, error=7.31).flush()
        loss 0.25 | error 7.3%
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        keys: Sequence[str] | None = None,
        format: Mapping[str, Format] | Sequence[Format] | Format | None = None,
        separator: str = " | ",
        every_rank: bool = False,
    ) -> None:
        super().__init__(path, keys=keys, every_rank=every_rank)
        if not separator.replace("\t", " ").isprintable():
            raise ValueError(f"TextView: the separator {separator!r} would break the line; try ' | '.")
        if isinstance(format, str) or callable(format):
            format = {"*": format, "step": _default, "epoch": _default}
        elif isinstance(format, Sequence):
            if keys is None or len(keys) != len(format):
                raise ValueError(
                    f"TextView: a list of {len(format)} formats needs as many keys=, not {keys}; "
                    "or map each key to its format."
                )
            format = dict(zip(keys, format, strict=True))
        self._formats = {key: _formatter(key, spec) for key, spec in (format or {}).items()}
        self._formatted = Keys(self._formats, "TextView")
        self._separator = separator

    def write(self, record: Record) -> None:
        if shown := self._shown(record):
            self._append(self._separator.join([self._field(key, value) for key, value in shown.items()]))

    def _field(self, key: str, value: Any) -> str:
        name = self._formatted.declaration(key)
        text = _default(value) if name is None else str(self._formats[name](value))
        if isinstance(value, str) and (self._separator.strip() or self._separator) in text:
            text = repr(text)
        return one_line(f"{key} {text}")


class StatusView(_LineView):
    """Writes each message of `Log.status` at once, on one line after its time.

    Args:
        path: The file to append to. Standard output if None.
        every_rank: Write in every process of a distributed job, and not on rank 0 alone.

    Example:
        >>> tnl.Log(on_set=tnl.StatusView()).status("training starts")
        2... | training starts
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, every_rank: bool = False) -> None:
        super().__init__(path, every_rank=every_rank)

    def write(self, record: Record) -> None:
        """Leave records to the other views."""

    def status(self, message: str, time: datetime) -> None:
        self._append(stamped(one_line(message), time))


def stamped(message: str, time: datetime) -> str:
    """Put the time before a message."""
    return f"{time.isoformat(' ', 'seconds')} | {message}"


def _default(value: Any) -> str:
    if isinstance(value, float):
        # Lightning logs counts as floats; they keep all their digits.
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return _each(_default, value) if isinstance(value, list | dict) else str(value)


def _each(write: Callable[[Any], str], values: list[Any] | dict[str, Any]) -> str:
    texts = (
        repr(item) if isinstance(item, str) else write(item)
        for item in (values.values() if isinstance(values, dict) else values)
    )
    if isinstance(values, dict):
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in zip(values, texts, strict=True)) + "}"
    return "[" + ", ".join(texts) + "]"


def _formatter(key: str, spec: Format) -> Callable[[Any], str]:
    if callable(spec):
        return spec
    for example in (0, 0.0, ""):
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            _fill(spec, example)
            return partial(_apply, spec)
    raise ValueError(f"TextView: {spec!r} is no format for {key!r}; write '.3f', '{{:.3f}}' or '%.3f'.")


def _fill(spec: str, value: Any) -> str:
    if "{" in spec:
        return spec.format(value)
    return spec % (value,) if "%" in spec[:-1] else format(value, spec)


def _apply(spec: str, value: Any) -> str:
    if isinstance(value, list | dict):
        return _each(partial(_apply, spec), value)
    try:
        return _fill(spec, value)
    except (ValueError, TypeError, OverflowError):
        return _default(value)
