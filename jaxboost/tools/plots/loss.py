"""The figure of a loss and its derivatives."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxboost.checks import check_integer
from jaxboost.core.objective import PyTree
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.objectives.binding import targets
from jaxboost.tools.bare_loss import bind_unpadded, evaluate, rows_of, take_rows
from jaxboost.tools.plots.canvas import legend, panels
from jaxboost.training.initialize import initialize, new_runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS = 401
MAX_ROWS = 5


def plot_loss(
    loss: Loss | Callable[..., Array],
    y: object,
    *,
    scores: ArrayLike | None = None,
    output: int = 0,
) -> "Figure":
    """The loss, g and h against the raw score, as `fit` computes them, for a few typical rows.

    Args:
        loss, y: as in `fit`. The loss must be one of a single row.
        scores: the raw scores to draw; by default a range about f0, which a dashed line marks.
        output: which score to move, if there are several. The others stay at f0.
    """
    loss = as_loss(loss)
    if loss.over != "row":
        raise ValueError(
            f'plot_loss draws single rows, which a loss with over="{loss.over}" does not have.'
        )
    output = check_integer("output", output, 0, loss.n_outputs - 1)
    rows = rows_of(y)
    with jax.enable_x64(True):
        bound, _, f0 = initialize(loss, rows, np.dtype(float), new_runner())
        all_targets = targets(loss, rows, float)
        index = _typical_rows(all_targets)

        def curves_on(grid: np.ndarray) -> np.ndarray:
            """The loss, g and h, as [3, grid, rows]."""
            pairs = np.tile(index, len(grid))
            objective = bind_unpadded(bound.binder, take_rows(all_targets, pairs), len(pairs))
            f = np.repeat(f0[:, None], len(pairs), axis=1)
            f[output] = np.repeat(grid, len(index))
            values, g, h = evaluate(objective, f)
            return np.stack([values, g[output], h[output]]).reshape(3, len(grid), len(index))

        if scores is None:
            grid = _default_scores(curves_on, f0[output])
        else:
            grid = np.sort(np.ravel(scores).astype(float))
        curves = curves_on(grid)

    figure, all_axes = panels(3)
    xlabel = "raw score f" if loss.n_outputs == 1 else f"raw score f[{output}]"
    for axes, values, name in zip(all_axes, curves, ("loss", "g", "h"), strict=True):
        lines = axes.plot(grid, values)
        axes.axvline(f0[output], color="gray", linestyle="--", linewidth=1)
        axes.set(xlabel=xlabel, ylabel=name)
    labels = [_describe(all_targets, row) for row in index]
    legend(all_axes[0], dict(zip(labels, lines, strict=True)))
    return figure


def _typical_rows(y: PyTree) -> np.ndarray:
    """One row for each target if there are few, else rows from the 5th to the 95th percentile."""
    table = np.hstack([column.reshape(len(column), -1) for column in jax.tree.leaves(y)])
    _, first, counts = np.unique(table, axis=0, return_index=True, return_counts=True)
    if len(first) <= MAX_ROWS:
        return first
    ranks = len(table) * np.linspace(0.05, 0.95, MAX_ROWS)
    return first[np.unique(np.searchsorted(np.cumsum(counts), ranks))]


def _default_scores(curves_on: Callable[[np.ndarray], np.ndarray], f0: float) -> np.ndarray:
    """Half as far again as the rows' own minima lie from f0, or ±5 if they have none."""
    steps = np.geomspace(1e-12, 1e12, POINTS)
    steps = np.concatenate([-steps[::-1], steps])
    values = np.nan_to_num(curves_on(f0 + steps)[0], nan=np.inf)
    rises_both_ways = np.minimum(values[0], values[-1]) > values.min(axis=0)
    furthest = abs(steps[values.argmin(axis=0)])[rises_both_ways].max(initial=0)
    half_width = 1.5 * furthest if furthest > 1e-9 * max(1, abs(f0)) else 5
    return f0 + half_width * np.linspace(-1, 1, POINTS)


def _describe(y: PyTree, row: int) -> str:
    columns = y if isinstance(y, dict) else {"y": y}
    parts = []
    for name, column in columns.items():
        values = " ".join(f"{value:.6g}" for value in np.ravel(column[row]))
        parts.append(f"{name} = {values}")
    return ", ".join(parts)
