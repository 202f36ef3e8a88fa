"""The value of a loss on any rows."""

from collections.abc import Callable

from jax import Array
from numpy.typing import ArrayLike

from jaxboost.losses.loss import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.scorer import Scorer


def evaluate(
    loss: Loss | Callable[..., Array],
    model: Model,
    X: object,
    y: object = None,
    *,
    sample_weight: ArrayLike | None = None,
    base_margin: ArrayLike | None = None,
    group: ArrayLike | None = None,
) -> float:
    """The weighted mean loss of a model's raw scores, as in `model.history`.

    The loss need not be the one that the model was trained on. Its `params` are the model's learnt
    ones. Any `args` that only its `refresh` gives are computed on these rows, at the model's f0.

    Example:
        >>> import jaxboost as jb
        >>> squared = lambda y, f: (y - f) ** 2
        >>> model = jb.fit(squared, [[0], [0]], [1.0, 3.0], n_estimators=0)
        >>> round(jb.evaluate(squared, model, [[0]], [5.0]), 6)
        9.0
    """
    if not isinstance(model, Model):
        raise TypeError(
            "evaluate(loss, model, X, y) needs a jb.Model, as fit returns or an estimator holds "
            f"in model_; got {type(model).__name__}."
        )
    loss = as_loss(loss)
    if loss.n_outputs != model.n_outputs:
        raise ValueError(
            f"The model has {model.n_outputs} output(s), and the loss has {loss.n_outputs}. Pass "
            f"jb.Loss(fn, n_outputs={model.n_outputs})."
        )
    given = {"sample_weight": sample_weight, "base_margin": base_margin, "group": group}
    rows = SplittableData.of(X, y, given).rows
    scorer = Scorer(loss, None, rows, rows, {"dtype": model.dtype, "init": model.f0})
    return scorer.score(model, model.n_estimators)
