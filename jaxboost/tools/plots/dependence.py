"""Partial dependence (Friedman, 2001, section 8.2)."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxboost import links
from jaxboost.checks import check_columns, check_integer
from jaxboost.data.partition import sample_rows
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.data.sparse import Matrix, SparseTable
from jaxboost.model.model import Model
from jaxboost.tools.plots.canvas import legend, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LEVELS = 20  # of a category, the most common are shown


def plot_partial_dependence(
    model: Model,
    X: object,
    features: int | str | Iterable[int | str],
    *,
    raw: bool = False,
    base_margin: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    points: int = 50,
    max_rows: int = 2000,
) -> "Figure":
    """For each feature, the mean prediction over X's rows as that feature alone is varied.

    There is a panel for each feature, and a line for each output.

    Args:
        features: one column or several, by name or position.
        raw, base_margin: as in `model.predict`.
        sample_weight: the rows' weights in the mean.
        points: how many quantiles of a numeric feature to try, from the 1st to the 99th percentile.
        max_rows: of a longer X, a fixed random sample is used.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jb.Model, as fit returns; got {type(model).__name__}.")
    model.require_margin(base_margin)
    model, schema = model.on_host(), model.schema
    is_one = isinstance(features, str) or not isinstance(features, Iterable)
    given = check_columns("features", [features] if is_one else features)
    columns = [schema.position(column, "features") for column in given]
    if not columns:
        raise ValueError("features must name one or more columns.")
    points = check_integer("points", points, 2)

    rows = Rows.of(X, None, sample_weight, base_margin)
    sample = sample_rows(0, len(rows), len(rows), check_integer("max_rows", max_rows, 1))
    index = np.arange(len(rows))[sample]
    matrix = model.matrix_of(rows.table[index])
    start = model.constant + margin_scores(rows.margin, len(rows), model.n_outputs)[index]
    weight = None if rows.weight is None else rows.weight[index]

    def mean_prediction(column: int, value: float) -> np.ndarray:
        scores = start + model.learner_sums(_with_column(matrix, column, value))
        return np.average(links.apply(None if raw else model.link, scores), 0, weight)

    grids = [_grid(model, column, _column(matrix, column), points) for column in columns]
    figure, row = panels(len(columns))
    for axes, column, grid in zip(row, columns, grids, strict=True):
        means = np.array([mean_prediction(column, value) for value in grid])
        _draw(axes, model, column, grid, means)
    row[0].set_ylabel("mean raw score" if raw else "mean prediction")
    if model.n_outputs > 1:
        legend(row[0], dict(zip(_output_names(model), row[0].lines, strict=True)))
    return figure


def _column(matrix: Matrix, column: int) -> np.ndarray:
    if isinstance(matrix, SparseTable):
        return matrix.dense_columns([column])[:, 0].astype(float)
    return matrix[:, column].astype(float)


def _with_column(matrix: Matrix, column: int, value: float) -> Matrix:
    if isinstance(matrix, SparseTable):
        return matrix.with_columns({column: np.full(len(matrix), value)})
    varied = matrix.astype(float)
    varied[:, column] = value
    return varied


def _grid(model: Model, column: int, values: np.ndarray, points: int) -> np.ndarray:
    values = values[np.isfinite(values)]
    if not len(values):
        raise ValueError(f"X has no known value of {model.schema.labels[column]!r} to plot.")
    distinct, counts = np.unique(values, return_counts=True)
    if model.schema.kinds[column] == "category":
        return np.sort(distinct[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
    if len(distinct) <= points:
        return distinct
    return np.unique(np.quantile(values, np.linspace(0.01, 0.99, points), method="nearest"))


def _draw(axes: "Axes", model: Model, column: int, grid: np.ndarray, means: np.ndarray) -> None:
    kind, label = model.schema.kinds[column], model.schema.labels[column]
    if kind == "category":
        names = [literal(model.schema.levels[column][int(code)]) for code in grid]
        axes.plot(range(len(grid)), means, "o")
        axes.set_xticks(range(len(grid)), names, rotation=45, ha="right")
    elif kind == "time":
        axes.plot(grid.astype(np.int64).astype("datetime64[us]"), means)
        axes.tick_params("x", labelrotation=45)
    elif kind == "duration":
        axes.plot(grid / 1e6, means)
        label += " (seconds)"
    else:
        axes.plot(grid, means)
    axes.set_xlabel(literal(label))


def _output_names(model: Model) -> list[str]:
    if model.schema.classes is not None:
        return [str(label) for label in model.schema.classes]
    return [f"output {k}" for k in range(model.n_outputs)]
