"""A validation metric, and which way it is better."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

# scikit-learn's metrics that end in "_score" are better when higher, and so are these.
OTHER_SCORES = ("matthews_corrcoef",)


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric for `eval_set`. A bare function is better when lower, unless it is a score of
    scikit-learn's, such as `roc_auc_score`.

    Args:
        fn: `fn(y, prediction)`. It also gets `sample_weight=` if the validation rows have weights.
        greater_is_better: whether early stopping and `compare` look for its highest value.

    Example:
        >>> import jaxboost as jb
        >>> accuracy = jb.Metric(lambda y, p: ((p > 0.5) == y).mean(), greater_is_better=True)
    """

    fn: Callable[..., float]
    greater_is_better: bool = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"metric must be a function metric(y, prediction); got {self.fn!r}.")

    def __call__(
        self, y: object, prediction: np.ndarray, sample_weight: np.ndarray | None = None
    ) -> float:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(self.fn(y, prediction, **weights))

    @property
    def sign(self) -> int:
        """What turns its values into ones that are better when lower."""
        return -1 if self.greater_is_better else 1

    @property
    def name(self) -> str:
        name = getattr(_bare(self.fn), "__name__", "")
        return name if name.isidentifier() else "metric"


def as_metric(metric: Callable[..., float] | Metric) -> Metric:
    if isinstance(metric, Metric):
        return metric
    fn = _bare(metric)
    name, module = getattr(fn, "__name__", ""), getattr(fn, "__module__", None) or ""
    is_score = name.endswith("_score") or name in OTHER_SCORES
    return Metric(metric, greater_is_better=module.startswith("sklearn.") and is_score)


def runs_against(scores: np.ndarray, losses: np.ndarray) -> bool:
    """Whether scores that should fall rose, while the validation loss fell from the start."""
    if len(losses) < 3 or not (np.isfinite(scores).all() and np.isfinite(losses).all()):
        return False
    falling = slice(losses.argmin() + 1)
    scores, losses = scores[falling], losses[falling]
    worse = len(scores) >= 3 and scores[-1] > scores[0] and scores.argmin() < len(scores) / 2
    return bool(worse and np.corrcoef(scores, losses)[0, 1] < -0.5)


def _bare(fn: Callable[..., float]) -> Callable[..., float]:
    return _bare(fn.func) if isinstance(fn, functools.partial) else fn
