"""The figure of a loss and its derivatives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxboost.checks import check_integer
from jaxboost.training.dataset import Dataset
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.objectives.objective import Objective
from jaxboost.tools.plots.canvas import legend, panels
from jaxboost.training.options import Options
from jaxboost.training.setup import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS = 401
_MOST_ROWS = 5


def plot_loss(
    loss: Loss | Callable[..., Any], y: Any, *, scores: Any = None, output: int = 0
) -> "Figure":
    """The loss, g and h against the raw score, as `fit` computes them, for a few rows across the range of y.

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
    columns = list(y.values()) if isinstance(y, dict) else [y]
    if not columns or not np.ndim(columns[0]):
        raise ValueError(f"y must have one entry per row, as in [0, 1]; got {y!r}.")
    data = Dataset(np.zeros((len(columns[0]), 1)), y)
    rows = _typical_rows(data.rows.y)
    with jax.enable_x64(True):
        setup = prepare(loss, data, Options(dtype="float64"))
        objective, f0 = setup.problem.objective, setup.model.constant
        grid = (
            _default_scores(objective, f0, output, rows)
            if scores is None
            else np.sort(np.ravel(scores) * 1.0)
        )
        curves = _curves(objective, f0, output, rows, grid)
    figure, row = panels(3)
    for axes, values, name in zip(row, curves, ("loss", "g", "h"), strict=True):
        lines = axes.plot(grid, values)
        axes.axvline(f0[output], color="gray", linestyle="--", linewidth=1)
        axes.set(xlabel="raw score f" + f"[{output}]" * (loss.n_outputs > 1), ylabel=name)
    legend(row[0], {_describe(data.rows.y, i): line for i, line in zip(rows, lines, strict=True)})
    return figure


def _typical_rows(y: Any) -> np.ndarray:
    """One row for each target if there are few, else rows from the 5th to the 95th percentile."""
    table = np.hstack([column.reshape(len(column), -1) for column in jax.tree.leaves(y)])
    _, first, counts = np.unique(table, axis=0, return_index=True, return_counts=True)
    if len(first) <= _MOST_ROWS:
        return first
    return first[
        np.unique(
            np.searchsorted(np.cumsum(counts), len(table) * np.linspace(0.05, 0.95, _MOST_ROWS))
        )
    ]


def _default_scores(
    objective: Objective, f0: np.ndarray, output: int, rows: np.ndarray
) -> np.ndarray:
    """Half as far again as the rows' own minima lie from f0, or ±5 if they have none, as with classes."""
    steps = np.geomspace(1e-12, 1e12, _POINTS)
    steps = np.concatenate([-steps[::-1], steps])
    values = np.nan_to_num(_curves(objective, f0, output, rows, f0[output] + steps)[0], nan=np.inf)
    rises_both_ways = np.minimum(values[0], values[-1]) > values.min(axis=0)
    reach = abs(steps[values.argmin(axis=0)])[rises_both_ways].max(initial=0)
    return f0[output] + np.linspace(-1, 1, _POINTS) * (
        1.5 * reach if reach > 1e-9 * max(1, abs(f0[output])) else 5
    )


def _curves(
    objective: Objective, f0: np.ndarray, output: int, rows: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """The loss, g and h, as [3, grid, rows]."""
    index, scores = np.tile(rows, len(grid)), np.repeat(f0[:, None], len(grid) * len(rows), axis=1)
    scores[output] = np.repeat(grid, len(rows))
    y = jax.tree.map(lambda column: np.asarray(column)[index], objective.y)
    values, (g, h) = jax.device_get(
        _evaluate(objective.replace(y=y, weight=np.ones(len(index))), scores)
    )
    return np.stack([values, g[output], h[output]]).reshape(3, len(grid), len(rows))


@jax.jit
def _evaluate(objective: Objective, scores: jax.Array) -> Any:
    return objective.losses(scores), objective.derivatives(scores)


def _describe(y: Any, row: int) -> str:
    named = y if isinstance(y, dict) else {"y": y}
    values = (
        " ".join(f"{value:.6g}" for value in np.ravel(column[row])) for column in named.values()
    )
    return ", ".join(f"{name} = {value}" for name, value in zip(named, values, strict=True))
