"""The scikit-learn regressor."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, column_or_1d

from jaxboost import losses
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.tools.estimators.base import Booster


class JaxBoostRegressor(RegressorMixin, Booster):
    """Boosted trees for any JAX loss, as a scikit-learn regressor.

    Args:
        loss: `loss(y, f)` or a `Loss`; None is squared error.
        validation_fraction: the share of the rows to hold out, where `fit` gets no `eval_set`.
        scoring: "loss" makes `score` minus the mean loss, so that a search minimises it.
        autofit, time_limit: whether to train by `jb.autofit`, which then holds fixed the
            parameters that differ from their defaults.

    The other parameters are the options of `jb.fit`.

    Attributes:
        model_: the fitted `Model`.
    """

    def predict(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Predictions through the loss's link: `(n,)`, or `(n, K)` for a loss with K outputs."""
        return self._fitted().predict(self._checked(X), base_margin=base_margin)

    def staged_predict(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The predictions after each round."""
        return self._fitted().staged_predict(self._checked(X), base_margin=base_margin)

    score = Booster.score  # which the mixin's would hide

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = isinstance(self.loss, Loss) and self.loss.n_outputs > 1
        return tags

    def _loss(self) -> Loss:
        return losses.squared() if self.loss is None else as_loss(self.loss)

    def _targets(self, y: object) -> object:
        return column_or_1d(y, warn=True) if self.loss is None else y

    def _usual_score(
        self, X: object, y: object, sample_weight: ArrayLike | None, base_margin: ArrayLike | None
    ) -> float:
        return r2_score(y, self.predict(X, base_margin=base_margin), sample_weight=sample_weight)
