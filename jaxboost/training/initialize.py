"""Where a fit starts: its objective, f0, and the loss's first args and parameters.

None of this needs the table, so `check_loss`, `plot_loss` and `compare` start here too.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxboost.core.method import Method
from jaxboost.core.objective import Objective, PyTree
from jaxboost.data.partition import RowPartition
from jaxboost.data.rows import Rows, margin_scores
from jaxboost.kernels import backends
from jaxboost.kernels.interface import Kernels
from jaxboost.losses.loss import Loss
from jaxboost.methods.textbook import natural_gradient
from jaxboost.objectives import initial_score, parameters
from jaxboost.objectives.binding import Binder, check_rows_suit, targets
from jaxboost.objectives.initial_score import Totals, scores_at
from jaxboost.objectives.starts import NoMinimumError, best_constant
from jaxboost.objectives.tracing import (
    Args,
    TracedFunction,
    diagnose_swapped_arguments,
    loss_arguments,
    trace_refresh,
)
from jaxboost.training.compiling import Runner
from jaxboost.training.devices import devices_for, is_on_accelerator

ALTERNATIONS = 4  # between f0 and whatever depends on it: learnt parameters, or refreshed args
FIRST_PARAMETER_STEPS = 150
SAMPLE_SCORES = 2**17  # at most this many, or MIN_SAMPLE_ROWS rows, are looked at on the host
MIN_SAMPLE_ROWS = 2**12
FEW_SCORES = 2**16  # up to here, a second program would cost more to compile than it saves
MIN_SCORES_BY_LABEL = 2**20  # likewise, for seeking f0 on one row for each label
MIN_ROWS_PER_LABEL = 4


def new_runner(backend: str = "auto", mesh: jax.sharding.Mesh | None = None) -> Runner:
    devices = devices_for(mesh)
    return Runner(devices, Kernels(backends.choose(backend), devices.axis))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Refresh:
    """A loss's `refresh`, which sees none of the padding."""

    function: TracedFunction
    n_rows: int = dataclasses.field(metadata={"static": True})

    def __call__(self, y: PyTree, scores: Array, weight: Array) -> Args:
        y, weight = jax.tree.map(lambda column: column[: self.n_rows], (y, weight))
        return self.function(y, scores[:, : self.n_rows], weight)


@dataclasses.dataclass(frozen=True)
class BoundLoss:
    """A loss on some rows, on the devices. As a function of one constant, it gives f0."""

    binder: Binder
    rows: Rows
    partition: RowPartition
    objective: Objective
    margin: Array  # [outputs, rows], or [outputs, 1] if it is the same for all
    run: Runner

    @classmethod
    def of(cls, binder: Binder, rows: Rows, run: Runner) -> "BoundLoss":
        check_rows_suit(binder.loss, rows)
        partition = run.devices.partition(rows, binder.loss.over == "group")
        objective = run.devices.put(binder.bind_shards(rows, partition))
        margins = [np.zeros((binder.loss.n_outputs, 1), binder.dtype)] * len(partition.shards)
        if rows.margin is not None:
            margin = margin_scores(rows.margin, len(rows), binder.loss.n_outputs).T
            margins = [shard.take(margin.astype(binder.dtype), 1) for shard in partition.shards]
        return cls(binder, rows, partition, objective, run.devices.put(margins), run)

    def with_arguments(self, params: PyTree, args: Args) -> "BoundLoss":
        """With other values, as NumPy arrays, for the loss's params and args."""
        own_params, own_args = self.put_shared((params, args))
        objective = dataclasses.replace(self.objective, params=own_params, args=own_args)
        binder = dataclasses.replace(self.binder, params=params, args=args)
        return dataclasses.replace(self, binder=binder, objective=objective)

    def put_shared(self, tree: PyTree) -> PyTree:
        return self.run.devices.put([tree] * len(self.partition.shards))

    def put_scores(self, scores: np.ndarray) -> Array:
        """From this process's [rows, outputs]."""
        scores = scores.T.astype(self.binder.dtype, copy=False)
        return self.run.devices.put([shard.take(scores, 1) for shard in self.partition.shards])

    def sample(self, array: Array) -> np.ndarray:
        """The same sample from an array [..., rows] in every process, whatever the devices."""
        if self.run.devices.axis is None and is_on_accelerator(array):
            return np.asarray(_take_rows(array, self._sample_index))
        return self._sampled(self.partition.join(self.run.devices.get(array)))

    @property
    def eps(self) -> float:
        return float(np.finfo(self.binder.dtype).eps)

    @property
    def balance(self) -> float:
        return initial_score.balance_for(self.objective)

    def at(self, constant: np.ndarray, exact_h: bool = False) -> "Evaluation":
        key = constant.tobytes(), exact_h and len(constant) > 1
        if key not in self._last:
            self._last.clear()
            stage = _evaluate_exactly if key[1] else _evaluate
            evaluation = self.run.once(stage, self.objective, self.margin, constant)
            totals = self.run.devices.get(evaluation.totals)[0]
            self._last[key] = evaluation._replace(totals=totals)
        return self._last[key]

    def forget(self) -> None:
        """Frees the last evaluation's arrays."""
        self._last.clear()

    def totals(self, constant: np.ndarray) -> Totals:
        return self.at(constant).totals

    def along(self, constant: np.ndarray, direction: np.ndarray) -> tuple[Array, Array]:
        few = len(constant) * self.partition.length <= FEW_SCORES
        if few and self.objective.separable and len(constant) <= 3:
            totals = self.totals(constant)
            return totals.loss, totals.G @ direction
        arguments = self.objective, self.margin, constant, direction
        value, slope = self.run.devices.get(self.run.once(initial_score.total_along, *arguments))[0]
        return value, slope

    def minimum(self) -> np.ndarray:
        return best_constant(
            self._on_fewer_rows(),
            self.binder.loss.n_outputs,
            self._target_sample,
            lambda constant: self.sample(self.at(constant).g),
        )

    def describe_bad_row(self, losses: Array) -> str:
        """Names the first of this process's rows or groups whose loss is not finite."""
        if self.binder.loss.over != "row":
            return f"a {self.binder.loss.over}"
        bad = np.flatnonzero(~np.isfinite(self.partition.join(self.run.devices.get(losses))))
        if not len(bad):
            return "a row of another process" if self.run.devices.n_processes > 1 else "some row"
        y = jax.tree.map(lambda column: column[bad[0]].tolist(), self.rows.named_y)
        return f"row {bad[0] if self.rows.kept is None else self.rows.kept[bad[0]]}, where y = {y}"

    def _on_fewer_rows(self) -> "BoundLoss":
        """The same function of a constant, at which all rows with one label have one loss."""
        rows, loss = self.rows, self.binder.loss
        are_alike = loss.over == "row" and rows.margin is None and self.run.devices.axis is None
        if not are_alike or len(rows) * loss.n_outputs < MIN_SCORES_BY_LABEL:
            return self
        labels = rows.by_label(len(rows) // MIN_ROWS_PER_LABEL)
        return self if labels is None else self.of(self.binder, labels, self.run)

    @functools.cached_property
    def _last(self) -> dict[tuple[bytes, bool], "Evaluation"]:
        return {}

    @functools.cached_property
    def _sample_rows(self) -> slice | np.ndarray:
        return self.partition.sample(
            max(MIN_SAMPLE_ROWS, SAMPLE_SCORES // self.binder.loss.n_outputs)
        )

    @functools.cached_property
    def _sample_index(self) -> Array:
        rows = self._sample_rows
        return self.put_shared(np.arange(len(self.rows)) if isinstance(rows, slice) else rows)

    def _sampled(self, array: np.ndarray) -> np.ndarray:
        return self.run.devices.concatenate(array[..., self._sample_rows].T).T

    def _target_sample(self) -> list[np.ndarray]:
        rows, n_outputs = self.rows, self.binder.loss.n_outputs
        margin = self._sampled(margin_scores(rows.margin, len(rows), n_outputs)[:, 0])
        margin = margin.astype(self.binder.dtype)
        arrays = (y.reshape(len(y), -1).T[: max(4, n_outputs)] for y in jax.tree.leaves(rows.y))
        columns = (column for array in arrays for column in self._sampled(array))
        return [column.astype(self.binder.dtype) - margin for column in columns]


@jax.jit
def _take_rows(array: Array, rows: Array) -> Array:
    return array[..., rows]


class Evaluation(NamedTuple):
    totals: Totals
    losses: Array
    g: Array
    h: Array


def _evaluate(
    objective: Objective, margin: Array, constant: Array, hessian: str = "estimate"
) -> Evaluation:
    scores = scores_at(objective, margin, constant)
    losses, (g, h) = objective.losses(scores), objective.derivatives(scores, hessian)
    return Evaluation(initial_score.totals_of(objective, losses, g, h), losses, g, h)


def _evaluate_exactly(objective: Objective, margin: Array, constant: Array) -> Evaluation:
    return _evaluate(objective, margin, constant, "diagonal")


class Initial(NamedTuple):
    bound: BoundLoss  # with the params and args that go with f0, so that λ is on their scale
    refresh: Refresh | None
    constant: np.ndarray  # f0


def initialize(
    loss: Loss,
    rows: Rows,
    dtype: np.dtype,
    run: Runner,
    init: ArrayLike | None = None,
    settle: bool = True,
) -> Initial:
    """f0 is `init` if that is given. With `settle`, the loss's parameters are fitted at f0."""
    constant = np.zeros(loss.n_outputs) if init is None else _given_start(init, loss.n_outputs)
    refresh = _refresh_of(loss, rows, dtype, run)

    def refreshed(constant: np.ndarray) -> Args:
        if refresh is None:
            return {}
        scores = margin_scores(rows.margin, len(rows), loss.n_outputs) + constant
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        arguments = targets(loss, rows, dtype), scores.T.astype(dtype), weight.astype(dtype)
        return jax.device_get(run.once(Refresh.__call__, refresh, *arguments))

    params, args = loss_arguments(loss, refreshed(constant), dtype)
    bound = BoundLoss.of(Binder(loss, params, args, dtype, run.kernels), rows, run)
    follows_f0 = loss.params is not None or args.keys() != (loss.args or {}).keys()
    try:
        for _ in range(ALTERNATIONS if follows_f0 and settle else 0):
            constant = bound.minimum() if init is None else constant
            bound = bound.with_arguments(
                params, loss_arguments(loss, refreshed(constant), dtype)[1]
            )
            if loss.params is not None:
                optimizer = parameters.Optimizer(loss.optimizer)
                state = bound.put_shared(optimizer.first_state(params))
                arguments = bound.objective, bound.margin, constant, optimizer, state
                learnt = run.once(_first_parameters, *arguments)
                params = run.devices.get_shared(learnt)
                bound = bound.with_arguments(params, bound.binder.args)
        constant = bound.minimum() if init is None else constant
        _check_finite(bound, constant, searched=init is None)
    except NoMinimumError as error:
        y = targets(loss, rows, dtype)
        raise ValueError(
            diagnose_swapped_arguments(loss, y, dtype, params, args) or str(error)
        ) from None
    return Initial(bound, refresh, constant)


def with_fisher(loss: Loss, method: Method) -> Loss:
    """The natural gradient needs a Fisher matrix, which a likelihood can estimate by sampling."""
    if method.prepare is natural_gradient and loss.curvature is None and loss.family is not None:
        return dataclasses.replace(loss, curvature=loss.family.fisher)
    return loss


def _first_parameters(
    objective: Objective,
    margin: Array,
    constant: Array,
    optimizer: parameters.Optimizer,
    state: PyTree,
) -> PyTree:
    scores, steps = scores_at(objective, margin, constant), jnp.int32(FIRST_PARAMETER_STEPS)
    return parameters.learn(objective, scores, optimizer, state, steps).params


def _refresh_of(loss: Loss, rows: Rows, dtype: np.dtype, run: Runner) -> Refresh | None:
    if run.devices.axis is not None and (loss.over == "batch" or loss.refresh is not None):
        name = getattr(loss.fn, "__name__", type(loss.fn).__name__)
        cause, cure = (
            ("refresh=", "fixed args=") if loss.refresh else ('over="batch"', 'over="group"')
        )
        raise ValueError(
            f"The loss {name!r} has {cause}, which must see all the rows at once, so it cannot go "
            f"with mesh=. Write it with {cure}, or leave mesh out."
        )
    if loss.refresh is None:
        return None
    function = trace_refresh(loss, targets(loss, rows, dtype), dtype, len(rows))
    return None if function is None else Refresh(run.devices.put([function]), len(rows))


def _given_start(init: ArrayLike, n_outputs: int) -> np.ndarray:
    constant = np.asarray(init)
    is_numbers = constant.dtype.kind in "iuf" and constant.shape in ((), (n_outputs,))
    if not (is_numbers and np.isfinite(constant).all()):
        raise ValueError(
            f"init must be a finite number, or one for each of the {n_outputs} outputs; got "
            f"{init!r}."
        )
    return np.full(n_outputs, constant, float)


def _check_finite(bound: BoundLoss, constant: np.ndarray, searched: bool) -> None:
    at = bound.at(constant)
    if not np.isfinite(at.totals.loss + at.totals.G_size.sum()):
        where = "" if np.isfinite(at.totals.loss) else f" in {bound.describe_bad_row(at.losses)}"
        elsewhere = ", and at every other constant tried" if searched else ""
        raise NoMinimumError(
            f"The loss or its gradient is NaN or infinite at the start, f = {constant.squeeze()}"
            f"{where}{elsewhere}. Raw scores range over all numbers, so apply a link inside the "
            "loss, as in jnp.exp(f); guard log, sqrt and division against 0 and negative values; "
            "and check that y is finite and in the loss's domain."
        )
