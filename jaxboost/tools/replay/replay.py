"""The entry point."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxboost import methods
from jaxboost.checks import check_choice, check_number
from jaxboost.core.learner import TreeLearner
from jaxboost.core.method import Method
from jaxboost.core.objective import Objective
from jaxboost.core.round import Problem, RoundLog
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods.checking import first_state
from jaxboost.methods.newton_first import SEARCHED
from jaxboost.methods.output_rates import OUTPUT_RATES, OUTPUT_SHARES
from jaxboost.model.forest import Forest
from jaxboost.model.model import Model
from jaxboost.model.recipe import Recipe
from jaxboost.model.traced import as_floats
from jaxboost.objectives.initial_score import scores_at
from jaxboost.tools.replay.constant import refit_constant
from jaxboost.tools.replay.rounds import FixedTrees, Schedule, refit_rounds
from jaxboost.tools.replay.rows import bind_rows, is_traced
from jaxboost.training.initialize import with_fisher
from jaxboost.training.setup import configure, is_named
from jaxboost.training.subsampling import Sampler, sample_size

_refit_named_rounds = jax.jit(refit_rounds)  # a user's rules are traced anew in each call


def replay(
    model: Model,
    loss: Loss | Callable[..., Array],
    X: object,
    y: object,
    *,
    method: str | Method | None = None,
    sample_weight: ArrayLike | None = None,
    base_margin: ArrayLike | None = None,
    reg_lambda: ArrayLike | None = None,
    learning_rate: ArrayLike | Callable[[int], ArrayLike] | None = None,
) -> Model:
    """Refit f0 and the leaves on a model's fixed splits, by the method that trained it.

    On the model's own data this gives the model back. For a smooth loss the result has first
    derivatives in `sample_weight`, `base_margin`, `y`, `reg_lambda`, `learning_rate`, the method's
    `state`, and the loss's `args` and whatever it closes over. It works in float32 unless JAX's x64
    mode is on. Under `jit` or `grad`, score the result with `apply`. See docs/differentiating.md.

    Args:
        X: a frame, or numbers as `Model.apply` takes them.
        method: the `Method` that trained the model, if it is your own. A model keeps only its name.
        sample_weight: one for each row; None is 1. A model does not remember its training weights.
        reg_lambda: λ; None is as trained.
        learning_rate: a number, one for each round, or a schedule; None is as trained.

    Returns:
        A model with the same splits, gains and covers. Its history has only what replay needs.

    Raises:
        ValueError: naming the option or the part of the loss, if it cannot be replayed.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jb.Model, as fit returns; got {type(model).__name__}.")
    loss, method = as_loss(loss), _trained_method(model, method)
    _check_replayable(model, loss, method, weighted=sample_weight is not None)
    loss = with_fisher(loss, method)
    objective, x, margin = bind_rows(model, loss, X, y, sample_weight, base_margin)

    constant, forest = as_floats(model.constant, margin.dtype), model.forest
    if not model.recipe.given_init:
        constant = refit_constant(objective, margin, constant)
    if model.n_estimators:
        schedule = Schedule(
            rate=_rates(model, learning_rate),
            step_share=_step_shares(model, method),
            output_shares=_recorded(model, OUTPUT_SHARES),
            searched=_recorded(model, SEARCHED),
        )
        refit = _refit_named_rounds if is_named(method) else refit_rounds
        logs = refit(
            _problem(model, method, objective, reg_lambda),
            FixedTrees.of(model, x),
            _sampler(model.recipe, objective.weight),
            scores_at(objective, margin, constant),
            first_state(method, np.zeros(margin.shape, margin.dtype)),
            schedule,
        )
        forest = _refitted(forest, schedule.rate, logs)
        if method.momentum is not None:
            forest = _with_momentum(forest, logs.momentum)
    return dataclasses.replace(
        model,
        constant=constant,  # type: ignore[arg-type]
        forest=forest,
        link=loss.link or model.link,
        needs_margin=base_margin is not None,
        history={key: x for key, x in model.history.items() if key in (OUTPUT_SHARES, SEARCHED)},
    )


def _trained_method(model: Model, given: str | Method | None) -> Method:
    name = model.recipe.method
    if given is None:
        if name not in methods.NAMED or model.forest.momentum.any():
            raise ValueError(
                f"The model was trained with a jb.Method of your own ({name!r}), and keeps only "
                "its name. Pass it: jb.replay(..., method=your_method)."
            )
        return methods.NAMED[name]
    if not isinstance(given, Method):
        given = methods.NAMED[check_choice("method", given, methods.NAMED)]
    is_modified = name == f"modified {given.name}" and not is_named(given)
    if name != given.name and not is_modified:
        raise ValueError(
            f"method is {given.name!r}, but the model was trained with {name!r}. Pass the method "
            "that trained it."
        )
    return given


def _check_replayable(model: Model, loss: Loss, method: Method, weighted: bool) -> None:
    # These searches loop until they settle, which reverse mode cannot follow.
    exact = method.leaf is methods.exact_leaves
    refusals = {
        'base_learner="linear"': model.linear is not None,
        'base_learner="linear_tree"': model.forest.has_linear_leaves,
        "a drop or reweight rule, such as dart's": method.drop or method.reweight,
        "autofit": model.recipe.chosen,
        "init_model": model.recipe.first_round > 0,
        "a learning_rate for each output": OUTPUT_RATES in model.history,
        "monotone_constraints": model.recipe.monotone,
        'the leaves of "treeboost" as vectors': exact and model.forest.width > 1,
        'the leaves of "treeboost" and a loss with over="batch"': exact and loss.over == "batch",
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
    if loss.over == "batch" and weighted:
        raise ValueError(
            'A loss with over="batch" cannot take sample_weight. Put the weights in y, as a dict '
            "entry."
        )


def _problem(
    model: Model, method: Method, objective: Objective, reg_lambda: ArrayLike | None
) -> Problem:
    recipe, outputs = model.recipe, model.n_outputs
    config, settings = configure(method, recipe)
    if reg_lambda is None:
        lambda_w, lambda_h = _floats(recipe.lambda_w), _floats(recipe.lambda_h)
    else:
        lambda_w = lambda_h = _numbers("reg_lambda", reg_lambda, outputs, "output")
    seed = jnp.uint32(recipe.random_state)
    row_index = jnp.arange(len(objective.weight), dtype=jnp.int32)
    settings = jax.tree.map(_floats, settings)
    return Problem(config, objective, TreeLearner(), lambda_w, lambda_h, seed, settings, row_index)


def _sampler(recipe: Recipe, weight: Array) -> Sampler:
    """Training's, which numbers only the rows of positive weight. Their count may be traced."""
    n, population = len(weight), jnp.sum(weight > 0, dtype=jnp.int32)
    size = population
    if recipe.subsample < 1:
        sizes = np.array([sample_size(recipe.subsample, count) for count in range(n + 1)])
        size = jnp.asarray(sizes, jnp.int32)[population]
    rank = jnp.where(weight > 0, jnp.arange(n, dtype=jnp.int32), -1)
    return Sampler(rank, None, population, size, jnp.uint32(recipe.random_state))


def _step_shares(model: Model, method: Method) -> Array | None:
    if method.step is not methods.safe_step:
        return None
    rho = _floats(model.forest.rho)
    return (rho > 0).astype(float) if model.recipe.line_search else rho


def _recorded(model: Model, key: str) -> Array | None:
    if key not in model.history:
        return None
    return _floats(model.history[key][: model.n_estimators])


def _rates(model: Model, learning_rate: ArrayLike | Callable[[int], ArrayLike] | None) -> Array:
    if learning_rate is None:
        return _floats(model.forest.rate)
    if callable(learning_rate):
        learning_rate = jnp.array([learning_rate(r) for r in range(model.n_estimators)])
    return _numbers("learning_rate", learning_rate, model.n_estimators, "round")


def _numbers(name: str, values: ArrayLike, length: int, unit: str) -> Array:
    if np.shape(values) not in ((), (length,)):
        raise ValueError(
            f"{name} must be a number, or one for each {unit} ({length}); got shape "
            f"{np.shape(values)}."
        )
    if not is_traced(values):
        for value in np.ravel(values).tolist():
            check_number(name, value)
    return jnp.broadcast_to(_floats(values), length)


def _refitted(forest: Forest, rates: Array, logs: RoundLog) -> Forest:
    rejected = logs.rho[:, None, None] == 0
    values = jnp.where(rejected & ~jnp.isfinite(logs.values), 0, logs.values)
    by_tree = values.reshape(len(forest.n_splits), forest.width, -1).mT
    in_use = np.arange(by_tree.shape[1]) <= forest.n_splits[:, None]
    value = by_tree[np.nonzero(in_use)]
    return dataclasses.replace(forest, rate=rates, rho=logs.rho, value=value)  # type: ignore[arg-type]


def _with_momentum(forest: Forest, momentum: Array) -> Forest:
    """A model's momentum is static. One that is traced goes into ρ, for the same final scores."""
    if not is_traced(momentum):
        return dataclasses.replace(forest, momentum=np.append(0.0, momentum[1:]))

    def count_back(carried: Array, m: Array) -> tuple[Array, Array]:
        """A round's step counts once, and again in each round that momentum carries it to."""
        times = 1 + carried
        return m * times, times

    _, times = lax.scan(count_back, jnp.zeros(()), momentum, reverse=True)
    return dataclasses.replace(forest, rho=forest.rho * times, momentum=np.zeros(len(times)))


def _floats(values: ArrayLike) -> Array:
    return as_floats(values, jnp.result_type(float))
