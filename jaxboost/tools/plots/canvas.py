"""What all the figures share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D


def panels(count: int) -> tuple["Figure", list["Axes"]]:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    inches = 4.2 * count, 3.6
    figure, grid = plt.subplots(1, count, figsize=inches, layout="constrained", squeeze=False)
    for axes in grid[0]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, list(grid[0])


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def legend(axes: "Axes", lines: Mapping[str, "Line2D"]) -> None:
    """Labels are set afterwards, since matplotlib before 3.10 drops any that begin with "_"."""
    if lines:
        texts = axes.legend(list(lines.values()), ["line"] * len(lines), frameon=False).get_texts()
        for text, label in zip(texts, lines, strict=True):
            text.set_text(literal(label))
