"""scikit-learn estimators on top of `fit`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import cloudpickle
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from jaxboost import losses
from jaxboost.data.alignment import check_aligned
from jaxboost.data.schema import ClassLabel, from_native
from jaxboost.data.sparse import is_sparse
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import Method
from jaxboost.model.model import Model
from jaxboost.training.dataset import Dataset
from jaxboost.training.devices import devices_for
from jaxboost.training.fit import fit
from jaxboost.training.history import Info
from jaxboost.training.metrics import Metric
from jaxboost.training.options import Columns


@dataclasses.dataclass(eq=False, repr=False)
class _Booster(BaseEstimator):
    """The parameters are the options of `fit`, but for those that come with the rows."""

    loss: Loss | Callable[..., Array] | None = None
    _: dataclasses.KW_ONLY
    method: str | Method = "auto"
    line_search: bool = False
    n_estimators: int = 100
    learning_rate: float | Callable[[int], ArrayLike] = 0.1
    max_depth: int | str | None = "auto"
    max_leaves: int | None = None
    grow_policy: str | None = None
    min_samples_leaf: int | None = None
    min_child_weight: float = 0
    min_equivalent_samples: float = 0
    reg_lambda: float | None = None
    reg_alpha: float = 0
    max_delta_step: float = 0
    gamma: float = 0
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bynode: float = 1.0
    keep_features: Columns = ()
    max_bins: int = 255
    categorical_features: Columns | None = None
    monotone_constraints: Mapping[int | str, int] | None = None
    interaction_constraints: Sequence[Columns] | None = None
    metric: Callable[..., float] | Metric | None = None
    early_stopping_rounds: int | None = None
    target_loss: float | None = None
    init: ArrayLike | None = None
    init_model: Model | None = None
    multi_strategy: str = "one_output_per_tree"
    hessian: str = "auto"
    base_learner: str = "tree"
    dtype: DTypeLike | None = None
    backend: str = "auto"
    mesh: Mesh | None = None
    random_state: int | np.random.RandomState | None = 0
    callbacks: Sequence[Callable[[Info], bool | None]] = ()
    verbose: bool | None = None

    def fit(
        self,
        X: object,
        y: object,
        sample_weight: ArrayLike | None = None,
        *,
        eval_set: object = None,
        base_margin: ArrayLike | None = None,
        group: ArrayLike | None = None,
    ) -> Self:
        """Train, and keep the result as `model_`. The arguments mean what they do in `jb.fit`."""
        devices = devices_for(self.mesh)
        with devices.failing_together():
            X = _as_table(X, self)
            check_aligned(
                X=X, y=y, sample_weight=sample_weight, base_margin=base_margin, group=group
            )
            validate_data(self, X, y, skip_check_array=True)
            loss, y, eval_set = self._task(y, eval_set)
        options = self.get_params(deep=False) | {"loss": loss}
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            options["random_state"] = int(devices.concatenate(np.array([seed]))[0])
        options |= {"sample_weight": sample_weight, "base_margin": base_margin, "group": group}
        self.model_ = self._finish(fit(X=X, y=y, eval_set=eval_set, **options))
        return self

    @property
    def n_estimators_(self) -> int:
        """The rounds kept."""
        return self._fitted().n_estimators

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the splits' total gain."""
        gain = self._fitted().feature_importance("gain")
        return gain / (gain.sum() or 1)

    def __getstate__(self) -> dict[str, object]:
        """Losses, schedules and metrics are often lambdas or closures, which `pickle` cannot store.

        Nothing can store a mesh's devices, so the copy has no mesh.
        """
        state = dict(super().__getstate__())
        parameters = {name: state.pop(name) for name in self.get_params(deep=False)}
        return state | {"parameters": cloudpickle.dumps(parameters | {"mesh": None})}

    def __setstate__(self, state: dict[str, object]) -> None:
        parameters = cloudpickle.loads(state.pop("parameters"))
        super().__setstate__(parameters | state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _task(self, y: object, eval_set: object) -> tuple[Loss, object, object]:
        """The loss, with y and the validation set as that loss reads them."""
        raise NotImplementedError

    def _finish(self, model: Model) -> Model:
        """The model with whatever the estimator records in it."""
        return model

    def _fitted(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def _checked(self, X: object) -> object:
        """X for prediction. A frame's columns are found by name, so their order is not checked."""
        X = _as_table(X, self)
        if isinstance(X, np.ndarray) or is_sparse(X) or self.model_.schema.names is None:
            validate_data(self, X, reset=False, skip_check_array=True)
        return X


class JaxBoostRegressor(RegressorMixin, _Booster):
    """Boosted trees for any JAX loss, as a scikit-learn regressor.

    Args:
        loss: `loss(y, f)` or a `Loss`; None is squared error. The other parameters are the options
            of `jb.fit`.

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

    def score(self, X: object, y: object, sample_weight: ArrayLike | None = None) -> float:
        """R² of the predictions, whatever the loss."""
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def _task(self, y: object, eval_set: object) -> tuple[Loss, object, object]:
        if self.loss is None:
            return losses.squared(), column_or_1d(y, warn=True), eval_set
        return as_loss(self.loss), y, eval_set


class JaxBoostClassifier(ClassifierMixin, _Booster):
    """Boosted trees for any JAX loss, as a scikit-learn classifier.

    Args:
        loss: `loss(y, f)` or a `Loss`; None is the log loss. It sees y as 0…K−1, the label's place
            in `classes_`. A bare function gets one score and the sigmoid link for two classes, and
            K scores and the softmax link for more. The other parameters are the options of
            `jb.fit`.

    Attributes:
        classes_: the labels, sorted.
        model_: the fitted `Model`.
    """

    def predict(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """The likeliest labels."""
        return self._labels(self.decision_function(X, base_margin=base_margin))

    def predict_proba(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Probabilities `(n, K)`, in the order of `classes_`."""
        return _probabilities(self._fitted().predict(self._checked(X), base_margin=base_margin))

    def decision_function(self, X: object, *, base_margin: ArrayLike | None = None) -> np.ndarray:
        """Raw scores `(n, K)`; for two classes `(n,)`, positive in favour of `classes_[1]`."""
        scores = self._fitted().predict(self._checked(X), raw=True, base_margin=base_margin)
        return _decision(scores)

    def staged_predict(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The labels after each round."""
        stages = self._fitted().staged_predict(self._checked(X), raw=True, base_margin=base_margin)
        return map(self._labels, map(_decision, stages))

    def staged_predict_proba(
        self, X: object, *, base_margin: ArrayLike | None = None
    ) -> Iterator[np.ndarray]:
        """The probabilities after each round."""
        stages = self._fitted().staged_predict(self._checked(X), base_margin=base_margin)
        return map(_probabilities, stages)

    def score(self, X: object, y: object, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy of the predicted labels."""
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def _task(self, y: object, eval_set: object) -> tuple[Loss, object, object]:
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
        return _class_loss(self.loss, len(self.classes_)), codes, self._encode_eval_set(eval_set)

    def _finish(self, model: Model) -> Model:
        schema = dataclasses.replace(model.schema, classes=_class_labels(self.classes_))
        return dataclasses.replace(model, schema=schema)

    def _encode_eval_set(self, eval_set: object) -> object:
        if isinstance(eval_set, Dataset):
            eval_set = copy.copy(eval_set)
            codes = self._codes(eval_set.rows.y)
            eval_set.rows = dataclasses.replace(eval_set.rows, y=codes, y_fields=None)
        elif isinstance(eval_set, tuple | list) and len(eval_set) == 2:
            check_aligned(**{"eval_set[0]": eval_set[0], "eval_set[1]": eval_set[1]})
            return eval_set[0], self._codes(eval_set[1])
        return eval_set

    def _codes(self, y: object) -> np.ndarray:
        code = {label: k for k, label in enumerate(self.classes_.tolist())}
        labels = column_or_1d(y).tolist()
        if unknown := set(labels) - code.keys():
            raise ValueError(
                f"eval_set has labels that y lacks: {sorted(unknown, key=str)}. Drop those rows, "
                "or stratify the split."
            )
        return np.array([code[label] for label in labels])

    def _labels(self, decision: np.ndarray) -> np.ndarray:
        codes = decision.argmax(1) if decision.ndim == 2 else (decision > 0).astype(int)
        return self.classes_[codes]


def _as_table(X: object, estimator: BaseEstimator) -> object:
    """Frames stay as they are, so that their categories reach the trees."""
    if isinstance(from_native("X", X), nw.DataFrame):
        return X
    return check_array(
        X,
        accept_sparse=["csr", "csc"],
        dtype=None,
        ensure_all_finite=False,
        estimator=estimator,
        input_name="X",
    )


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


def _probabilities(predictions: np.ndarray) -> np.ndarray:
    """One sigmoid for each class, as in one-against-the-rest, need not sum to 1."""
    if predictions.ndim == 1:
        return np.column_stack([1 - predictions, predictions])
    return predictions / predictions.sum(1, keepdims=True)
