"""What the regressor and the classifier share: their parameters, `fit` and `score`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import cloudpickle
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxboost.checks import check_choice, check_integer, check_number
from jaxboost.data.alignment import check_aligned
from jaxboost.data.sparse import is_sparse
from jaxboost.data.tables import from_native
from jaxboost.losses.loss import Loss
from jaxboost.methods import Method
from jaxboost.model.model import Model
from jaxboost.tools.selection.autofit import autofit
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.evaluate import evaluate
from jaxboost.tools.selection.splits import random_holdout
from jaxboost.training.devices import devices_for
from jaxboost.training.fit import fit, train
from jaxboost.training.history import Info
from jaxboost.training.metrics import Metrics
from jaxboost.training.options import DATA_OPTIONS, Columns, Options, PerOutput


class Task(NamedTuple):
    """What comes with the rows, as the loss reads it."""

    y: object
    sample_weight: ArrayLike | None
    eval_set: object


@dataclasses.dataclass(eq=False, repr=False)
class Booster(BaseEstimator):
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

    def _task(self, y: object, sample_weight: ArrayLike | None, eval_set: object) -> Task:
        return Task(self._targets(y), sample_weight, eval_set)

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
