"""Cross-validation under the user's own loss."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxboost.data.rows import numeric
from jaxboost.data.tables import as_table
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.tools.plots.history import plot_folds
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.folds import FoldFits, FoldRows, bin_folds, fold_options
from jaxboost.tools.selection.splits import Fold, Splitter, folds_of
from jaxboost.training.dataset import Dataset
from jaxboost.training.fit import own_devices
from jaxboost.training.loop import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """What `cv` returns.

    Attributes:
        n_estimators: the rounds kept: with `early_stopping_rounds`, the best on the folds' mean.
        scores: each fold's mean loss on its held-out rows, after those rounds.
        predictions: for each row of X, the prediction of the model that held it out. It is their
            mean if several did, and NaN if none did.
        history: the mean over the folds of each entry in their models' `history`.
        models: one for each fold.
    """

    n_estimators: int
    scores: np.ndarray
    predictions: np.ndarray
    history: dict[str, np.ndarray]
    models: list[Model]

    def plot(self) -> "Figure":
        """Each fold's losses and metrics by round, and their means."""
        return plot_folds(self.models, self.history)

    def __repr__(self) -> str:
        return (
            f"CrossValidation({len(self.models)} folds, n_estimators={self.n_estimators}, "
            f"loss={self.scores.mean():.4g} ± {self.scores.std():.2g})"
        )


def cv(
    loss: Loss | Callable[..., Array],
    X: object,
    y: object = None,
    *,
    folds: int | Splitter | Iterable[Sequence[ArrayLike]] = 5,
    **options: object,
) -> CrossValidation:
    """Fit on each fold's training rows, and score its held-out rows by the loss.

    With `early_stopping_rounds` the folds stop together, on their mean validation loss or metric.

    Args:
        loss, X, y: as in `fit`.
        folds: a number of random folds, which keep each `group` whole, stratify class labels and
            follow `random_state`; or a scikit-learn splitter; or (train, test) pairs of indices.
        **options: those of `fit`, but for `eval_set`.

    Example:
        >>> import numpy as np, jaxboost as jb
        >>> x = np.arange(100.0)
        >>> result = jb.cv(jb.losses.squared(), x[:, None], x, early_stopping_rounds=5)
        >>> result.scores.shape, result.predictions.shape
        ((5,), (100,))
    """
    loss, checked = as_loss(loss), fold_options("cv", options)
    data = SplittableData.of(X, y, options)
    given = X, y, options.get("group")
    for_splitter = (
        (data.rows.table, data.rows.y, data.rows.group) if isinstance(X, Dataset) else given
    )
    chosen = folds_of(folds, data, checked.random_state, *for_splitter)
    with own_devices(options), progress_bar(checked, checked.n_estimators, "round") as bar:
        take = data.for_loss(loss).take
        parts = [FoldRows(take(fold.train), take(fold.test)) for fold in chosen]
        binned = bin_folds(parts, data.schema(options), data.max_bins(options))
        fits = FoldFits(loss, binned, checked)
        fits.run(bar)
        fits.check_early_stop()
        models = fits.models()
    logged_by_all = [key for key in models[0].history if all(key in x.history for x in models)]
    history = {key: np.mean([own.history[key] for own in models], 0) for key in logged_by_all}
    predictions = _out_of_fold(models, chosen, data, X, options.get("base_margin"))
    return CrossValidation(fits.best, fits.losses(), predictions, history, models)


def _out_of_fold(
    models: list[Model], folds: list[Fold], data: SplittableData, X: object, base_margin: object
) -> np.ndarray:
    """Rows of weight 0 are predicted too, unless their margin is missing."""
    n, table, margin = len(data.is_kept), data.rows.table, data.rows.margin
    predictable = np.ones(n, bool)
    if not data.is_kept.all():
        table = as_table(X)
        if margin is not None and margin.ndim:
            margin = numeric("base_margin", base_margin, n)
            predictable = np.isfinite(margin).reshape(n, -1).all(1)
    sums, counts = np.zeros((n, models[0].n_outputs)), np.zeros((n, 1))
    for model, fold in zip(models, folds, strict=True):
        rows = fold.held_out[predictable[fold.held_out]]
        own_margin = margin if margin is None or margin.ndim == 0 else margin[rows]
        sums[rows] += model.predict(table[rows], base_margin=own_margin).reshape(len(rows), -1)
        counts[rows] += 1
    means = (sums / np.where(counts > 0, counts, np.nan)).astype(models[0].dtype)
    return means[:, 0] if models[0].n_outputs == 1 else means
