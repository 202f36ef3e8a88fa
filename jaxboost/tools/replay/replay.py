"""The entry point."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.checks import check_number
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import NAMED
from jaxboost.model.model import Model
from jaxboost.model.traced import Routes, as_floats, read_margin, read_rows
from jaxboost.objectives.objective import Objective
from jaxboost.shapes import next_power
from jaxboost.tools.replay import rounds, search, sums
from jaxboost.tools.replay.binding import bind, is_traced
from jaxboost.tools.replay.constant import refit_constant
from jaxboost.training.round import Plan, Problem

_refit_constant = jax.jit(refit_constant)


def replay(
    model: Model,
    loss: Loss | Callable[..., Any],
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    base_margin: Any = None,
    reg_lambda: Any = None,
    learning_rate: Any = None,
) -> Model:
    """Refit f0 and the leaves on a model's fixed splits, by the method that trained it.

    On the model's own data this gives the model back. For a smooth loss the result has first derivatives
    in `sample_weight`, `base_margin`, `y`, `reg_lambda`, `learning_rate`, and the loss's `args` and
    whatever it closes over. It works in float32 unless JAX's x64 mode is on. Under `jit` or `grad`, score
    the result with `apply`. See docs/differentiating.md.

    Args:
        X: a frame, or numbers as `Model.apply` takes them.
        sample_weight: one for each row; None is 1. A model does not remember its training weights.
        reg_lambda: λ; None is as trained.
        learning_rate: a number, one for each round, or a schedule; None is as trained.

    Returns:
        A model with the same splits, gains and covers, and an empty history.

    Raises:
        ValueError: naming the option or the part of the loss, if it cannot be replayed.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jb.Model, as fit returns; got {type(model).__name__}.")
    loss, dtype = as_loss(loss), jnp.result_type(float)
    _check_replayable(model, loss, sample_weight)
    x = read_rows(model, X)
    if x.ndim != 2 or not len(x):
        raise ValueError(f"X must be 2-D and have rows; got shape {x.shape}.")
    objective = bind(
        loss, y, sample_weight, read_margin(model, base_margin, (len(x), model.n_outputs), dtype).T
    )
    constant, forest = as_floats(model.constant, dtype), model.forest
    if not model.recipe.given_init:
        constant = _refit_constant(objective, constant)
    if model.n_estimators:
        rates, rho = _rates(model, learning_rate, dtype), as_floats(forest.rho, dtype)
        shares = (rho > 0).astype(dtype) if model.recipe.line_search else rho
        values, rho = rounds.run(
            _plan(model), _problem(model, objective, x, reg_lambda), constant, rates, shares
        )
        in_use = np.arange(values.shape[-1]) <= forest.n_splits[:, None]
        values = values.reshape(len(in_use), forest.width, -1).mT[np.nonzero(in_use)]
        forest = dataclasses.replace(forest, rate=rates, rho=rho, value=values)  # type: ignore[arg-type]
    changes: dict[str, Any] = {"constant": constant, "link": loss.link or model.link, "history": {}}
    return dataclasses.replace(
        model, forest=forest, needs_margin=base_margin is not None, **changes
    )


def _check_replayable(model: Model, loss: Loss, sample_weight: Any) -> None:
    recipe, method = model.recipe, NAMED.get(model.recipe.method)
    searched = recipe.method == "treeboost"
    refusals = {
        'base_learner="linear"': model.linear is not None,
        "init_model": recipe.first_round > 0,
        "monotone_constraints": recipe.monotone,
        f"a jb.Method of your own ({recipe.method!r})": method is None
        or model.forest.momentum.any(),
        'method="treeboost" and vector leaves': searched and model.forest.width > 1,
        'method="treeboost" and a loss with over="batch"': searched and loss.over == "batch",
        'a loss with over="group"': loss.over == "group",
        "a loss with params= (close over model.loss_params instead)": loss.params is not None,
        "a loss with refresh= (give it fixed args instead)": loss.refresh is not None,
    }
    for cause, found in refusals.items():
        if found:
            raise ValueError(
                f"replay cannot refit a model with {cause}. Fit one without it to replay."
            )
    if loss.n_outputs != model.n_outputs:
        raise ValueError(
            f"The model has {model.n_outputs} outputs, but the loss has n_outputs={loss.n_outputs}."
        )
    if recipe.method == "natural" and loss.curvature is None:
        raise ValueError(
            'The model was trained with method="natural", so the loss needs its curvature=.'
        )
    if loss.over == "batch" and sample_weight is not None:
        raise ValueError(
            'A loss with over="batch" cannot take sample_weight. Put the weights in y, as a dict entry.'
        )


def _plan(model: Model) -> Plan:
    return Plan(
        kernels=sums,
        method=dataclasses.replace(NAMED[model.recipe.method], step=rounds.recorded_step),
        line_search=model.recipe.line_search,
        full_hessian=model.recipe.hessian == "full" and model.n_outputs > 1,
        vector_leaves=model.forest.width == model.n_outputs,
        sequential=model.recipe.multi_strategy == "sequential" and model.n_outputs > 1,
        first_minimum=search.first_minimum,
    )


def _problem(model: Model, objective: Objective, x: Array, reg_lambda: Any) -> Problem:
    forest, recipe, dtype = model.forest, model.recipe, objective.weight.dtype
    learner: Any = rounds.FixedSplits(
        routes=Routes.of(forest, model.schema.categorical, x.dtype),
        x=x,
        first_leaf=np.cumulative_sum(forest.n_splits + 1, dtype=np.int32, include_initial=True),
        per_round=model.n_outputs // forest.width,
        capacity=next_power(int(forest.n_splits.max()) + 1),
    )
    sizes = np.round(recipe.subsample * np.arange(len(x) + 1)).clip(1).astype(np.int32)
    sampling: Any = rounds.SameSamples(sizes, np.uint32(recipe.random_state))
    given = (recipe.lambda_w, recipe.lambda_h) if reg_lambda is None else (reg_lambda, reg_lambda)
    lambda_w, lambda_h = (
        _numbers("reg_lambda", each, model.n_outputs, "output", dtype) for each in given
    )
    return Problem(objective, None, learner, None, lambda_w, lambda_h, sampling)


def _rates(model: Model, learning_rate: Any, dtype: Any) -> Array:
    if learning_rate is None:
        return as_floats(model.forest.rate, dtype)
    if callable(learning_rate):
        learning_rate = jnp.array([learning_rate(r) for r in range(model.n_estimators)])
    return _numbers("learning_rate", learning_rate, model.n_estimators, "round", dtype)


def _numbers(name: str, values: Any, length: int, each: str, dtype: Any) -> Array:
    if np.shape(values) not in ((), (length,)):
        raise ValueError(
            f"{name} must be a number, or one for each {each} ({length}); got shape {np.shape(values)}."
        )
    for value in () if is_traced(values) else np.ravel(values).tolist():
        check_number(name, value)
    return jnp.broadcast_to(as_floats(values, dtype), length)
