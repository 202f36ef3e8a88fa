"""The scikit-learn classifier, with its handling of labels and class weights."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite

from jaxboost import losses
from jaxboost.checks import check_choice
from jaxboost.data.alignment import check_aligned
from jaxboost.data.rows import Rows, read_weights
from jaxboost.data.schema import ClassLabel
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.estimators.base import Booster, Task
from jaxboost.training.dataset import Dataset
from jaxboost.training.devices import devices_for
from jaxboost.training.fit import named_sets
from jaxboost.training.scorer_names import probabilities
from jaxboost.training.setup import about_eval_set


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class JaxBoostClassifier(ClassifierMixin, Booster):
    """Boosted trees for any JAX loss, as a scikit-learn classifier.

    Args:
        loss: `loss(y, f)` or a `Loss`; None is the log loss. It sees y as 0…K−1, the label's place
            in `classes_`. A bare function gets one score and the sigmoid link for two classes, and
            K scores and the softmax link for more.
        class_weight: "balanced", or a dict from label to weight. It multiplies the weights of the
            training and the validation rows.

    The other parameters are as in `JaxBoostRegressor`.

    Attributes:
        classes_: the labels, sorted.
        model_: the fitted `Model`.
    """

    __metadata_request__predict_proba: ClassVar = {"base_margin": True}
    __metadata_request__predict_log_proba: ClassVar = {"base_margin": True}
    __metadata_request__decision_function: ClassVar = {"base_margin": True}

    class_weight: str | Mapping[object, float] | None = None

    def predict(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """The likeliest labels."""
        return self._labels(self.decision_function(X, base_margin=base_margin))

    def predict_proba(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Probabilities `(n, K)`, in the order of `classes_`."""
        model = self._fitted()
        return probabilities(model.predict(self._checked(X), base_margin=base_margin), model.link)

    def predict_log_proba(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Their logarithms, which stay finite where a probability rounds to 0."""
        model = self._fitted()
        scores = model.predict(self._checked(X), raw=True, base_margin=base_margin)
        if scores.ndim == 1:
            return log_expit(np.column_stack([-scores, scores]))
        return log_softmax(log_expit(scores) if model.link == "sigmoid" else scores, axis=1)

    def decision_function(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Raw scores `(n, K)`; for two classes `(n,)`, positive in favour of `classes_[1]`."""
        scores = self._fitted().predict(self._checked(X), raw=True, base_margin=base_margin)
        return _decision(scores)

    def staged_predict(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The labels after each round."""
        return map(self._labels, self.staged_decision_function(X, base_margin=base_margin))

    def staged_decision_function(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The raw scores after each round."""
        stages = self._fitted().staged_predict(self._checked(X), raw=True, base_margin=base_margin)
        return map(_decision, stages)

    def staged_predict_proba(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The probabilities after each round."""
        stages = self._fitted().staged_predict(self._checked(X), base_margin=base_margin)
        return (probabilities(stage, self.model_.link) for stage in stages)

    score = Booster.score  # which the mixin's would hide

    def _loss(self) -> Loss:
        return _class_loss(self.loss, len(self.classes_))

    def _usual_score(
        self, X: object, y: object, sample_weight: ArrayLike | None, base_margin: ArrayLike | None
    ) -> float:
        labels = self.predict(X, base_margin=base_margin)
        return accuracy_score(y, labels, sample_weight=sample_weight)

    def _task(self, y: object, sample_weight: ArrayLike | None, eval_set: object) -> Task:
        labels = column_or_1d(y, warn=True)
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        local, codes = np.unique(labels, return_inverse=True)
        classes, devices = local, devices_for(self.mesh)
        if devices.n_processes > 1:  # an array of Python objects cannot be sent
            classes = np.unique(devices.concatenate(np.array(local.tolist())))
        self.classes_ = _continued_classes(classes, self.init_model)
        if len(self.classes_) == 1:
            raise ValueError(
                f"y holds only one class, {self.classes_.tolist()[0]!r}; a classifier needs two "
                "or more."
            )
        codes = np.searchsorted(self.classes_, local)[codes]
        by_class = self._class_weights(codes, sample_weight)
        sets = {
            name: self._encoded(name, own, by_class) for name, own in named_sets(eval_set).items()
        }
        return Task(codes, _weighted(sample_weight, by_class, codes), sets or None)

    def _class_weights(
        self, codes: np.ndarray, sample_weight: ArrayLike | None
    ) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        if isinstance(self.class_weight, Mapping):
            given = dict(self.class_weight)
            return compute_class_weight(given, classes=self.classes_, y=self.classes_)
        check_choice("class_weight, if it is no dict,", self.class_weight, ("balanced",))
        weight = None if sample_weight is None else read_weights(sample_weight, len(codes))
        totals = np.bincount(codes, weight, len(self.classes_))
        totals = devices_for(self.mesh).concatenate(totals[None]).sum(0)
        return totals[totals > 0].mean() / np.where(totals > 0, totals, totals.max())

    def _finish(self, model: Model) -> Model:
        schema = dataclasses.replace(model.schema, classes=_class_labels(self.classes_))
        return dataclasses.replace(model, schema=schema)

    def _encoded(self, name: str, eval_set: object, by_class: np.ndarray | None) -> object:
        """A validation set with codes in place of its labels, and with the classes' weights."""
        with about_eval_set(name):
            if isinstance(eval_set, Dataset):
                rows, codes = eval_set.rows, self._targets(eval_set.rows.y)
                weight = _weighted(rows.weight, by_class, codes)
                return Rows.of(rows.table, codes, weight, rows.margin, rows.group)
            if isinstance(eval_set, tuple | list) and len(eval_set) == 2:
                check_aligned(**{"eval_set[0]": eval_set[0], "eval_set[1]": eval_set[1]})
                codes = self._targets(eval_set[1])
                return Rows.of(eval_set[0], codes, _weighted(None, by_class, codes))
        return eval_set

    def _targets(self, y: object) -> np.ndarray:
        code = {label: k for k, label in enumerate(self.classes_.tolist())}
        labels = column_or_1d(y).tolist()
        if unknown := set(labels) - code.keys():
            raise ValueError(
                f"The held-out rows have labels that y lacks: {sorted(unknown, key=str)}. Drop "
                "those rows, or stratify the split."
            )
        return np.array([code[label] for label in labels])

    def _labels(self, decision: np.ndarray) -> np.ndarray:
        codes = decision.argmax(1) if decision.ndim == 2 else (decision > 0).astype(int)
        return self.classes_[codes]


def _weighted(
    weight: ArrayLike | None, by_class: np.ndarray | None, codes: np.ndarray
) -> ArrayLike | None:
    if by_class is None:
        return weight
    return by_class[codes] * (1 if weight is None else read_weights(weight, len(codes)))


def _class_labels(classes: np.ndarray) -> tuple[ClassLabel, ...]:
    """The classes as a model file can hold them."""
    labels = classes.tolist() if classes.dtype.kind not in "mM" else classes
    return tuple(label if isinstance(label, str | int | float) else str(label) for label in labels)


def _continued_classes(classes: np.ndarray, init_model: Model | None) -> np.ndarray:
    """y's classes, or those of the model that is continued, whose outputs stand for them."""
    known = init_model.schema.classes if isinstance(init_model, Model) else None
    labels = _class_labels(classes)
    if known is None or labels == known:
        return classes
    if new := [label for label in labels if label not in known]:
        raise ValueError(
            f"y has the classes {new}, which init_model lacks: it was trained on {list(known)}. "
            "Drop those rows, or train a new classifier on all the classes."
        )
    return np.array(known, classes.dtype if classes.dtype.kind in "OmM" else None)


def _class_loss(given: Loss | Callable[..., Array] | None, n_classes: int) -> Loss:
    if given is None:
        return losses.logistic() if n_classes == 2 else losses.softmax(n_classes)
    usual = 1 if n_classes == 2 else n_classes
    loss = given if isinstance(given, Loss) else Loss(given, n_outputs=usual)
    if loss.n_outputs not in (usual, n_classes):
        raise ValueError(
            f"y has {n_classes} classes, so the loss needs n_outputs={usual}; it has "
            f"{loss.n_outputs}."
        )
    if loss.link not in (None, "sigmoid", "softmax"):
        raise ValueError(
            f'A classifier\'s loss needs link="sigmoid" or "softmax" for probabilities; got '
            f"{loss.link!r}."
        )
    usual_link = "sigmoid" if loss.n_outputs == 1 else "softmax"
    return dataclasses.replace(loss, link=loss.link or usual_link)


def _decision(scores: np.ndarray) -> np.ndarray:
    return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores
