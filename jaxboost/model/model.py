"""The fitted model."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from jaxboost import links
from jaxboost.checks import check_integer
from jaxboost.data.alignment import check_aligned
from jaxboost.data.rows import margin_scores, read_margin
from jaxboost.data.sparse import Matrix
from jaxboost.data.tables import as_dense_table, as_table
from jaxboost.model import (
    container,
    explain,
    file,
    numeric,
    onnx_format,
    pytree,
    shap,
    xgboost_format,
)
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.prediction import Predictor

if TYPE_CHECKING:
    import jax
    import onnx
    import xgboost

Data: TypeAlias = object
"""An array, a sparse matrix, a frame, a series or nested lists, as the user holds them."""


class Model(Ensemble):
    """What `fit` returns. It is data only: it holds neither the loss nor any training row.

    Only `apply` needs JAX. A model is safe to share between threads, and to use after `fork`.

    It is a pytree whose leaves are f0, the leaves' or linear learners' values, the rates, ρ and
    `loss_params`. The splits are static, so a jitted function of a model compiles once for each
    set of trees.

    Attributes:
        history: arrays with one entry per round run: "train_loss", "rho", "n_leaves", with an
            `eval_set` "valid_loss" and "valid_metric", and the method's own diagnostics.
        loss_params: the loss's learnt parameters, or None.
    """

    @property
    def f0(self) -> Any:
        """The starting score: a number, or an array with one for each output."""
        return self.constant[0] if self.n_outputs == 1 else self.constant.copy()

    @property
    def chosen(self) -> list[dict[str, Any]]:
        """What `autofit` chose: a dict for each kind of trees in the model. Otherwise empty."""
        return json.loads(self.recipe.chosen or "[]")

    def predict(
        self,
        X: Data,
        *,
        raw: bool = False,
        n_estimators: int | None = None,
        base_margin: Data = None,
    ) -> np.ndarray:
        """Predictions, `(n,)` or `(n, K)`.

        They go through the loss's link unless `raw`, and come from the first `n_estimators` rounds
        if that is given.
        """
        if n_estimators is not None:
            n_estimators = check_integer("n_estimators", n_estimators, 0, self.n_estimators)
        matrix, start = self._read(X, base_margin)
        scores = self.learner_sums(matrix, n_estimators)
        scores += start
        return present(scores, None if raw else self.link, self.dtype)

    def staged_predict(
        self, X: Data, *, raw: bool = False, base_margin: Data = None
    ) -> Iterator[np.ndarray]:
        """The predictions after each round."""
        matrix, start = self._read(X, base_margin)
        stages: Iterator[np.ndarray]
        if self.linear is None:
            stages = self._predictor.stages(matrix)
        else:
            stages = (self.learner_sums(matrix, r + 1) for r in range(self.n_estimators))
        return (present(start + sums, None if raw else self.link, self.dtype) for sums in stages)

    def leaf_indices(self, X: Data) -> np.ndarray:
        """The leaf that each row reaches in each tree, as int32 `(rows, trees)`.

        A tree's leaves are numbered from 0, as the "leaf" entries of `dump` are.
        """
        if self.linear is not None:
            raise ValueError('A model with base_learner="linear" has no trees, and so no leaves.')
        return self._predictor.leaves(self.matrix_of(X))

    def apply(self, X: Data, *, base_margin: Data = None) -> "jax.Array":
        """Raw scores as a pure JAX function, for `jit`, `vmap` and `grad`.

        X is numbers of shape `(..., features)`, with categories written as `encode` writes them.
        The scores are float32 unless JAX's x64 mode is on and X is not float32.

        Raises:
            ValueError: naming the feature, if float32 would merge the bins either side of a split.
        """
        from jaxboost.model import traced  # which imports JAX

        check_aligned(X=X, base_margin=base_margin)
        return traced.apply(self, X, base_margin)

    def encode(self, X: Data) -> np.ndarray:
        """A table as the float64 matrix that `apply` and the exports take.

        A category whose labels are all numbers keeps them, and any other becomes positions in the
        list that `dump` gives. Missing and unseen values become NaN, and times become microseconds.
        """
        return numeric.encode(self.schema, X)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file of data, atomically. `jb.load` reads it."""
        container.write_atomically(path, file.encode(self.on_host()))

    def dump(self) -> dict[str, Any]:
        """The features, f0 and every tree, as data that is ready for strict JSON.

        A row's raw score is f0 plus the "value" of its leaf in each tree. See
        docs/explain-and-export.md.
        """
        return explain.dump(self.on_host())

    def feature_importance(self, kind: str = "gain") -> np.ndarray:
        """For each column, the summed "gain" of the splits on it, or with "split" their number."""
        return explain.feature_importance(self.on_host(), kind)

    def shap_values(self, X: Data) -> np.ndarray:
        """Path-dependent TreeSHAP values (Lundberg et al., 2020), with W as each node's cover.

        They are `(n, features + 1)` or `(n, K, features + 1)`, with the base value last, and sum to
        the raw score less any base margin. Trees need the xgboost package, whose TreeSHAP is in
        float32.
        """
        values = shap.shap_values(self.on_host(), self.schema.encode(as_dense_table(X)))
        return values[:, 0] if self.n_outputs == 1 else values

    def to_xgboost(self) -> "xgboost.Booster":
        """A booster that predicts the raw scores of a frame, or of the matrix from `encode`."""
        return xgboost_format.export(self.on_host())

    def to_onnx(self, dtype: DTypeLike = "float32") -> "onnx.ModelProto":
        """A graph from "X", the matrix from `encode` in that dtype, to raw "scores" `(n, K)`."""
        return onnx_format.export(self.on_host(), dtype)

    def matrix_of(self, X: Data) -> Matrix:
        """@private X as the learners read it. Only constant leaves take a sparse matrix."""
        if self.linear is not None or self.forest.has_linear_leaves:
            return self.schema.encode(as_table(X))
        return self.schema.encode_for_trees(as_table(X))

    def learner_sums(self, matrix: Matrix, rounds: int | None = None) -> np.ndarray:
        """@private The scores [rows, outputs] less f0, for what `matrix_of` gives."""
        host = self._host
        if host.linear is None:
            return self._predictor.sums(matrix, rounds)
        assert isinstance(matrix, np.ndarray)
        return host.linear.sums(host.linear.centred(matrix), host.forest.round_coefficients(rounds))

    def __repr__(self) -> str:
        parts = [_count(self.n_estimators, "round", "rounds")]
        if self.linear is None:
            parts.append(_count(len(self.forest.n_splits), "tree", "trees"))
            parts.append(_count(len(self.forest.weight), "leaf", "leaves"))
        else:
            parts.append("linear")
        parts.append(_count(len(self.schema.kinds), "feature", "features"))
        n_outputs = len(self.recipe.lambda_w)  # JAX may have put anything in place of `constant`
        if n_outputs > 1:
            parts.append(f"{n_outputs} outputs")
        parts.append(f"method={self.recipe.method!r}")
        if self.recipe.chosen:
            parts.append("chosen by autofit")
        if self.link:
            parts.append(f"link={self.link!r}")
        for key in ("train_loss", "valid_loss"):
            losses = self.history.get(key, np.zeros(0))[: self.n_estimators]
            if len(losses):
                parts.append(f"{key}={losses[-1]:.4g}")
        return f"Model({', '.join(parts)})"

    @functools.cached_property
    def _host(self) -> Ensemble:
        return self.on_host()

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._host.forest, self.schema, self.n_outputs)

    def _read(self, X: Data, base_margin: Data) -> tuple[Matrix, np.ndarray]:
        """X as numbers, and its scores before any tree."""
        self.require_margin(base_margin)
        constant = self._host.constant
        matrix = self.matrix_of(X)
        if base_margin is None:
            return matrix, constant
        check_aligned(X=X, base_margin=base_margin)
        margin = read_margin(base_margin, len(matrix))
        return matrix, constant + margin_scores(margin, len(matrix), self.n_outputs)


pytree.register(Model)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a file that `Model.save` wrote. This runs no code from the file, and needs no loss.

    Raises:
        ValueError: if the file is cut short, altered, of a newer format or not a valid model.
    """
    try:
        return file.decode(Model, Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}.") from error


def present(scores: np.ndarray, link: links.Link, dtype: np.dtype) -> np.ndarray:
    """Predictions as users get them, from raw scores [rows, outputs]."""
    predictions = links.apply(link, scores).astype(dtype, copy=False)
    return predictions[:, 0] if predictions.shape[1] == 1 else predictions


def _count(n: int, singular: str, plural: str) -> str:
    return f"{n:,} {singular if n == 1 else plural}"
