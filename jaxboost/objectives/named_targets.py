"""Decides whether a loss gets a frame of targets as a dict of columns or as a matrix."""

import contextlib

import jax
import jax.numpy as jnp

from jaxboost.losses.loss import Loss


@jax.tree_util.register_static  # so that it also passes into a jitted loss
class _NameRecorder:
    """Stands in for y, and ends the call at its first use, noting whether that was by name."""

    def __init__(self) -> None:
        self.read_by_name = False

    def __getitem__(self, key: object) -> None:
        self.read_by_name |= isinstance(key, str)
        raise TypeError("y holds no values here")

    def __getattr__(self, name: str) -> None:
        self.read_by_name |= name in ("get", "keys", "values", "items")
        raise AttributeError(name)


def reads_names(loss: Loss) -> bool:
    """Whether the loss reads y as in y["time"], and not as in y[0] or y - f."""
    y = _NameRecorder()

    def call_loss() -> None:
        rows = () if loss.over == "row" else (2,)
        mask = [jnp.ones(rows, bool)] if loss.over == "group" else []
        params = [] if loss.params is None else [loss.params]
        loss.fn(y, scores(rows), *mask, *params, **(loss.args or {}))

    def call_refresh() -> None:
        if loss.refresh is not None:
            loss.refresh(y, scores((2,)), jnp.ones(2))

    def scores(rows: tuple[int, ...]) -> jax.Array:
        return jnp.zeros(rows if loss.n_outputs == 1 else (*rows, loss.n_outputs))

    for call in (call_loss, call_refresh):
        # The stand-in makes these calls fail. A real fault in the loss shows when it is traced.
        with contextlib.suppress(Exception):
            jax.eval_shape(call)
    return y.read_by_name
