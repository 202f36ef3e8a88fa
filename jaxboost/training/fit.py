"""The entry point."""

from collections.abc import Callable
from typing import Any

import jax

from jaxboost.losses.loss import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.sharding.shards import Shards
from jaxboost.training.loop import Loop
from jaxboost.training.options import Options
from jaxboost.training.setup import prepare, training_data


def fit(loss: Loss | Callable[..., Any], X: Any, y: Any = None, **options: Any) -> Model:
    """Boost trees on any loss written in JAX.

    Args:
        loss: `loss(y, f)` for one row, or a `Loss`.
        X: a 2-D array, a pandas or polars frame, or a `Dataset`.
        y: an array, or a dict of arrays, with one entry per row.
        **options: `method`, `n_estimators`, `learning_rate` and the others in docs/api.md.

    Raises:
        ValueError, TypeError: before training, for a bad argument, bad data or a loss JAX cannot trace.
        TrainingError: if a textbook method cannot go on.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> X, y = [[0], [0], [0], [1], [1], [1]], [1.0, 2.0, 9.0, 40.0, 50.0, 99.0]
        >>> model = jb.fit(lambda y, f: jnp.abs(y - f), X, y, n_estimators=1, learning_rate=1)
        >>> model.predict([[0], [1]]).round(6)
        array([ 2., 50.])
    """
    # A mesh that the caller has set for their own arrays must not claim ours.
    with jax.set_mesh(None), Shards.of(options.get("mesh")).peers.together():
        loss, checked = as_loss(loss), Options.of(options)
        data = training_data(X, y, checked, options)
        with jax.enable_x64(True):
            setup = prepare(loss, data, checked)
        return Loop(loss, setup, checked).run()
