"""One CART tree, grown as one round of boosting on squared error."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxboost.checks import check_choice, check_number
from jaxboost.data.alignment import check_aligned
from jaxboost.data.columns import is_missing
from jaxboost.data.rows import Rows
from jaxboost.data.tables import from_native
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.pruning import Sample, centre_thresholds, prune
from jaxboost.training.dataset import Dataset
from jaxboost.training.fit import train as train_model
from jaxboost.training.options import Columns

_DEFAULTS: dict[str, object] = {
    "max_depth": None,
    "max_leaves": None,
    "min_samples_leaf": 1,
    "min_child_weight": 0,
    "colsample_bytree": 1.0,
    "colsample_bynode": 1.0,
    "keep_features": (),
    "interaction_constraints": None,
    "dtype": np.float64,
    "backend": "auto",
    "random_state": 0,
}
_ONE_TREE = {
    "method": "gradient",
    "n_estimators": 1,
    "learning_rate": 1,
    "reg_lambda": 0,
    "multi_strategy": "multi_output_tree",
}


def fit_cart(
    X: object,
    y: object,
    *,
    task: str,
    prune_set: object = None,
    sample_weight: ArrayLike | None = None,
    min_impurity_decrease: float = 0,
    gamma: float = 0,
    max_bins: int = 65_535,
    categorical_features: Columns | None = None,
    **options: object,
) -> Model:
    """One classification or regression tree (Breiman, Friedman, Olshen and Stone, 1984).

    Args:
        X: a 2-D array, or a pandas or polars frame.
        y: numbers `(n,)` or `(n, K)` for regression, or labels of any type for classification.
        task: "regression" splits by squared error and predicts means. "classification" splits by
            Gini impurity and predicts class shares, with a column for each of `np.unique(y)`.
        prune_set: `(X, y)` or a `Dataset`. From the bottom up, a subtree becomes a leaf unless
            that raises the squared error, or the number of wrong labels, on these rows.
        min_impurity_decrease: as in scikit-learn.
        sample_weight, gamma, max_bins, categorical_features, **options: those of `fit` that shape
            one tree. By default there is no depth limit, a leaf may hold one row, and bins are
            exact.

    Example:
        >>> import jaxboost as jb
        >>> tree = jb.fit_cart([[0], [0], [4], [4]], ["a", "b", "b", "b"], task="classification")
        >>> tree.predict([[1], [3]])
        array([[0.5, 0.5],
               [0. , 1. ]])
    """
    classifies = check_choice("task", task, ("regression", "classification")) == "classification"
    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        known = ", ".join([*(fit_cart.__kwdefaults__ or ()), *_DEFAULTS])
        raise TypeError(f"fit_cart has no option {unknown[0]!r}. Its options are: {known}.")
    check_aligned(X=X, y=y, sample_weight=sample_weight)
    encode = _one_hot(y) if classifies else lambda y: y
    data = Dataset(
        X,
        encode(y),
        sample_weight=sample_weight,
        max_bins=max_bins,
        categorical_features=categorical_features,
        copy=False,
    )
    train = _sample(data.rows, data)
    held_out = None if prune_set is None else _held_out(prune_set, encode, data)
    if held_out is not None:
        _check_alike(train, held_out, classifies)
    model = _grow(data, train, classifies, min_impurity_decrease, gamma, _DEFAULTS | options)
    tree = centre_thresholds(model.forest, data.schema.categorical, train)
    if held_out is not None:
        error = _mistakes if classifies else _squares
        residuals = train.minus(model.constant), held_out.minus(model.constant)
        tree = prune(tree, data.schema.categorical, *residuals, error)
    return _with_history(dataclasses.replace(model, forest=tree), train)


def _grow(
    data: Dataset,
    train: Sample,
    classifies: bool,
    min_impurity_decrease: float,
    gamma: float,
    options: dict[str, object],
) -> Model:
    """A tree whose gains are the whole falls in impurity, with no γ taken off."""
    # Gini impurity is summed over the classes, and squared error is averaged over the outputs.
    unit = train.weight.sum() * (1 if classifies else train.targets.shape[1])
    gamma = check_number("gamma", gamma)
    gamma += unit * check_number("min_impurity_decrease", min_impurity_decrease)
    # From 0 the class counts add up exactly; from the mean, a large offset in y hides no split.
    mean = np.average(train.targets, axis=0, weights=train.weight)
    start = np.zeros_like(mean) if classifies else mean
    loss = Loss(_half_squares, n_outputs=len(start))
    model = train_model(loss, data, None, options | _ONE_TREE | {"init": start, "gamma": gamma})
    forest = dataclasses.replace(model.forest, gain=model.forest.gain + gamma)
    return dataclasses.replace(model, forest=forest)


def _half_squares(y: Array, f: Array) -> Array:
    """Its gain G²/W is the fall in squared error: for one-hot y, in W times the Gini impurity."""
    return jnp.sum((y - f) ** 2) / 2


def _squares(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.sum((targets - predictions) ** 2, axis=1)


def _mistakes(one_hot: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return 1 - one_hot[np.arange(len(one_hot)), shares.argmax(-1)]


def _one_hot(y: object) -> Callable[[object], np.ndarray]:
    """Encodes labels by y's classes. Any other becomes a row of zeros, which no leaf gets right."""
    classes = np.unique(_labels(y))
    if classes.dtype.kind == "f" and (classes != classes.round()).any():
        raise ValueError(
            'y holds fractions, which are not class labels. Use task="regression", or pass strings.'
        )
    return lambda labels: (_labels(labels)[:, None] == classes).astype(float)


def _labels(y: object) -> np.ndarray:
    labels = np.asarray(from_native("y", y))
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(f"y must hold one label for each row; got shape {labels.shape}.")
    if any(map(is_missing, set(labels.ravel().tolist()))):
        raise ValueError("y has missing labels. Drop those rows.")
    return labels.ravel()


def _sample(rows: Rows, data: Dataset) -> Sample:
    if not isinstance(rows.y, np.ndarray) or rows.y.ndim > 2 or not np.isfinite(rows.y).all():
        raise ValueError("y must be an array of finite numbers, of shape (n,) or (n, K).")
    weight = np.ones(len(rows)) if rows.weight is None else rows.weight
    targets = rows.y.reshape(len(rows), -1).astype(float)
    return Sample(data.schema.encode(rows.table), targets, weight)


def _held_out(prune_set: object, encode: Callable[[object], object], data: Dataset) -> Sample:
    try:
        if isinstance(prune_set, Dataset):
            rows = dataclasses.replace(prune_set.rows, y=encode(prune_set.rows.y))
        elif isinstance(prune_set, tuple | list) and len(prune_set) == 2:
            X, y = prune_set
            check_aligned(X=X, y=y)
            rows = Rows.of(X, encode(y))
        else:
            raise TypeError("prune_set must be one pair (X, y), or a jb.Dataset.")
        return _sample(rows.ordered_like(data.rows), data)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In prune_set: {error}") from error


def _check_alike(train: Sample, held_out: Sample, classifies: bool) -> None:
    wanted, found = train.targets.shape[1], held_out.targets.shape[1]
    if found != wanted:
        raise ValueError(f"prune_set's y must have as many columns as y, {wanted}; got {found}.")
    if classifies and not held_out.targets.any():
        raise ValueError(
            "None of prune_set's labels occurs in y. Write the labels of both in the same way."
        )


def _with_history(model: Model, train: Sample) -> Model:
    """With a history that describes the tree as it is now."""
    errors = _squares(train.targets, model.constant + model.learner_sums(train.matrix))
    history = model.history | {
        "train_loss": np.array([np.average(errors, weights=train.weight) / 2]),
        "n_leaves": np.array([len(model.forest.value)], float),
    }
    return dataclasses.replace(model, history=history)
