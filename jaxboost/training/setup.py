"""Everything before the first round: the data, the loss, the start and λ."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.data.agreement import agreed_rows
from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.kernels import backends as kernel_choice
from jaxboost.losses.loss import Loss
from jaxboost.model.linear import Linear
from jaxboost.model.model import Model
from jaxboost.objectives import binding, parameters
from jaxboost.objectives.coupled import GroupObjective
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import derivatives_at
from jaxboost.shapes import padded_rows
from jaxboost.sharding.deal import Deal
from jaxboost.sharding.peers import PeerError, Peers
from jaxboost.sharding.shards import Shards
from jaxboost.sharding.sums import Summed
from jaxboost.training import linearising
from jaxboost.training.learners import Learner, LinearLearner, TreeLearner
from jaxboost.training.options import DATA_OPTIONS, Options
from jaxboost.training.round import Plan, Problem, Scores, State
from jaxboost.training.shaping import sample_size, tree_limits
from jaxboost.training.starting import find_start, first_model
from jaxboost.training.subsampling import Sampling


class Setup(NamedTuple):
    plan: Plan
    problem: Problem
    state: State
    data: Dataset
    deal: Deal
    valid: Rows | None
    valid_deal: Deal | None
    model: Model  # before the first round
    loss: float  # the mean training loss then
    curved: bool  # whether any row has h ≠ 0 then


def training_data(X: Any, y: Any, options: Options, given: Mapping[str, Any]) -> Dataset:
    schema = None if options.init_model is None else options.init_model.schema
    peers = Shards.of(options.mesh).peers
    peers.agree(
        "kind of X",
        f"a Dataset of {X.peers.count} process(es)" if isinstance(X, Dataset) else "a table",
    )
    if not isinstance(X, Dataset):
        own = {name: getattr(options, name) for name in DATA_OPTIONS}
        return Dataset(
            X, y, **own, backend=options.backend, mesh=options.mesh, schema=schema, copy=False
        )
    for name, value in ({"y": y} | {name: given.get(name) for name in DATA_OPTIONS}).items():
        if value is not None and not (name == "max_bins" and value == X.max_bins):
            raise ValueError(
                f"X is a jb.Dataset, which holds its own {name}. Pass {name} to jb.Dataset instead."
            )
    return X.recoded(schema, kernel_choice.choose(options.backend), Shards.of(options.mesh))


def prepare(loss: Loss, data: Dataset, options: Options) -> Setup:
    """Call it with JAX's x64 mode on."""
    plan, rows, previous = _plan(loss, options), data.rows, options.init_model
    shards, dtype = (
        Shards.of(options.mesh),
        np.dtype(rows.dtype if options.dtype is None else options.dtype),
    )
    _check_agreement(shards.peers, loss, dtype, options)
    if previous is not None:
        _check_continues(previous, loss, rows, options)
        if loss.params is not None and previous.loss_params is not None:
            loss = dataclasses.replace(loss, params=previous.loss_params)
    valid_rows = _valid_rows(options.eval_set, rows, shards.peers)
    deal = _deal(loss, rows, shards, len(data.bins.by_row))
    linear = (
        linearising.no_lines(data, deal, options, loss.n_outputs)
        if options.base_learner == "linear"
        else None
    )
    learner = _learner(data, linear, deal, options)

    refresh = binding.refresh_program(loss, rows, dtype)
    objective, start = find_start(plan.kernels, loss, rows, dtype, deal, refresh, options)
    model = first_model(loss, data, deal, options, objective, start, linear)
    train, valid, valid_scores, valid_deal = _scores(model, rows, deal, plan), None, None, None
    losses = derivatives_at(objective, train.now, shards)[0]
    summed = shards.peers.sum(sum(part.sum(dtype=float) for part in shards.parts(losses)))
    if not np.isfinite(summed):
        raise ValueError(
            "The loss is not finite at init_model's scores. Was it trained with another loss?"
        )
    if valid_rows is not None:
        with _about_eval_set():
            valid_deal = _deal(loss, valid_rows, shards, padded_rows.at_least(len(valid_rows)))
            valid = binding.bind(loss, valid_rows, dtype, valid_deal, objective.args)
            learner = learner._replace(
                valid=_features(valid_rows, valid_deal, data, model, plan, options)
            )
        valid_scores = _scores(model, valid_rows, valid_deal, plan)

    lambdas = model.recipe.lambda_w, model.recipe.lambda_h
    problem = Problem(
        objective, refresh, learner, valid, *lambdas, _sampling(objective, deal, options)
    )
    learnt = parameters.begin(
        jax.tree.map(np.array, objective.params), losses
    )  # rounds use up the state's arrays
    own = jax.tree.map(
        lambda leaf: np.array(leaf, float if isinstance(leaf, int) else None), options.rules.state
    )
    state = State(
        np.int32(model.n_estimators), train, valid_scores, learnt, own, np.zeros(loss.n_outputs)
    )
    problem, state = shards.share((problem, state))
    mean = float(summed / np.asarray(objective.total_weight))
    return Setup(
        plan, problem, state, data, deal, valid_rows, valid_deal, model, mean, start.curved
    )


def _plan(loss: Loss, options: Options) -> Plan:
    full = options.hessian == "full" and loss.n_outputs > 1
    return Plan(
        kernels=Summed(kernel_choice.choose(options.backend)),
        method=dataclasses.replace(options.rules, state=None),
        line_search=bool(options.line_search),
        full_hessian=full,
        vector_leaves=full or loss.n_outputs == 1 or options.multi_strategy == "multi_output_tree",
        sequential=options.multi_strategy == "sequential" and loss.n_outputs > 1,
    )


def _deal(loss: Loss, rows: Rows, shards: Shards, padded: int) -> Deal:
    if shards.mesh is None:
        return Deal.whole(len(rows), padded if binding.may_pad(loss) else None)
    return Deal.of(shards, len(rows), rows.group if loss.over == "group" else None)


def _learner(data: Dataset, linear: Linear | None, deal: Deal, options: Options) -> Learner:
    if linear is not None:
        matrix = data.schema.encode(data.rows.table)
        return LinearLearner(
            linearising.design(linear, matrix, data.rows.weight, deal, options), None
        )
    return TreeLearner(data.bins.dealt(deal), tree_limits(options, data, deal.total), None)


def _features(
    rows: Rows, deal: Deal, data: Dataset, model: Model, plan: Plan, options: Options
) -> Any:
    """Validation rows as the learner reads them."""
    matrix = data.schema.encode(rows.table)
    if model.linear is not None:
        return linearising.design(model.linear, matrix, None, deal, options)
    return deal.put(data.edges.bins(matrix, len(rows), plan.kernels), 1)


def _scores(model: Model, rows: Rows, deal: Deal, plan: Plan) -> Scores:
    now = margin_scores(rows.margin, len(rows), model.n_outputs).astype(model.dtype)
    now = now + model.constant.astype(model.dtype)
    if model.n_estimators:
        now = (now + model.learner_sums(model.schema.encode(rows.table))).astype(model.dtype)
    return Scores(
        deal.put(now.T, 1, None),
        None if plan.method.momentum is None else deal.put(now.T.copy(), 1, None),
    )


def _sampling(objective: Objective, deal: Deal, options: Options) -> Sampling:
    n = int(objective.n_groups) if isinstance(objective, GroupObjective) else deal.total
    first = deal.shards.join(
        list(np.cumsum([deal.first, *deal.sizes[:-1]], dtype=np.int32)[:, None])
    )
    return Sampling(
        first,
        np.int32(n),
        np.int32(sample_size(options.subsample, n)),
        np.uint32(options.random_state),
    )


def _check_agreement(peers: Peers, loss: Loss, dtype: np.dtype, options: Options) -> None:
    """Processes that took different steps would wait on each other for ever."""
    if peers.count > 1:
        own: dict[str, Any] = {
            "dtype": dtype.name,
            "n_outputs": loss.n_outputs,
            "use of eval_set": options.eval_set is not None,
        }
        own["init_model"] = options.init_model and repr(options.init_model)
        for name, value in (options.settings() | own).items():
            peers.agree(name, value)


@contextlib.contextmanager
def _about_eval_set() -> Iterator[None]:
    try:
        yield
    except PeerError:
        raise
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"In eval_set: {error}"
        ) from error


def _valid_rows(eval_set: Any, train: Rows, peers: Peers) -> Rows | None:
    if eval_set is None:
        return None
    if not isinstance(eval_set, Dataset) and not (
        isinstance(eval_set, tuple | list) and len(eval_set) == 2
    ):
        raise TypeError("eval_set must be one pair (X, y), or a jb.Dataset.")
    with _about_eval_set():
        rows = eval_set.rows if isinstance(eval_set, Dataset) else Rows.of(*eval_set)
        if train.margin is not None and rows.margin is None:
            raise ValueError(
                "training has a base_margin, so it needs one too: jb.Dataset(X, y, base_margin=...)."
            )
        return agreed_rows(rows.ordered_like(train), peers)


def _check_continues(previous: Model, loss: Loss, rows: Rows, options: Options) -> None:
    if (previous.linear is not None) != (options.base_learner == "linear"):
        raise ValueError("base_learner must be the one that init_model was trained with.")
    if (previous.n_outputs, previous.link) != (loss.n_outputs, loss.link):
        raise ValueError(
            f"init_model has {previous.n_outputs} outputs and link {previous.link!r}, but the loss has "
            f"{loss.n_outputs} and {loss.link!r}. Continue with a loss that matches."
        )
    if previous.needs_margin and rows.margin is None:
        raise ValueError(
            "init_model was fitted with a base_margin, so pass one here too (0 is allowed)."
        )
