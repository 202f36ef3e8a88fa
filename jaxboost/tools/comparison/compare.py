"""The entry point."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from jaxboost.checks import check_choice, check_integer
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import Method
from jaxboost.sharding.shards import Shards
from jaxboost.tools.comparison.candidates import ROW_OPTIONS, Candidate, candidates
from jaxboost.tools.comparison.contest import Contest, Run
from jaxboost.tools.comparison.judge import Metric, check_comparable
from jaxboost.tools.comparison.result import Comparison, Trial
from jaxboost.tools.comparison.source import Source
from jaxboost.tools.comparison.splits import given_splits, random_splits


def compare(
    loss: Loss | Callable[..., Any],
    X: Any,
    y: Any = None,
    *,
    methods: Iterable[str | Method] | Mapping[str, Any] = ("gradient", "hybrid", "newton", "auto"),
    repeats: int = 5,
    splits: Iterable[Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    refit: bool = False,
    metric: Metric | None = None,
    **options: Any,
) -> Comparison:
    """Tune each method on validation rows and score it on test rows, with the same rows for all.

    Args:
        loss, X, y: as in `fit`.
        methods: names or `Method`s; or a dict from a label to its own options, `loss` and `grid` included.
        repeats: how many random splits into 60, 20 and 20 percent. They keep groups whole, stratify
            class labels, and follow `random_state`.
        splits: your own (train, valid, test) triples of row indices, in place of those.
        grid: option name → values. Every combination is tried, and the round count is tuned with it.
        refit: whether to fit the chosen settings again on the training and validation rows together.
        metric: `metric(y, prediction)`, lower being better. Without one, the score is the mean of `loss`.
        **options: those of `fit`, for every method.

    A fit that raises `TrainingError` competes with the rounds it completed, and the table gives the cause.

    Example:
        >>> import jax.numpy as jnp, numpy as np, jaxboost as jb
        >>> x = np.arange(50.0)
        >>> result = jb.compare(lambda y, f: jnp.abs(y - f), x[:, None], x, methods=["newton"], repeats=2)
        >>> result.scores  # the absolute error has no curvature to divide by
        {'newton': array([nan, nan])}
    """
    check_choice("refit", refit, (False, True))
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function metric(y, prediction); got {metric!r}.")
    if "method" in options:
        raise TypeError(
            'compare takes several methods: write methods=["newton", "auto"], not method=.'
        )
    if Shards.of(options.get("mesh")).peers.count > 1:
        raise ValueError(
            "compare splits and scores the rows of one process, so mesh must hold only its own devices."
        )
    loss, source = as_loss(loss), Source.of(X, y, options)
    options = {name: value for name, value in options.items() if name not in ROW_OPTIONS}
    field = candidates(loss, methods, grid, options)
    for label, cells in field.items() if metric is None else ():
        for candidate in cells:
            check_comparable(loss, candidate.loss, label)
    if splits is None:
        parts = random_splits(
            source.rows, check_integer("repeats", repeats, 1), options.get("random_state", 0)
        )
    else:
        parts = given_splits(splits, source.counts)

    trials: dict[str, list[Trial]] = {label: [] for label in field}
    with _progress_bar(len(parts) * sum(map(len, field.values())), options.get("verbose")) as bar:
        for repeat, split in enumerate(parts):
            contest = Contest(loss, metric, source, split, options, refit)
            for candidate in itertools.chain(*field.values()) if repeat == 0 else ():
                contest.warm_up(candidate)
            for label, cells in field.items():
                bar.set_description(label, refresh=False)
                trials[label].append(contest.trial(_runs(contest, cells, bar)))
    return Comparison(trials, _name_of(metric))


def _runs(contest: Contest, cells: list[Candidate], bar: tqdm) -> Iterator[Run]:
    for candidate in cells:
        yield contest.run(candidate)
        bar.update()


def _name_of(metric: Metric | None) -> str:
    name = "loss" if metric is None else getattr(metric, "__name__", "")
    return name if name.isidentifier() else "metric"


def _progress_bar(fits: int, verbose: bool | None) -> tqdm:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=fits,
        unit="fit",
        disable=not (watched if verbose is None else verbose),
        leave=bool(verbose),
    )
