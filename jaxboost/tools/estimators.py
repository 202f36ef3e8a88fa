"""scikit-learn estimators on top of `fit`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import cloudpickle
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from jaxboost import losses
from jaxboost.checks import check_choice, check_integer, check_number
from jaxboost.data.alignment import check_aligned
from jaxboost.data.rows import Rows, read_weights
from jaxboost.data.schema import ClassLabel, from_native
from jaxboost.data.sparse import is_sparse
from jaxboost.losses.loss import Loss, as_loss
from jaxboost.methods import Method
from jaxboost.model.model import Model
from jaxboost.tools.selection.autofit import autofit
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.evaluate import evaluate
from jaxboost.tools.selection.splits import random_holdout
from jaxboost.training.dataset import Dataset
from jaxboost.training.devices import devices_for
from jaxboost.training.fit import fit, named_sets, train
from jaxboost.training.history import Info
from jaxboost.training.metrics import Metrics
from jaxboost.training.options import DATA_OPTIONS, Columns, Options, PerOutput
from jaxboost.training.scorer_names import probabilities
from jaxboost.training.setup import about_eval_set


class _Task(NamedTuple):
    """What comes with the rows, as the loss reads it."""

    y: object
    sample_weight: ArrayLike | None
    eval_set: object


@dataclasses.dataclass(eq=False, repr=False)
class _Booster(BaseEstimator):
    """The options of `fit`, but for those that come with the rows; then the estimators' own."""

    # Under scikit-learn's metadata routing, a model that trains with these needs them to score.
    __metadata_request__fit: ClassVar = {"base_margin": True, "group": True}
    __metadata_request__score: ClassVar = {"base_margin": True, "group": True}
    __metadata_request__predict: ClassVar = {"base_margin": True}

    loss: Loss | Callable[..., Array] | None = None
    _: dataclasses.KW_ONLY
    method: str | Method = "auto"
    line_search: bool = False
    n_estimators: int = 100
    learning_rate: PerOutput | Callable[[int], ArrayLike] = 0.1
    max_depth: int | str | None = "auto"
    max_leaves: int | None = None
    grow_policy: str | None = None
    min_samples_leaf: int | None = None
    min_child_weight: float = 0
    min_equivalent_samples: float = 0
    reg_lambda: PerOutput | None = None
    reg_alpha: float = 0
    max_delta_step: float = 0
    gamma: float = 0
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bynode: float = 1.0
    keep_features: Columns = ()
    max_bins: int = 255
    categorical_features: Columns | None = None
    monotone_constraints: Mapping[int | str, int | Sequence[int]] | None = None
    interaction_constraints: Sequence[Columns] | None = None
    metric: Metrics | None = None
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
    validation_fraction: float | None = None
    scoring: str | None = None
    autofit: bool = False
    time_limit: float | None = None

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
            self._check_own_parameters()
            y, sample_weight, eval_set = self._task(y, sample_weight, eval_set)
            loss = self._loss()
        names = {field.name for field in dataclasses.fields(Options)}
        options = {name: x for name, x in self.get_params(deep=False).items() if name in names}
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            options["random_state"] = int(devices.concatenate(np.array([seed]))[0])
        options |= {"sample_weight": sample_weight, "base_margin": base_margin, "group": group}
        options["eval_set"] = eval_set
        if self.autofit:
            fixed = {name: x for name, x in options.items() if not _is_default(name, x)}
            model = autofit(loss, X, y, time_limit=self.time_limit, **fixed)
        elif self.validation_fraction is not None and eval_set is None:
            model = _fit_with_holdout(loss, X, y, self.validation_fraction, options)
        else:
            model = fit(loss, X, y, **options)
        self.model_ = self._finish(model)
        return self

    def score(
        self,
        X: object,
        y: object,
        sample_weight: ArrayLike | None = None,
        *,
        base_margin: ArrayLike | None = None,
        group: ArrayLike | None = None,
    ) -> float:
        """R² for a regressor, accuracy for a classifier; with scoring="loss", −(the mean loss)."""
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        if self.scoring is None:
            return self._usual_score(X, y, sample_weight, base_margin)
        model, X, y = self._fitted(), self._checked(X), self._targets(y)
        given = {"sample_weight": sample_weight, "base_margin": base_margin, "group": group}
        return -evaluate(self._loss(), model, X, y, **given)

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
        tags.input_tags.categorical = True
        tags.input_tags.sparse = True
        return tags

    def _check_own_parameters(self) -> None:
        check_choice("scoring", self.scoring, (None, "loss"))
        check_choice("autofit", self.autofit, (False, True))
        if self.time_limit is not None and not self.autofit:
            raise ValueError("time_limit needs autofit=True.")
        if self.validation_fraction is None:
            return
        if check_number("validation_fraction", self.validation_fraction, 0, 1, strict=True) == 1:
            raise ValueError("validation_fraction must be under 1, to leave rows to train on.")
        if self.autofit:
            raise ValueError("autofit=True makes its own folds, so leave out validation_fraction.")
        if devices_for(self.mesh).n_processes > 1:
            raise ValueError("validation_fraction splits the rows of one process. Pass eval_set.")

    def _task(self, y: object, sample_weight: ArrayLike | None, eval_set: object) -> _Task:
        return _Task(self._targets(y), sample_weight, eval_set)

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _targets(self, y: object) -> object:
        """y as the loss reads it."""
        raise NotImplementedError

    def _usual_score(
        self, X: object, y: object, sample_weight: ArrayLike | None, base_margin: ArrayLike | None
    ) -> float:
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

    score = _Booster.score  # which the mixin's would hide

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


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class JaxBoostClassifier(ClassifierMixin, _Booster):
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

    score = _Booster.score  # which the mixin's would hide

    def _loss(self) -> Loss:
        return _class_loss(self.loss, len(self.classes_))

    def _usual_score(
        self, X: object, y: object, sample_weight: ArrayLike | None, base_margin: ArrayLike | None
    ) -> float:
        labels = self.predict(X, base_margin=base_margin)
        return accuracy_score(y, labels, sample_weight=sample_weight)

    def _task(self, y: object, sample_weight: ArrayLike | None, eval_set: object) -> _Task:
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
        return _Task(codes, _weighted(sample_weight, by_class, codes), sets or None)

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


def _is_default(name: str, value: object) -> bool:
    default = getattr(Options, name)
    return value is default or (type(value) is type(default) and value == default)


def _fit_with_holdout(
    loss: Loss, X: object, y: object, fraction: float, options: Mapping[str, object]
) -> Model:
    data = SplittableData.of(X, y, options)
    seed = check_integer("random_state", options["random_state"], 0, 2**32 - 1)
    kept, valid = random_holdout(data.rows, fraction, seed)
    others = {name: x for name, x in options.items() if name not in DATA_OPTIONS}
    return train(loss, data.dataset(kept, options), None, others | {"eval_set": data.take(valid)})


def _weighted(
    weight: ArrayLike | None, by_class: np.ndarray | None, codes: np.ndarray
) -> ArrayLike | None:
    if by_class is None:
        return weight
    return by_class[codes] * (1 if weight is None else read_weights(weight, len(codes)))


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
