"""The entry point."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jax import Array
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from jaxboost.checks import check_choice, check_integer
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import Method
from jaxboost.tools.comparison.candidates import Candidate, candidates_by_label, check_comparable
from jaxboost.tools.comparison.evaluation import Run, SplitEvaluation
from jaxboost.tools.comparison.result import Comparison, Trial
from jaxboost.tools.selection.data import ROW_OPTIONS, SplittableData
from jaxboost.tools.selection.splits import given_splits, random_splits
from jaxboost.training.loop import is_watched
from jaxboost.training.metrics import MetricLike, as_metric

DEFAULT_METHODS = ("gradient", "hybrid", "newton", "auto")


def compare(
    loss: Loss | Callable[..., Array],
    X: object,
    y: object = None,
    *,
    methods: Iterable[str | Method] | Mapping[str, object] = DEFAULT_METHODS,
    repeats: int = 5,
    splits: Iterable[Sequence[ArrayLike]] | None = None,
    grid: Mapping[str, Iterable[object]] | None = None,
    refit: bool = False,
    metric: MetricLike | None = None,
    **options: object,
) -> Comparison:
    """Tune each method on validation rows and score it on test rows, with the same rows for all.

    A fit that raises `TrainingError` competes with the rounds it completed, and the table gives the
    cause.

    Args:
        loss, X, y: as in `fit`.
        methods: names or `Method`s; or a dict from a label to its own options, `loss` and `grid`
            included.
        repeats: how many random splits into 60, 20 and 20 percent. They keep groups whole, stratify
            class labels, and follow `random_state`.
        splits: your own (train, valid, test) triples of row indices, in place of those.
        grid: option name → values. Every combination is tried, and the rounds are tuned with it.
        refit: whether to fit the chosen settings again on the training and validation rows.
        metric: one function, `Metric` or scorer's name, as in `fit`. Without it, the score is the
            mean of `loss`.
        **options: those of `fit`, for every method.

    Example:
        >>> import jax.numpy as jnp, numpy as np, jaxboost as jb
        >>> x, absolute = np.arange(50.0), lambda y, f: jnp.abs(y - f)
        >>> result = jb.compare(absolute, x[:, None], x, methods=["newton"], repeats=2)
        >>> result.scores  # the absolute error has no curvature to divide by
        {'newton': array([nan, nan])}
    """
    check_choice("refit", refit, (False, True))
    metric = None if metric is None else as_metric(metric, as_loss(loss).link)
    if "method" in options:
        raise TypeError(
            'compare takes several methods: write methods=["newton", "auto"], not method=.'
        )
    loss, data = as_loss(loss), SplittableData.of(X, y, options)
    options = {name: value for name, value in options.items() if name not in ROW_OPTIONS}
    candidates = candidates_by_label(loss, methods, grid, options)
    if metric is None:
        for label, cells in candidates.items():
            for candidate in cells:
                check_comparable(loss, candidate.loss, label)
    if splits is None:
        seed = check_integer("random_state", options.get("random_state", 0), 0)
        partitions = random_splits(data.rows, check_integer("repeats", repeats, 1), seed)
    else:
        partitions = given_splits(splits, data.is_kept)

    trials: dict[str, list[Trial]] = {label: [] for label in candidates}
    n_fits = len(partitions) * sum(map(len, candidates.values()))
    with _progress_bar(n_fits, options.get("verbose")) as bar:
        for split in partitions:
            evaluation = SplitEvaluation(loss, metric, data, split, options, refit)
            for label, cells in candidates.items():
                bar.set_description(label, refresh=False)
                trials[label].append(evaluation.trial(_runs(evaluation, cells, bar)))
    if metric is None:
        return Comparison(trials, "loss")
    return Comparison(trials, metric.name, metric.greater_is_better)


def _runs(evaluation: SplitEvaluation, cells: list[Candidate], bar: tqdm) -> Iterator[Run]:
    for candidate in cells:
        yield evaluation.run(candidate)
        bar.update()


def _progress_bar(n_fits: int, verbose: object) -> tqdm:
    shown = is_watched() if verbose is None else verbose
    return tqdm(total=n_fits, unit="fit", disable=not shown, leave=bool(verbose))
