"""Read text files as documents."""

import os
import re
import unicodedata
from collections import deque
from pathlib import Path
from typing import Literal

Documents = Literal["paragraphs", "lines", "files", "stream"]

SEPARATORS = {"paragraphs": "\n\n", "lines": "\n", "files": "\n\n", "stream": "\n\n"}
"""What stands between two documents in generated text."""

_BREAKS = {"paragraphs": re.compile(r"\n\s*\n"), "lines": re.compile(r"\n")}


def read_documents(path: str | os.PathLike[str] | None, documents: Documents) -> list[str]:
    """Return the documents of a file, of all files under a folder, or of Python's own help topics."""
    if documents not in SEPARATORS:
        raise ValueError(f"documents is {documents!r}; use one of {', '.join(SEPARATORS)}.")
    texts = [text.strip("\n").rstrip() for text in (_help_topics() if path is None else _texts(Path(path)))]
    texts = [text for text in texts if text]
    if not texts:
        raise ValueError(f"{path}: there is no text in it, it is empty; give a file or a folder with text.")
    if documents == "stream":
        return ["\n".join(texts)]
    if documents == "files":
        return texts
    return [part for text in texts for part in _BREAKS[documents].split(text) if part.strip()]


def _help_topics() -> list[str]:
    from pydoc_data.topics import topics

    # Topics quote one another whole; a paragraph in two of them could be both trained on and scored.
    seen: set[str] = set()
    texts = []
    for topic in topics.values():
        fresh = [
            part for part in dict.fromkeys(_BREAKS["paragraphs"].split(topic.strip())) if part not in seen
        ]
        seen.update(fresh)
        texts.append("\n\n".join(fresh))
    return texts


def _texts(path: Path) -> list[str]:
    path = path.expanduser()
    if not path.is_dir():
        return [_read(path)]
    return [_read(file) for file in sorted(_files(path))]


def _files(folder: Path) -> list[Path]:
    """List the visible files under a folder. Links are followed, and a file with several names comes once."""
    files, seen = [], set()
    own, linked = [folder], deque[Path]()
    while own or linked:  # Links come last, so that one to a part of the folder does not reorder it.
        path = own.pop() if own else linked.popleft()
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        if path.is_dir():
            for each in sorted(each for each in path.iterdir() if not each.name.startswith(".")):
                (linked if each.is_symlink() else own).append(each)
        elif path.is_file():
            files.append(path)
    return files


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}; give the path of a text file or a folder.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: not UTF-8 text (at byte {error.start}); save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{file}: not UTF-8 text (it holds zero bytes); save it as UTF-8.")
    return unicodedata.normalize("NFC", text)
