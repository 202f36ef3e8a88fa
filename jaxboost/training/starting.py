"""Where a fit starts: f0, the loss's first args and parameters, the default λ, and the model of no rounds."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.kernels.backends import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.model.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.model import Model
from jaxboost.model.recipe import Recipe
from jaxboost.objectives import binding, parameters
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import Constants, Start, scores_at
from jaxboost.objectives.tracing import Program
from jaxboost.sharding.deal import Deal
from jaxboost.training.options import Options

_ALTERNATIONS = 4  # between f0 and whatever depends on it: learnt parameters, or refreshed args
_FIRST_PARAMETER_STEPS = 150


def _first_parameters(kernels: Kernels, objective: Objective, constant: jax.Array) -> Any:
    scores = scores_at(objective, constant)
    start = parameters.begin(objective.params, objective.losses(scores))
    return parameters.learn(kernels, objective, scores, start, _FIRST_PARAMETER_STEPS).params


def find_start(
    kernels: Kernels,
    loss: Loss,
    rows: Rows,
    dtype: np.dtype,
    deal: Deal,
    refresh: Program | None,
    options: Options,
) -> tuple[Objective, Start]:
    """f0, and the objective with the parameters and args that go with it, so that λ is on their scale."""
    init = options.init if options.init_model is None else options.init_model.f0
    constant = np.zeros(loss.n_outputs) if init is None else _given_start(init, loss.n_outputs)
    y, weight = (
        binding.targets(loss, rows, dtype),
        np.ones(len(rows)) if rows.weight is None else rows.weight,
    )

    def refreshed(constant: np.ndarray) -> dict[str, Any]:
        scores = margin_scores(rows.margin, len(rows), loss.n_outputs) + constant
        return (
            {}
            if refresh is None
            else jax.device_get(_call(refresh, y, scores.T.astype(dtype), weight.astype(dtype)))
        )

    args = binding.first_args(loss, refreshed(constant), dtype)
    objective = binding.bind(loss, rows, dtype, deal, args)
    follows = loss.params is not None or args.keys() != (loss.args or {}).keys()
    for _ in range(_ALTERNATIONS if follows and options.init_model is None else 0):
        if init is None:
            constant = Constants(kernels, objective, deal).minimum().constant
        objective = objective.replace(
            args=deal.shards.share(binding.first_args(loss, refreshed(constant), dtype))
        )
        if loss.params is not None:
            params = deal.shards.run(_first_parameters, objective, constant, static=(kernels,))
            objective = objective.replace(params=params)
    constants = Constants(kernels, objective, deal)
    start = constants.minimum() if init is None else constants.at(constant)
    if not (np.isfinite(start.loss) and np.isfinite(start.G_size).all()):
        raise ValueError(
            f"The loss or its gradient is NaN or infinite at the start, f = {start.constant.squeeze()}"
            f"{', and at every other constant tried' if init is None else ''}. Raw scores range over all numbers, "
            "so apply a link inside the loss, as in jnp.exp(f); guard log, sqrt and division against 0 and "
            "negative values; and check that y is finite and in the loss's domain."
        )
    return objective, start


@jax.jit
def _call(program: Program, *arguments: Any) -> Any:
    return program(*arguments)


def _given_start(init: Any, n_outputs: int) -> np.ndarray:
    constant = np.asarray(init)
    if (
        constant.dtype.kind not in "iuf"
        or constant.shape not in ((), (n_outputs,))
        or not np.isfinite(constant).all()
    ):
        raise ValueError(
            f"init must be a finite number, or one for each of the {n_outputs} outputs; got {init!r}."
        )
    return np.full(n_outputs, constant, float)


def _lambdas(
    reg_lambda: float | None, rows: Rows, start: Start, deal: Deal
) -> tuple[np.ndarray, np.ndarray]:
    """One typical row's worth of W and of H, unless λ is given."""
    if reg_lambda is not None:
        return np.full(len(start.h), float(reg_lambda)), np.full(len(start.h), float(reg_lambda))
    peers, place = deal.peers, 0.99 * (deal.total - 1)

    def capped_sum(size: np.ndarray) -> float:
        below, above = peers.ranked(size, [math.floor(place), math.ceil(place)])
        return np.minimum(size, size.dtype.type(below + place % 1 * (above - below))).sum(
            dtype=float
        )

    typical = peers.sum([capped_sum(np.nan_to_num(abs(h), posinf=0)) for h in start.h]) / deal.total
    return np.full(
        len(typical), 1.0 if rows.weight is None else peers.sum(rows.weight.sum()) / deal.total
    ), typical


def first_model(
    loss: Loss,
    data: Dataset,
    deal: Deal,
    options: Options,
    objective: Objective,
    start: Start,
    linear: Linear | None,
) -> Model:
    previous, dtype = options.init_model, np.dtype(objective.weight.dtype)
    lambda_w, lambda_h = _lambdas(options.reg_lambda, data.rows, start, deal)
    recipe = Recipe(
        first_round=0 if previous is None else previous.n_estimators,
        method=options.rules.name,
        line_search=bool(options.line_search),
        multi_strategy=options.multi_strategy,
        hessian=options.hessian,
        reg_lambda=None if options.reg_lambda is None else float(options.reg_lambda),
        lambda_w=lambda_w,
        lambda_h=lambda_h,
        given_init=options.init is not None,
        monotone=any((options.monotone_constraints or {}).values()),
        subsample=float(options.subsample),
        random_state=int(options.random_state),
    )
    own: dict[str, Any] = {
        "schema": data.schema,
        "linear": linear,
        "dtype": dtype,
        "recipe": recipe,
        "needs_margin": data.rows.margin is not None,
        "loss_params": jax.device_get(objective.params),
    }
    if previous is not None:
        history = {key: values[: previous.n_estimators] for key, values in previous.history.items()}
        return dataclasses.replace(previous, history=history, **own)
    constant = start.constant.astype(dtype).astype(float)
    return Model(constant=constant, forest=Forest.empty(), link=loss.link, history={}, **own)
