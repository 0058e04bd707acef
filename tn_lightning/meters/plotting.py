"""Draw curves and confusion matrices. matplotlib takes long to import, so that waits for the first plot."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._internal.arrays import as_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

Plot = tuple["Figure | SubFigure", "Axes"]

_MOST_NAMED = 40
_MOST_WRITTEN = 12
_LONGEST_NAME = 20


def confusion_figure(matrix: Tensor | np.ndarray, class_names: Sequence[str] | None = None) -> "Figure":
    """Draw a confusion matrix on a new figure that pyplot does not know of.

    Args:
        matrix: Counts or shares, with targets as rows and predictions as columns.
        class_names: A name for each class.

    Returns:
        A figure large enough to give each class a label, or with many classes a pixel.
    """
    from matplotlib.figure import Figure

    classes = len(matrix)
    if classes <= _MOST_NAMED:
        longest = max(len(_shortened(str(name))) for name in class_names or [""])
        inches = max(3.8, 1 + 0.14 * classes) + 0.06 * longest
    else:
        inches = 3.2 + min(classes, 1200) / 100
    figure = Figure((inches, inches), dpi=100, layout="tight")
    draw_confusion(figure.subplots(), matrix, class_names)
    return figure


def draw_confusion(ax: "Axes | None", matrix: Tensor | np.ndarray, names: Sequence[str] | None) -> Plot:
    """Shade each cell by its share of its row; with few classes, add their names and the cells' values."""
    from matplotlib.colors import PowerNorm

    ax, values = _axes(ax), as_array(matrix)
    sums = values.sum(1, keepdims=True)
    shares = values / np.where(sums > 0, sums, 1)
    # The square root keeps rare mistakes visible.
    image = ax.imshow(shares, "Blues", PowerNorm(0.5, 0, 1), interpolation="nearest")
    ax.set(xlabel="Prediction", ylabel="Target")
    ax.grid(False)
    if len(values) <= _MOST_NAMED:
        labels = [_shortened(str(name)) for name in names or range(len(values))]
        style: dict[str, Any] = {"fontsize": 8, "parse_math": False, "usetex": False}
        ax.set_xticks(range(len(values)), labels, rotation=90 if max(map(len, labels)) > 1 else 0, **style)
        ax.set_yticks(range(len(values)), labels, rotation=0, **style)
    if len(values) > _MOST_WRITTEN:
        ax.figure.colorbar(image, ax.inset_axes((1.02, 0, 0.03, 1)), label="Share of the target's row")
        return ax.figure, ax
    digits = 0 if np.array_equal(values, values.round()) else 2
    texts = {cell: f"{values[cell]:.{digits}f}" for cell in zip(*values.nonzero(), strict=True)}
    size = min(10, 270 / len(values) / max([3, *map(len, texts.values())]))
    for (row, column), text in texts.items():
        color = "white" if shares[row, column] > 0.35 else "black"
        ax.text(column, row, text, ha="center", va="center", color=color, size=size, in_layout=False)
    return ax.figure, ax


def draw_curves(
    ax: "Axes | None", lines: Mapping[str, tuple[Tensor, Tensor]], x: str, y: str, style: str = "default"
) -> Plot:
    """Draw named lines in the unit square."""
    ax = _axes(ax)
    for name, line in lines.items():
        ax.plot(*map(as_array, line), drawstyle=style, label=name)
    ax.set(xlabel=x, ylabel=y, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    if 0 < len(lines) <= _MOST_WRITTEN:
        ax.legend()
    return ax.figure, ax


def _axes(ax: "Axes | None") -> "Axes":
    """Return `ax`, or those of a new pyplot figure, which `pyplot.show` shows as it does torchmetrics'."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
