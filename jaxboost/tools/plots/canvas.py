"""What all the figures share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def panels(count: int) -> tuple["Figure", list["Axes"]]:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    figure, grid = plt.subplots(
        1, count, figsize=(4.2 * count, 3.6), layout="constrained", squeeze=False
    )
    for axes in grid[0]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, list(grid[0])


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def legend(axes: "Axes", lines: Mapping[str, Any]) -> None:
    """The labels are set afterwards, since matplotlib before 3.10 drops any that begin with an underscore."""
    if lines:
        texts = axes.legend(list(lines.values()), ["line"] * len(lines), frameon=False).get_texts()
        for text, label in zip(texts, lines, strict=True):
            text.set_text(literal(label))


def frame_descent(axes: "Axes", curves: list[np.ndarray]) -> None:
    """Limits the view to where the curves descend, so that one that diverges does not flatten the rest."""
    finite = [curve[np.isfinite(curve)] for curve in curves if np.isfinite(curve).any()]
    if finite:
        low, start = min(map(np.min, finite)), np.median([curve[0] for curve in finite])
        high = min(max(map(np.max, finite)), start + (start - low) / 2)
        if high > low:
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
