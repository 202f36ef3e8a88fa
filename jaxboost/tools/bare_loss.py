"""A loss on targets alone, with no table and no padding, as `check_loss` and `plot_loss` see it."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.groups import bucket_shapes, lay_out_groups
from jaxboost.data.rows import Rows
from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.objectives.binding import Binder


def rows_of(y: object, group: object = None) -> Rows:
    column = next(iter(y.values()), ()) if isinstance(y, Mapping) else y
    shape = np.shape(column)  # type: ignore[arg-type]
    if not shape or not shape[0]:
        raise ValueError(
            f"y must be an array, or a dict of arrays, with one entry per row; got {y!r}."
        )
    return Rows.of(np.empty((shape[0], 0)), y, group=group)


def take_rows(y: PyTree, index: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: column[index], y)


def bind_unpadded(
    binder: Binder, y: PyTree, n_rows: int, group: np.ndarray | None = None
) -> Objective:
    """The objective in which every row has weight 1."""
    groups = None
    if binder.loss.over == "group" and group is not None:
        groups = lay_out_groups(group, bucket_shapes([np.bincount(group)]), n_rows)
    return binder.bind(y, jax.device_put(np.ones(n_rows, binder.dtype)), n_rows, groups=groups)


def evaluate(objective: Objective, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The losses [units], and g and h [outputs, rows]."""
    return jax.device_get(_evaluate(objective, scores))


@functools.partial(jax.jit, compiler_options=FAST_COMPILE_OPTIONS)
def _evaluate(objective: Objective, scores: Array) -> tuple[Array, Array, Array]:
    return objective.losses(scores), *objective.derivatives(scores)
