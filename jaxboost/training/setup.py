"""Everything between the binned table and the first round."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxboost import methods
from jaxboost.core.learner import Grower, Learner, TreeLearner
from jaxboost.core.method import Method
from jaxboost.core.round import Config, Problem, State
from jaxboost.data.padding import shareable_empty
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.data.sparse import SparseTable
from jaxboost.kernels.host import digitize
from jaxboost.kernels.layout import SparseColumns
from jaxboost.losses.loss import Loss
from jaxboost.methods import checking
from jaxboost.methods.design import Design, LinearLearner, NoTrees
from jaxboost.methods.monotone import MonotoneLearner
from jaxboost.model.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.model import Model
from jaxboost.model.recipe import Recipe
from jaxboost.objectives import parameters
from jaxboost.objectives.binding import group_layout
from jaxboost.objectives.tracing import whole_params
from jaxboost.training import linear as linear_setup
from jaxboost.training.bins import bin_sparse
from jaxboost.training.compiling import Runner
from jaxboost.training.continuing import check_continues
from jaxboost.training.dataset import Dataset, check_dense_on_mesh
from jaxboost.training.history import History
from jaxboost.training.initialize import BoundLoss, default_lambdas, initialize
from jaxboost.training.options import Options
from jaxboost.training.rounds import Carried, Rounds, Validation, ValidScores, mean_loss
from jaxboost.training.subsampling import Sampler, row_ranks, sample_size
from jaxboost.training.tree_options import monotone_directions, tree_grower

# Made once, so that fits with the same named method share compiled code without tracing it.
CHECKED = {name: checking.checked(method) for name, method in methods.NAMED.items()}


class Setup(NamedTuple):
    rounds: Rounds
    history: History
    data: Dataset
    train: BoundLoss
    valid: BoundLoss | None
    model: Model  # before the first round
    train_loss: float  # the mean then
    valid_loss: float
    curved: bool  # whether any row has h ≠ 0 then


def prepare(
    loss: Loss, data: Dataset, valid_rows: Rows | None, options: Options, run: Runner
) -> Setup:
    """Call it with JAX's x64 mode on."""
    rows, previous, devices = data.rows, options.init_model, run.devices
    dtype = np.dtype(rows.dtype if options.dtype is None else options.dtype)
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
        lambda_w = lambda_h = np.full(loss.n_outputs, float(options.reg_lambda))

    linear, learner, grower = _base_learner(data, train, options)
    model = _first_model(loss, data, train, options, constant, linear, lambda_w, lambda_h)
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
        index=train.put_shared(np.int32(model.n_estimators)),
        scores=train.put_scores(scores),
        previous_scores=train.put_scores(scores) if has_momentum else None,
        losses=losses,
        method=devices.put(first_states),
    )

    valid, validation, valid_scores, valid_loss = None, None, None, np.nan
    if valid_rows is not None:
        with about_eval_set():
            valid = BoundLoss.of(train.binder, valid_rows, run)
            validation = Validation(valid.objective, _valid_features(valid, data, linear))
            valid_scores, valid_loss = _first_valid_scores(valid, model, has_momentum)

    numbers = train.put_shared((lambda_w, lambda_h, np.uint32(options.random_state)))
    config = configure(
        options.rules, options.line_search, options.hessian, options.multi_strategy, loss.n_outputs
    )
    if linear is not None:
        config = dataclasses.replace(config, joint_leaves=False)
    params = train.binder.params
    step_sizes = train.put_shared(parameters.first_step_sizes(params))
    rounds = Rounds(
        problem=Problem(config, train.objective, learner, *numbers),
        grower=grower,
        sampler=_sampler(train, options),
        samples=options.subsample < 1,
        refresh=refresh,
        validation=validation,
        carried=Carried(state, valid_scores, train.objective.params, step_sizes),
        run=run,
    )
    rounds.plan_memory(runs_user_rules=not is_named(options.rules))
    history = History(model, data.edges, functools.partial(whole_params, loss), params)
    train.forget()
    curved = bool(start.totals.H_size.any() or h.any())
    return Setup(rounds, history, data, train, valid, model, train_loss, valid_loss, curved)


def is_named(method: Method) -> bool:
    return methods.NAMED.get(method.name) is method


def configure(
    method: Method, line_search: bool, hessian: str, multi_strategy: str, n_outputs: int
) -> Config:
    several = n_outputs > 1
    full, sequential = several and hessian == "full", several and multi_strategy == "sequential"
    return Config(
        method=CHECKED[method.name] if is_named(method) else checking.checked(method),
        line_search=bool(line_search),
        hessian="full" if full else "diagonal" if method.exact_h else "estimate",
        uses_h=method is not methods.gradient and method is not methods.natural,
        vector_leaves=full or not several or multi_strategy == "multi_output_tree",
        sequential=sequential,
        joint_leaves=getattr(method.leaf, "joint", False),
    )


@contextlib.contextmanager
def about_eval_set() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"In eval_set: {error}",)
        raise


def _base_learner(
    data: Dataset, train: BoundLoss, options: Options
) -> tuple[Linear | None, Learner, Grower]:
    run, partition, schema, weight = train.run, train.partition, data.schema, train.objective.weight
    if options.base_learner == "linear":
        matrix, n_outputs = schema.encode(data.rows.table), train.binder.loss.n_outputs
        linear = linear_setup.first_linear(
            matrix, weight, schema, partition, run, options, n_outputs
        )
        # A given λ is in the features' own units. The default is one typical row's worth for each.
        design = linear_setup.design(
            linear, matrix, partition, run, weight if options.reg_lambda is None else None
        )
        return linear, LinearLearner(design), NoTrees()
    growers = [
        tree_grower(options, schema, data.bins_of(shard), partition.n_rows, run.kernels)
        for shard in partition.shards
    ]
    monotone = monotone_directions(options, schema)
    learner = TreeLearner() if monotone is None else MonotoneLearner(train.put_shared(monotone))
    return None, learner, run.devices.put(growers)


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
        reg_lambda=None if options.reg_lambda is None else float(options.reg_lambda),
        lambda_w=lambda_w,
        lambda_h=lambda_h,
        given_init=options.init is not None,
        monotone=any((options.monotone_constraints or {}).values()),
        subsample=float(options.subsample),
        random_state=int(options.random_state),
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


def _valid_features(
    valid: BoundLoss, data: Dataset, linear: Linear | None
) -> jax.Array | SparseColumns | Design:
    """Validation rows as the learner reads them."""
    schema, table = data.schema, valid.rows.table
    if linear is not None:
        return linear_setup.design(linear, schema.encode(table), valid.partition, valid.run)
    check_dense_on_mesh(valid.rows, valid.run.devices)
    matrix = schema.encode_for_trees(table)
    if isinstance(matrix, SparseTable):
        return valid.run.devices.put([bin_sparse(matrix, data.edges, schema.categorical)[1]])
    by_column = shareable_empty(matrix.shape[::-1], data.edges.dtype)
    digitize(matrix, data.edges.by_feature, by_column)
    return valid.run.devices.put([shard.take(by_column, 1) for shard in valid.partition.shards])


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
