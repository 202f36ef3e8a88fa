"""Everything between the binned table and the first round."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxboost import methods
from jaxboost.core.method import Method
from jaxboost.core.round import Config, Problem, State
from jaxboost.core.sampling import Sample
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.losses.loss import Loss
from jaxboost.methods import checking
from jaxboost.methods.newton_first import newton_first
from jaxboost.methods.output_rates import DISPERSIONS, RATE_SHARES, with_output_rates
from jaxboost.methods.penalties import penalised, penalty_settings
from jaxboost.methods.sequential import grow_in_turn
from jaxboost.model.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.model import Model
from jaxboost.model.recipe import Recipe
from jaxboost.objectives import parameters
from jaxboost.objectives.binding import group_layout
from jaxboost.objectives.tracing import whole_params
from jaxboost.training.compiling import Runner
from jaxboost.training.continuing import check_continues
from jaxboost.training.dataset import Dataset
from jaxboost.training.defaults import (
    default_lambdas,
    find_dispersions,
    least_safe_lambda,
    outputs_are_coupled,
)
from jaxboost.training.history import History
from jaxboost.training.initialize import BoundLoss, initialize, with_fisher
from jaxboost.training.learners import base_learner, valid_features
from jaxboost.training.options import Options
from jaxboost.training.reweighting import Reweighter, Scored
from jaxboost.training.rounds import Rounds
from jaxboost.training.subsampling import Sampler, row_ranks, sample_size
from jaxboost.training.whole_round import Carried, Plan, Validation, ValidScores, mean_loss

# Made once, so that fits with the same named method share compiled code without tracing it.
CHECKED = {name: checking.checked(method) for name, method in methods.NAMED.items()}
PENALISED = {name: penalised(method) for name, method in CHECKED.items()}
_named_with_output_rates = functools.cache(with_output_rates)


class Setup(NamedTuple):
    rounds: Rounds
    history: History
    data: Dataset
    train: BoundLoss
    valid: dict[str, BoundLoss]  # by name, in the order given
    model: Model  # before the first round
    train_loss: float  # the mean then
    valid_losses: dict[str, float]
    curved: bool  # whether any row has h ≠ 0 then


def prepare(
    loss: Loss, data: Dataset, valid_rows: dict[str, Rows], options: Options, run: Runner
) -> Setup:
    """Call it with JAX's x64 mode on."""
    rows, previous, devices = data.rows, options.init_model, run.devices
    dtype = np.dtype(rows.dtype if options.dtype is None else options.dtype)
    loss = with_fisher(loss, options.rules)
    if previous is not None:
        check_continues(previous, loss, rows, options)
        if loss.params is not None and previous.loss_params is not None:
            loss = dataclasses.replace(loss, params=previous.loss_params)
    init = options.init if previous is None else previous.f0
    train, refresh, constant = initialize(loss, rows, dtype, run, init, settle=previous is None)
    constant = constant.astype(dtype).astype(float) if previous is None else constant
    start = train.at(constant, options.rules.exact_h)
    h = train.sample(start.h)
    lambda_w, lambda_h = default_lambdas(train, h)
    if options.reg_lambda is not None:
        lambda_w = lambda_h = np.full(loss.n_outputs, options.reg_lambda, float)
    elif options.rules.leaf is methods.safe_leaves:
        lambda_h = np.maximum(lambda_h, least_safe_lambda(train, constant, start))
    if options.hessian == "auto":
        full = _may_choose_full_hessian(options) and outputs_are_coupled(train, constant, start)
        options = dataclasses.replace(options, hessian="full" if full else "diagonal")

    base = base_learner(data, train, options)
    model = _first_model(loss, data, train, options, constant, base.linear, lambda_w, lambda_h)
    scores, losses = _scores(model, rows), start.losses
    train_loss = float(start.totals.loss) / _total_weight(train)
    if model.n_estimators:
        mean, losses = run.once(mean_loss, train.objective, train.put_scores(scores))
        if not np.isfinite(train_loss := float(devices.get_shared(mean))):
            raise ValueError(
                "The loss is not finite at init_model's scores, in "
                f"{train.describe_bad_row(losses)}. Was it trained with another loss?"
            )
    has_momentum = options.rules.momentum is not None
    first_states = [
        checking.first_state(options.rules, np.zeros((loss.n_outputs, shard.length), dtype))
        for shard in train.partition.shards
    ]
    state = State(
        n_rounds=train.put_shared(np.int32(model.n_estimators)),
        scores=train.put_scores(scores),
        previous_scores=train.put_scores(scores) if has_momentum else None,
        losses=losses,
        method=devices.put(first_states),
    )

    valid, validation, valid_scores, valid_losses = {}, {}, {}, {}
    for name, own_rows in valid_rows.items():
        with about_eval_set(name):
            own = valid[name] = BoundLoss.of(train.binder, own_rows, run)
            validation[name] = Validation(own.objective, valid_features(own, data, base))
            valid_scores[name], valid_losses[name] = _first_valid_scores(own, model, has_momentum)

    config, settings = configure(options.rules, model.recipe, options.rate_shares)
    if _may_slow_dispersions(options) and (found := find_dispersions(train, constant, start)).any():
        settings[DISPERSIONS] = found.astype(float)
    if options.base_learner != "tree":
        config = dataclasses.replace(config, joint_leaves=False)
    if _may_take_newton_first(options, train):
        config = dataclasses.replace(config, leaves_and_step=newton_first)
    row_index = None if is_named(options.rules) else _row_index(train)
    numbers = train.put_shared((lambda_w, lambda_h, np.uint32(options.random_state), settings))
    problem = Problem._make([config, train.objective, base.learner, *numbers, row_index])
    reweighter = None
    if options.reweights:
        scored = Scored(train.objective, base.features, train.put_scores(scores))
        scored_valid = {
            name: Scored(*validation[name], own.put_scores(_scores(model, own.rows)))
            for name, own in valid.items()
        }
        seed = int(options.random_state)
        reweighter = Reweighter(options.rules, seed, model.n_estimators, scored, scored_valid, run)
    params = train.binder.params
    optimizer = parameters.Optimizer(loss.optimizer)
    optimizer_state = train.put_shared(optimizer.first_state(params))
    sample = _sampler(train, options) if options.subsample < 1 else _all_rows(train)
    rounds = Rounds(
        plan=Plan(problem, base.grower, sample, refresh, optimizer, validation),
        reweighter=reweighter,
        carried=Carried(state, valid_scores, train.objective.params, optimizer_state),
        run=run,
        put_rate=functools.lru_cache(1)(lambda rate: train.put_shared(np.float64(rate))),
    )
    rounds.plan_memory(
        base.tree_grower,
        runs_user_rules=not is_named(options.rules),
        keeps_valid_scores=options.metric is not None,
    )
    history = History(model, data.edges, functools.partial(whole_params, loss), params)
    train.forget()
    curved = bool(start.totals.H_size.any() or h.any())
    return Setup(rounds, history, data, train, valid, model, train_loss, valid_losses, curved)


def _may_choose_full_hessian(options: Options) -> bool:
    return (
        options.rules is methods.auto
        and options.multi_strategy != "sequential"
        and _has_plain_leaves(options)
    )


def _may_take_newton_first(options: Options, train: BoundLoss) -> bool:
    rules, objective = options.rules, train.objective
    return (
        (rules.prepare, rules.leaf, rules.step) == (None, methods.safe_leaves, methods.safe_step)
        and rules.state is methods.auto.state
        and train.binder.loss.n_outputs == 1
        and not (objective.separable or objective.has_kinks)
        and _has_plain_leaves(options)
        and not options.line_search
    )


def _has_plain_leaves(options: Options) -> bool:
    """Whether they are constants, which no option changes after the leaf rule."""
    return (
        options.base_learner == "tree"
        and not (options.monotone_constraints or options.reg_alpha or options.max_delta_step)
        and options.rate_shares is None
    )


def _may_slow_dispersions(options: Options) -> bool:
    return (
        options.rules.step is methods.safe_step
        and options.hessian != "full"
        and options.base_learner == "tree"
        and not np.ndim(options.learning_rate)
    )


def is_named(method: Method) -> bool:
    return methods.NAMED.get(method.name) is method


def configure(
    method: Method, recipe: Recipe, rate_shares: np.ndarray | None = None
) -> tuple[Config, dict[str, np.ndarray]]:
    """What is compiled of a method and of the options, and the settings that are traced."""
    hessian, multi_strategy, several = (
        recipe.hessian,
        recipe.multi_strategy,
        len(recipe.lambda_w) > 1,
    )
    penalties = penalty_settings(recipe.reg_alpha, recipe.max_delta_step)
    if is_named(method):
        rules = (PENALISED if penalties else CHECKED)[method.name]
    else:
        rules = penalised(checking.checked(method)) if penalties else checking.checked(method)
    settings = checking.settings_of(method) | penalties
    if rate_shares is not None:
        rules = (_named_with_output_rates if is_named(method) else with_output_rates)(rules)
        settings[RATE_SHARES] = rate_shares
    full, sequential = several and hessian == "full", several and multi_strategy == "sequential"
    vector_leaves = full or not several or multi_strategy == "multi_output_tree"
    config = Config(
        method=rules,
        line_search=recipe.line_search,
        hessian="full" if full else "diagonal" if method.exact_h else "estimate",
        uses_h=method is not methods.gradient and method is not methods.natural,
        vector_leaves=vector_leaves,
        grow_in_turn=grow_in_turn if sequential else None,
        # The named split rules treat each output alone, unless a penalty gives them a score.
        joint_splits=is_named(method) and not (vector_leaves or penalties),
        joint_leaves=getattr(method.leaf, "joint", False),
    )
    return config, settings


@contextlib.contextmanager
def about_eval_set(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        where = "eval_set" if name == "valid" else f"eval_set[{name!r}]"
        error.args = (f"In {where}: {error}",)
        raise


def _first_model(
    loss: Loss,
    data: Dataset,
    train: BoundLoss,
    options: Options,
    constant: np.ndarray,
    linear: Linear | None,
    lambda_w: np.ndarray,
    lambda_h: np.ndarray,
) -> Model:
    previous, method = options.init_model, options.rules
    borrows_name = method.name in methods.NAMED and not is_named(method)
    recipe = Recipe(
        first_round=0 if previous is None else previous.n_estimators,
        method=f"modified {method.name}" if borrows_name else method.name,
        line_search=bool(options.line_search),
        multi_strategy=options.multi_strategy,
        hessian=options.hessian,
        reg_lambda=None if options.reg_lambda is None else float(lambda_h.mean()),
        lambda_w=lambda_w,
        lambda_h=lambda_h,
        given_init=options.init is not None,
        monotone=options.is_monotone,
        subsample=float(options.subsample),
        random_state=int(options.random_state),
        reg_alpha=float(options.reg_alpha),
        max_delta_step=float(options.max_delta_step),
    )
    earlier = {} if previous is None else previous.history
    return Model(
        constant=constant,
        forest=Forest.empty() if previous is None else previous.on_host().forest,
        linear=linear,
        recipe=recipe,
        schema=data.schema,
        link=loss.link,
        dtype=train.binder.dtype,
        needs_margin=data.rows.margin is not None,
        history={key: values[: recipe.first_round] for key, values in earlier.items()},
        loss_params=whole_params(loss, train.binder.params),
    )


def _scores(model: Model, rows: Rows) -> np.ndarray:
    """The model's scores [rows, outputs], with the margin."""
    scores = np.broadcast_to(model.constant.astype(model.dtype), (len(rows), model.n_outputs))
    if rows.margin is not None:
        scores = scores + margin_scores(rows.margin, len(rows), model.n_outputs).astype(model.dtype)
    if model.n_estimators:
        scores = scores + model.learner_sums(model.matrix_of(rows.table))
    return scores


def _total_weight(bound: BoundLoss) -> float:
    """What divides the summed loss to give its mean: that of the rows, or of the groups."""
    rows, by_group = bound.rows, bound.binder.loss.over == "group"
    if rows.weight is None:
        return bound.partition.n_groups if by_group else bound.partition.n_rows
    weight = rows.weight / np.bincount(rows.group)[rows.group] if by_group else rows.weight
    return bound.run.devices.concatenate(weight.sum(keepdims=True)).sum()


def _first_valid_scores(
    valid: BoundLoss, model: Model, has_momentum: bool
) -> tuple[ValidScores, float]:
    scores = _scores(model, valid.rows)
    now = valid.put_scores(scores)
    mean, losses = valid.run.once(mean_loss, valid.objective, now)
    if not np.isfinite(loss := float(valid.run.devices.get_shared(mean))):
        raise ValueError(
            f"the loss is NaN or infinite in {valid.describe_bad_row(losses)}, before any round. "
            "Check that y is in the loss's domain there, or drop the row."
        )
    return ValidScores(now, valid.put_scores(scores) if has_momentum else None, losses), loss


def _row_index(train: BoundLoss) -> jax.Array:
    index = train.partition.first_row + np.arange(len(train.rows), dtype=np.int32)
    return train.run.devices.put([shard.take(index) for shard in train.partition.shards])


def _all_rows(train: BoundLoss) -> Sample:
    rows, objective = train.rows, train.objective
    kept = np.broadcast_to(True, len(rows))
    if rows.weight is not None:  # XLA takes a subnormal weight for 0
        kept = rows.weight.astype(train.binder.dtype) >= np.finfo(train.binder.dtype).tiny
    padded = [shard.take(kept, fill=False) for shard in train.partition.shards]
    return Sample(train.run.devices.put(padded), objective.weight, objective.unit_weight)


def _sampler(train: BoundLoss, options: Options) -> Sampler:
    partition, samplers = train.partition, []
    population = partition.n_groups or partition.n_rows
    size, first_row = sample_size(options.subsample, population), partition.first_row
    numbers = np.int32(population), np.int32(size), np.uint32(options.random_state)
    for shard in partition.shards:
        if (groups := group_layout(train.rows, shard, partition)) is None:
            samplers.append(Sampler(row_ranks(first_row, shard.size, shard.length), None, *numbers))
        else:
            rank = np.where(
                groups.group_of_unit < 0, -1, partition.first_group + groups.group_of_unit
            )
            samplers.append(Sampler(rank.astype(np.int32), groups.unit_of_row, *numbers))
        first_row += shard.size
    return train.run.devices.put(samplers)
