"""Files fetched once, and kept only if their checksums are right."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import pooch


@dataclass(frozen=True)
class Download:
    """A set of published files.

    Args:
        url: The address of the folder that holds them.
        sha256: Each file's name, and its SHA-256 in hexadecimal.

    Example:
        >>> _ = Path("notes.txt").write_bytes(b"already here")
        >>> checksums = {"notes.txt": hashlib.sha256(b"already here").hexdigest()}
        >>> [file.name for file in Download("https://example.org/set", checksums).fetch(Path("."))]
        ['notes.txt']
    """

    url: str
    sha256: dict[str, str]

    def __post_init__(self) -> None:
        for name, checksum in self.sha256.items():
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"Download: {name!r} is not allowed; give a file's name, without a path.")
            if not re.fullmatch(r"[0-9a-fA-F]{64}", str(checksum)):
                raise ValueError(f"Download: the SHA-256 of {name} must have 64 hexadecimal digits.")

    def fetch(self, folder: Path | None = None) -> list[Path]:
        """Download the files that are missing, and check all.

        A file gets its name only when it is whole and checked, and none is ever replaced.

        Args:
            folder: By default, one for this set of files in the user's cache.

        Returns:
            The files' paths.

        Raises:
            OSError: If a transfer fails, or a file's checksum is wrong.
        """
        folder = folder or self._cache()
        for name, checksum in self.sha256.items():
            if (folder / name).exists() and pooch.file_hash(str(folder / name)) != checksum.lower():
                raise OSError(
                    f"{folder / name} differs from the published file. Leave out `download` to read it as "
                    "it is, or delete it to download it again."
                )
        for name, checksum in self.sha256.items():
            if (folder / name).exists():
                continue
            url = f"{self.url.rstrip('/')}/{name}"
            try:
                pooch.retrieve(url, f"sha256:{checksum}", name, folder)
            except (OSError, ValueError) as error:
                raise OSError(
                    f"Cannot download {url}; try again, or give the `path` of a local copy without "
                    f"`download`. The cause: {error}"
                ) from error
        return [folder / name for name in self.sha256]

    def _cache(self) -> Path:
        # Different sets use the same file names.
        key = hashlib.sha256(repr(sorted(self.sha256.items())).encode()).hexdigest()
        return Path(pooch.os_cache("tn-lightning-vision")) / key[:16]


PUBLISHED = {
    "mnist": Download(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
}
