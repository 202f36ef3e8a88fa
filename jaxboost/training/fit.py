"""The entry point."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxboost.core.method import Method
from jaxboost.data.rows import Rows, target_arrays
from jaxboost.forking import forked_after_jax_started
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.training.checkpoint import Checkpoint
from jaxboost.training.dataset import Dataset
from jaxboost.training.devices import Devices, devices_for, training_platform
from jaxboost.training.history import Info
from jaxboost.training.initialize import new_runner
from jaxboost.training.loop import Loop
from jaxboost.training.metrics import Metrics
from jaxboost.training.options import DATA_OPTIONS, Columns, Options, PerOutput
from jaxboost.training.setup import Setup, about_eval_set, prepare

RATES_COMPARED = 1000  # between processes; a later difference shows in their trees


def fit(
    loss: Loss | Callable[..., Array],
    X: object,
    y: object = None,
    *,
    method: str | Method = "auto",
    line_search: bool = False,
    n_estimators: int = 100,
    learning_rate: PerOutput | Callable[[int], ArrayLike] = 0.1,
    max_depth: int | str | None = "auto",
    max_leaves: int | None = None,
    grow_policy: str | None = None,
    min_samples_leaf: int | None = None,
    min_child_weight: float = 0,
    min_equivalent_samples: float = 0,
    reg_lambda: PerOutput | None = None,
    reg_alpha: float = 0,
    max_delta_step: float = 0,
    gamma: float = 0,
    subsample: float = 1.0,
    colsample_bytree: float = 1.0,
    colsample_bynode: float = 1.0,
    keep_features: Columns = (),
    max_bins: int = 255,
    categorical_features: Columns | None = None,
    monotone_constraints: Mapping[int | str, int | Sequence[int]] | None = None,
    interaction_constraints: Iterable[Columns] | None = None,
    sample_weight: ArrayLike | None = None,
    base_margin: ArrayLike | None = None,
    group: ArrayLike | None = None,
    eval_set: object = None,
    metric: Metrics | None = None,
    early_stopping_rounds: int | None = None,
    target_loss: float | None = None,
    init: ArrayLike | None = None,
    init_model: Model | None = None,
    multi_strategy: str = "one_output_per_tree",
    hessian: str = "auto",
    base_learner: str = "tree",
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: Mesh | None = None,
    random_state: int = 0,
    callbacks: Sequence[Callable[[Info], bool | None]] = (),
    verbose: bool | None = None,
    **unknown: object,
) -> Model:
    """Boost trees on any loss written in JAX. docs/api.md says more of each option.

    Args:
        loss: `loss(y, f)` for one row, or a `Loss`.
        X: a 2-D array, a SciPy sparse matrix, a pandas or polars frame, or a `Dataset`.
        y: an array, a frame or a dict of arrays, with one entry per row.
        method: "auto", "gradient", "hybrid", "newton", "treeboost", "natural", or a `Method`.
        line_search: whether to search the step ρ in each round.
        n_estimators: the number of rounds.
        learning_rate: a number, one for each output, or a schedule over the rounds from 0.
        max_depth: "auto" is 6, or no limit if `max_leaves` is set. None is no limit.
        max_leaves: the most leaves in a tree.
        grow_policy: "depthwise", "lossguide" (best-first), or "symmetric", with one test for each
            level. None is "lossguide" if `max_leaves` is set, and else "depthwise".
        min_samples_leaf: None is n // 100, kept within 1 to 20; or 1 for symmetric trees.
        min_child_weight: the least split curvature in a leaf.
        min_equivalent_samples: the same, in units of the round's mean row.
        reg_lambda: λ, or one for each output. None is one typical row's worth.
        reg_alpha: α, an L1 penalty on the leaves.
        max_delta_step: the largest size of a leaf before shrinkage; 0 is no limit.
        gamma: γ, which is taken off each split's gain.
        subsample: the share of the rows, or of the groups, in each round.
        colsample_bytree: the share of the features for each tree.
        colsample_bynode: the share of those for each node.
        keep_features: columns that are in every such sample.
        max_bins: for a numeric feature, up to 65,535.
        categorical_features: more columns to treat as categories.
        monotone_constraints: a dict from column to +1 or -1, or to one for each output.
        interaction_constraints: lists of columns that may share a path.
        sample_weight: one weight for each row.
        base_margin: an offset to the raw scores.
        group: each row's group id, for a loss with `over="group"`.
        eval_set: `(X, y)` or a `Dataset` to validate on, or a dict of them by name.
        metric: `metric(y, prediction)` on `eval_set`, a `Metric` or the name of a scikit-learn
            scorer; or a dict of them by name.
        early_stopping_rounds: patience on the first validation set's first metric, or its loss.
        target_loss: stop once the training loss is at or under this.
        init: your own f0.
        init_model: a model to add rounds to.
        multi_strategy: "one_output_per_tree", "sequential" or "multi_output_tree".
        hessian: "diagonal", "full", or "auto", which is full for a few tightly coupled outputs.
        base_learner: "tree", "linear", or "linear_tree" for a ridge fit in each leaf.
        dtype: of the scores. None is float32 for float32 targets that it resolves, else float64.
        backend: "auto", "native" or "jax". Without a mesh, "auto" trains on the CPU.
        mesh: devices to spread the rows over.
        random_state: the seed of all sampling.
        callbacks: each `callback(info)` runs after each round, and stops the fit with True.
        verbose: whether to show a progress bar. None shows one for a long fit in a terminal.

    Raises:
        ValueError, TypeError: before training, for a bad argument, bad data or a bad loss.
        TrainingError: if the fit cannot go on.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> X, y = [[0], [0], [0], [1], [1], [1]], [1.0, 2.0, 9.0, 40.0, 50.0, 99.0]
        >>> model = jb.fit(lambda y, f: jnp.abs(y - f), X, y, n_estimators=1, learning_rate=1)
        >>> model.predict([[0], [1]]).round(6)
        array([ 2., 50.])
    """
    options = {name: x for name, x in locals().items() if name not in ("loss", "X", "y", "unknown")}
    return train(loss, X, y, options | unknown)


def train(
    loss: Loss | Callable[..., Array],
    X: object,
    y: object,
    given: Mapping[str, object],
    report_seconds: Callable[[float], object] | None = None,
) -> Model:
    """`fit`. `report_seconds` is told how long the rounds took, without tracing or compiling."""
    with own_devices(given):
        options = Options.of(given)
        setup = set_up(as_loss(loss), X, y, options)
        loop, began = Loop(setup, options), time.perf_counter()
        try:
            return loop.run()
        finally:
            if report_seconds is not None:
                report_seconds(time.perf_counter() - began - setup.rounds.run.compile_seconds)


@contextlib.contextmanager
def own_devices(given: Mapping[str, object]) -> Iterator[None]:
    """What all training runs under."""
    if forked_after_jax_started():
        raise RuntimeError(
            "jaxboost cannot train in a process that was forked after JAX had started, since JAX "
            'would hang. Start workers with multiprocessing.get_context("spawn").'
        )
    mesh = given.get("mesh")
    with (
        jax.set_mesh(None),  # our arrays must stay off any mesh that the caller has set
        devices_for(mesh).failing_together(),
        training_platform(given.get("backend", Options.backend), mesh),
    ):
        yield


def set_up(loss: Loss, X: object, y: object, options: Options) -> Setup:
    """Everything before the first round."""
    options.check_outputs(loss.n_outputs)
    run = new_runner(options.backend, options.mesh)
    if run.devices.n_processes > 1:
        _agree_on_options(loss, X, options)
    data = _training_data(X, y, options, run.devices)
    valid = {
        name: _valid_rows(name, eval_set, data.rows)
        for name, eval_set in named_sets(options.eval_set).items()
    }
    with jax.enable_x64(True):
        if run.devices.n_processes > 1:
            valid = _agree_on_targets(loss, data.rows, valid, options)
        return prepare(loss, data, valid, options, run)


def named_sets(eval_set: object) -> dict[str, object]:
    """The validation sets by name. One that is given alone is named "valid"."""
    if not isinstance(eval_set, Mapping):
        return {} if eval_set is None else {"valid": eval_set}
    if not eval_set or not all(isinstance(name, str) for name in eval_set):
        raise TypeError(
            'A dict as eval_set needs one or more names, as in {"valid": (X, y)}; it has the keys '
            f"{list(eval_set)}."
        )
    return dict(eval_set)


def _training_data(X: object, y: object, options: Options, devices: Devices) -> Dataset:
    schema = None if options.init_model is None else options.init_model.schema
    given = {name: getattr(options, name) for name in DATA_OPTIONS}
    if not isinstance(X, Dataset):
        return Dataset(X, y, **given, mesh=options.mesh, schema=schema, copy=False)
    if options.max_bins in (Options.max_bins, X.max_bins):
        del given["max_bins"]
    for name, value in ({"y": y} | given).items():
        if value is not None:
            raise ValueError(
                f"X is a jb.Dataset, which holds its own {name}. Pass {name} to jb.Dataset instead."
            )
    return X.for_fit(schema, devices)


def _valid_rows(name: str, eval_set: object, train: Rows) -> Rows:
    with about_eval_set(name):
        if isinstance(eval_set, Dataset | Rows):
            rows = eval_set.rows if isinstance(eval_set, Dataset) else eval_set
        elif isinstance(eval_set, tuple | list) and len(eval_set) == 2:
            rows = Rows.of(*eval_set)
        else:
            raise TypeError(
                'it must be one pair (X, y), or a jb.Dataset. For several, pass {"name": ...}.'
            )
        if train.margin is not None and rows.margin is None:
            raise ValueError(
                "training has a base_margin, so it needs one too: "
                "jb.Dataset(X, y, base_margin=...)."
            )
        rows = rows.ordered_like(train)
        if name == "train" and not _same_targets(rows, train):
            raise ValueError(
                'history["train_loss"] is that of the training rows, and these are others. Give '
                "them another name."
            )
        return rows


def _same_targets(one: Rows, other: Rows) -> bool:
    ours, theirs = target_arrays(one.y), target_arrays(other.y)
    return len(one) == len(other) and all(map(np.array_equal, ours, theirs))


def _agree_on_options(loss: Loss, X: object, options: Options) -> None:
    """Processes that took different steps would wait on each other for ever."""
    from jaxboost.distributed import agreement

    first = 0 if options.init_model is None else options.init_model.n_estimators
    rates = [options.rate(first + r) for r in range(min(options.n_estimators, RATES_COMPARED))]
    facts: dict[str, object] = {
        "kind of X": f"a Dataset of {X.n_processes} process(es)"
        if isinstance(X, Dataset)
        else "a table",
        "n_outputs": loss.n_outputs,
        "use of eval_set": list(named_sets(options.eval_set)),
        "init_model": options.init_model and repr(options.init_model),
        "Checkpoint interval": [
            int(x.every) for x in options.callbacks if isinstance(x, Checkpoint)
        ],
        "dtype": options.dtype and np.dtype(options.dtype).name,
    }
    agreement.assert_equal(facts | options.settings() | {"learning_rate": f"a sum of {sum(rates)}"})


def _agree_on_targets(
    loss: Loss, train: Rows, valid: dict[str, Rows], options: Options
) -> dict[str, Rows]:
    from jaxboost.distributed import agreement

    if loss.over != "batch" and loss.refresh is None:  # set-up refuses those on a mesh
        agreement.check_same_loss(loss, train, np.dtype(options.dtype or train.dtype))
    return {name: agreement.agreed_rows(rows) for name, rows in valid.items()}
