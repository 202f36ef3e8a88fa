"""One yardstick for every method: the metric, or else the mean of the shared loss."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxboost.training.dataset import Dataset
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.objectives.binding import targets
from jaxboost.objectives.objective import Objective
from jaxboost.shapes import pad_to
from jaxboost.training.options import Options
from jaxboost.training.setup import prepare

Metric = Callable[..., float]


def check_comparable(shared: Loss, own: Loss, label: str) -> None:
    """Without a metric, the shared loss scores a model that was trained on another."""
    alike = (own.n_outputs, own.link) == (shared.n_outputs, shared.link)
    if own is not shared and not (alike and (shared.params is None or own.fn is shared.fn)):
        raise ValueError(
            f"The loss of methods[{label!r}] differs from the shared one in its outputs, link or parameters, so the "
            "shared loss cannot score it. Pass metric=, a function of (y, prediction)."
        )


@dataclasses.dataclass(frozen=True)
class Judge:
    loss: Loss
    metric: Metric | None
    held_out: Dataset
    train: Dataset  # from which a loss with `refresh` takes its args
    options: Mapping[str, Any]

    def score(self, model: Model, rounds: int) -> float:
        rows = self.held_out.rows
        return self._score(model, model.predict(rows.table, n_estimators=rounds, **self._how))

    def curve(self, model: Model, earlier: int) -> np.ndarray:
        """The score after each round but the `earlier` ones."""
        stages = model.staged_predict(self.held_out.rows.table, **self._how)
        return np.array(
            [self._score(model, stage) for stage in itertools.islice(stages, earlier, None)]
        )

    @property
    def _how(self) -> dict[str, Any]:
        return {"raw": self.metric is None, "base_margin": self.held_out.rows.margin}

    def _score(self, model: Model, prediction: np.ndarray) -> float:
        if self.metric is None:
            return self._mean_loss(prediction, model.loss_params)
        weight = self.held_out.rows.weight
        return float(
            self.metric(
                self._y, prediction, **({} if weight is None else {"sample_weight": weight})
            )
        )

    def _mean_loss(self, raw: np.ndarray, params: Any) -> float:
        objective = (
            self._objective if self.loss.params is None else self._objective.replace(params=params)
        )
        scores = pad_to(raw.reshape(len(raw), -1), len(objective.weight), None).T.astype(
            objective.weight.dtype
        )
        with jax.enable_x64(True):
            return float(
                np.asarray(_unit_losses(objective, scores)).sum(dtype=float)
                / float(objective.total_weight)
            )

    @functools.cached_property
    def _y(self) -> Any:
        return targets(
            self.loss,
            self.held_out.rows,
            np.dtype(self.options.get("dtype") or self.train.rows.dtype),
        )

    @functools.cached_property
    def _objective(self) -> Objective:
        """The very one that `fit` would validate with."""
        own = {
            name: self.options[name]
            for name in ("dtype", "init", "backend")
            if name in self.options
        }
        with jax.enable_x64(True):
            valid = prepare(
                self.loss, self.train, Options(eval_set=self.held_out, **own)
            ).problem.valid
        assert valid is not None
        return valid


@jax.jit
def _unit_losses(objective: Objective, scores: jax.Array) -> jax.Array:
    return objective.losses(scores)
