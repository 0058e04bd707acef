"""A dataset for configs that bring their own arrays."""

import os
import zipfile
from pathlib import Path

import numpy as np

from ..data import TensorDataset


def read_npz(path: str | os.PathLike[str], fields: dict[str, str] | None = None) -> TensorDataset:
    """Read the arrays of a file from `numpy.savez` as a dataset's fields. Nothing in it is unpickled.

    Args:
        path: The file. Its arrays share their first axis. Those in float64 become float32, as networks are.
        fields: The array for each field, as in `{"input": "x", "target": "y"}`; by default each by its name.

    Returns:
        A dataset whose samples are mappings of those fields.

    Example:
        >>> np.savez("points.npz", x=np.zeros((5, 2)), y=np.arange(5))
        >>> read_npz("points.npz", {"input": "x", "target": "y"})[3]["target"].item()
        3
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                names = fields or {name: name for name in archive.files}
                if missing := sorted(set(names.values()) - set(archive.files)):
                    raise ValueError(f"it has {', '.join(archive.files)}, but no {', '.join(missing)}")
                arrays = {field: archive[name] for field, name in names.items()}
        except (zipfile.BadZipFile, ValueError) as error:
            raise ValueError(f"{path}: cannot read its arrays: {error}.") from None
    return TensorDataset(
        {name: each.astype(np.float32) if each.dtype == np.float64 else each for name, each in arrays.items()}
    )
