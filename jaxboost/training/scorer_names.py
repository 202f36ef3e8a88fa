"""scikit-learn's named scorers, such as "roc_auc", as functions of (y, prediction)."""

import difflib
from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from jaxboost import links

REGRESSION_WORDS = ("error", "deviance", "variance", "r2")  # one is in each such scorer's name


def named_scorer(name: str, link: links.Link) -> Callable[..., float]:
    """For predictions that went through `link`. A classifier's are logits if there is none."""
    if name not in get_scorer_names():
        near = difflib.get_close_matches(name, get_scorer_names(), n=1)
        advice = f"Did you mean {near[0]!r}?" if near else "See sklearn.metrics.get_scorer_names()."
        raise ValueError(f"metric={name!r} is not the name of a scikit-learn scorer. {advice}")
    is_regression = any(word in name for word in REGRESSION_WORDS)
    if not is_regression and link not in (None, "sigmoid", "softmax"):
        raise ValueError(
            f"metric={name!r} scores a classifier, but the loss has link={link!r}. Pass a "
            "function metric(y, prediction) instead."
        )
    scorer = get_scorer(name)

    def score(y: np.ndarray, prediction: np.ndarray, **weights: np.ndarray) -> float:
        if is_regression:
            return float(scorer(_Regressor(), prediction, y, **weights))
        shares = probabilities(prediction, link)
        is_signed = prediction.ndim == 1 and np.min(y) < 0
        classes = np.array([-1, 1]) if is_signed else np.arange(shares.shape[1])
        return float(scorer(_Classifier(classes), shares, y, **weights))

    score.__name__ = name
    return score


def probabilities(prediction: np.ndarray, link: links.Link) -> np.ndarray:
    """[rows, classes]. One sigmoid for each class need not sum to 1, so they are scaled to."""
    columns = prediction.reshape(len(prediction), -1)
    if link is None:
        columns = links.apply("sigmoid" if prediction.ndim == 1 else "softmax", columns.copy())
    if prediction.ndim == 1:
        return np.hstack([1 - columns, columns])
    return columns / columns.sum(1, keepdims=True)


# A scorer asks an estimator to predict from X. These get the predictions themselves as X.
class _Regressor(RegressorMixin, BaseEstimator):
    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


class _Classifier(ClassifierMixin, BaseEstimator):
    def __init__(self, classes_: np.ndarray) -> None:
        self.classes_ = classes_

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[X.argmax(1)]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return X
