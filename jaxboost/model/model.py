"""The fitted model."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxboost import links
from jaxboost.checks import check_integer
from jaxboost.data.alignment import check_aligned
from jaxboost.data.rows import margin_scores, read_margin
from jaxboost.data.schema import Schema, as_table
from jaxboost.model import (
    container,
    explain,
    file,
    numeric,
    onnx_format,
    pytree,
    shap,
    traced,
    xgboost_format,
)
from jaxboost.model.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.prediction import Predictor
from jaxboost.model.recipe import Recipe


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `fit` returns. It is data only: it holds neither the loss nor any training row.

    It is a pytree whose leaves are f0, the leaves' or linear learners' values, the rates, ρ and `loss_params`.
    The splits are static, so a jitted function of a model compiles once for each set of trees.

    Attributes:
        history: arrays with one entry per round run: "train_loss", "rho", "n_leaves", with an
            `eval_set` "valid_loss" and "valid_metric", and the method's own diagnostics.
        loss_params: the loss's learnt parameters, or None.
    """

    constant: np.ndarray  # float64[outputs]
    forest: Forest
    linear: Linear | None  # with base_learner="linear"
    recipe: Recipe
    schema: Schema
    link: links.Link
    dtype: np.dtype
    needs_margin: bool
    history: dict[str, np.ndarray]
    loss_params: Any

    @property
    def f0(self) -> Any:
        """The starting score: a number, or one for each output."""
        return self.constant[0] if self.n_outputs == 1 else self.constant.copy()

    @property
    def n_estimators(self) -> int:
        """The rounds kept."""
        return len(self.forest.n_trees)

    @property
    def n_outputs(self) -> int:
        return len(self.constant)

    def predict(
        self, X: Any, *, raw: bool = False, n_estimators: int | None = None, base_margin: Any = None
    ) -> np.ndarray:
        """Predictions, `(n,)` or `(n, K)`: through the loss's link unless `raw`, and from the first
        `n_estimators` rounds if that is given."""
        if n_estimators is not None:
            n_estimators = check_integer("n_estimators", n_estimators, 0, self.n_estimators)
        matrix, start = self._read(X, base_margin)
        return self._present(start + self.learner_sums(matrix, n_estimators), raw)

    def staged_predict(
        self, X: Any, *, raw: bool = False, base_margin: Any = None
    ) -> Iterator[np.ndarray]:
        """The predictions after each round."""
        matrix, start = self._read(X, base_margin)
        stages = (self.learner_sums(matrix, r + 1) for r in range(self.n_estimators))
        return (
            self._present(start + sums, raw)
            for sums in (stages if self.linear else self.predictor.stages(matrix))
        )

    def apply(self, X: Any, *, base_margin: Any = None) -> jax.Array:
        """Raw scores as a pure JAX function, for `jit`, `vmap` and `grad`.

        X is numbers of shape `(..., features)`, with categories written as `encode` writes them. The
        scores are float32 unless JAX's x64 mode is on and X is not float32.

        Raises:
            ValueError: naming the feature, if float32 would merge the bins either side of a split.
        """
        return traced.apply(self, X, base_margin)

    def encode(self, X: Any) -> np.ndarray:
        """A table as the float64 matrix that `apply` and the exports take.

        A category whose labels are all numbers keeps them, and any other becomes positions in the list
        that `dump` gives. Missing and unseen values become NaN, and times become microseconds.
        """
        return numeric.encode(self.schema, X)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file of data, atomically. `jb.load` reads it."""
        container.write_atomically(path, file.encode(self.on_host()))

    def dump(self) -> dict[str, Any]:
        """The features, f0 and every tree, as data that is ready for strict JSON.

        A row's raw score is f0 plus the "value" of its leaf in each tree. See docs/explain-and-export.md.
        """
        return explain.dump(self.on_host())

    def feature_importance(self, kind: str = "gain") -> np.ndarray:
        """For each column, the summed "gain" of the splits on it, or with "split" their number."""
        return explain.feature_importance(self.on_host(), kind)

    def shap_values(self, X: Any) -> np.ndarray:
        """Path-dependent TreeSHAP values (Lundberg et al., 2020), with W as each node's cover.

        They are `(n, features + 1)` or `(n, K, features + 1)`, with the base value last, and sum to the
        raw score less any base margin. Trees need the xgboost package, whose TreeSHAP is in float32.
        """
        values = shap.shap_values(self.on_host(), self.schema.encode(as_table(X)))
        return values[:, 0] if self.n_outputs == 1 else values

    def to_xgboost(self) -> Any:
        """An `xgboost.Booster` that predicts the raw scores of a matrix such as `encode` gives."""
        return xgboost_format.export(self.on_host())

    def to_onnx(self, dtype: Any = "float32") -> Any:
        """An `onnx.ModelProto` from "X", a matrix of that dtype such as `encode` gives, to raw "scores" (n, K)."""
        return onnx_format.export(self.on_host(), dtype)

    def learner_sums(self, matrix: np.ndarray, rounds: int | None = None) -> np.ndarray:
        """The scores [rows, outputs] less f0, for a matrix that the schema has encoded."""
        if self.linear and (host := self.on_host()).linear:
            return host.linear.sums(
                host.linear.centred(matrix), host.forest.round_coefficients(rounds)
            )
        return self.predictor.sums(matrix, rounds)

    def on_host(self) -> "Model":
        """The same model as the kernels need it: in float64 NumPy arrays, and with a bit for every level."""
        params, *numbers = pytree.numbers(self)
        if any(isinstance(x, jax.core.Tracer) for x in numbers):
            raise TypeError(
                "This model is being traced by jit, grad or vmap, where only model.apply(X) works."
            )
        model = pytree.with_numbers(self, [params, *(np.asarray(x, float) for x in numbers)])
        words = max(model.forest.words_for(self.schema), model.forest.subset.shape[1])
        return dataclasses.replace(model, forest=model.forest.widened(words, model.forest.width))

    def require_margin(self, base_margin: Any) -> None:
        if self.needs_margin and base_margin is None:
            raise ValueError(
                "This model was fitted with a base_margin, so pass one here too (0 is allowed)."
            )

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.on_host().forest, self.schema, self.n_outputs)

    @functools.cached_property
    def _skeleton(self) -> pytree.Skeleton:
        return pytree.Skeleton(self)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        trees = [
            _count(len(self.forest.n_splits), "tree"),
            _count(len(self.forest.weight), "leaf", "leaves"),
        ]
        parts = [_count(self.n_estimators, "round"), *(["linear"] if self.linear else trees)]
        parts += [_count(len(self.schema.kinds), "feature")]
        parts += [f"{len(self.recipe.lambda_w)} outputs"] * (len(self.recipe.lambda_w) > 1)
        parts += [f"method={self.recipe.method!r}", *[f"link={self.link!r}"] * bool(self.link)]
        for key in ("train_loss", "valid_loss"):
            parts += [
                f"{key}={loss:.4g}" for loss in self.history.get(key, [])[: self.n_estimators][-1:]
            ]
        return f"Model({', '.join(parts)})"

    def _read(self, X: Any, base_margin: Any) -> tuple[np.ndarray, np.ndarray]:
        """X as numbers, and its scores before any tree."""
        self.require_margin(base_margin)
        constant = (
            self.constant if isinstance(self.constant, np.ndarray) else self.on_host().constant
        )
        matrix = self.schema.encode(as_table(X))
        if base_margin is None:
            return matrix, constant
        check_aligned(X=X, base_margin=base_margin)
        return matrix, constant + margin_scores(
            read_margin(base_margin, len(matrix)), len(matrix), self.n_outputs
        )

    def _present(self, scores: np.ndarray, raw: bool) -> np.ndarray:
        return present(scores, None if raw else self.link, self.dtype)


jax.tree_util.register_pytree_node(
    Model,
    lambda model: (pytree.numbers(model), model._skeleton),
    lambda skeleton, numbers: pytree.with_numbers(skeleton.bare, list(numbers)),
)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a file that `Model.save` wrote. This runs no code from the file, and needs no loss.

    Raises:
        ValueError: saying which, if the file is cut short, altered, of a newer format or no valid model.
    """
    try:
        return file.decode(Model, Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}.") from error


def _count(n: int, one: str, many: str = "") -> str:
    return f"{n:,} {one if n == 1 else many or one + 's'}"


def present(scores: np.ndarray, link: links.Link, dtype: np.dtype) -> np.ndarray:
    """Predictions as users get them, from raw scores [rows, outputs]."""
    predictions = links.apply(link, scores).astype(dtype, copy=False)
    return predictions[:, 0] if predictions.shape[1] == 1 else predictions
