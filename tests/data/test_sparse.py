"""Sparse matrices give the model that the same numbers give as an array."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data import binning
from jaxboost.data.schema import Schema
from jaxboost.data.tables import as_table
from jaxboost.kernels import native
from jaxboost.kernels.layout import SparseColumns
from jaxboost.model import sparse as sparse_prediction
from jaxboost.training import tree_options
from jaxboost.training.bins import TreeCost, sparse_where_faster
from tests.common import assert_same_model, softmax, squared

OPTIONS = {"n_estimators": 4, "learning_rate": 0.5, "min_samples_leaf": 3}


def mostly_zero(n=900, seed=0, width=24):
    """Columns 0 and 1 are dense, 2 has codes, 3 is binary, 4 is negative, 5 is empty."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, width))
    X[:, 2:] *= rng.random((n, width - 2)) < 0.1
    X[:, 2] = rng.choice([0, -1, 5, 12], n, p=[0.7, 0.1, 0.1, 0.1])
    X[:, 3], X[:, 4], X[:, 5] = X[:, 3] != 0, -abs(X[:, 4]), 0
    y = 0.3 * X[:, 0] + (X[:, 2] == 5) + 2 * X[:, 3:12].sum(1) + 0.1 * rng.normal(size=n)
    for j in (1, 6, 7):
        missing = rng.random(n) < 0.04
        X[missing, j], y[missing] = np.nan, y[missing] + 3
    return X, y


def untidy(X):
    """CSR with every entry given as two halves, in falling order, and with explicit zeros."""
    rows, columns = np.nonzero((X != 0) | (np.arange(X.size).reshape(X.shape) % 7 == 0))
    order = np.repeat(np.lexsort((-columns, rows)), 2)
    start = np.searchsorted(rows[order], np.arange(len(X) + 1))
    return sparse.csr_matrix((X[rows, columns][order] / 2, columns[order], start), X.shape)


X, Y = mostly_zero()
X_TEST, Y_TEST = mostly_zero(300, seed=1)


@pytest.fixture(scope="module")
def dense_model():
    return jb.fit(squared, X, Y, eval_set=(X_TEST, Y_TEST), **OPTIONS)


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, untidy])
def test_every_format_gives_the_dense_model(dense_model, form):
    model = jb.fit(squared, form(X), Y, eval_set=(form(X_TEST), Y_TEST), **OPTIONS)
    assert_same_model(model, dense_model, X_TEST)
    assert len(set(model.forest.feature)) > 10


def test_the_pure_jax_kernels_give_the_dense_model(dense_model):
    eval_set = sparse.csr_array(X_TEST), Y_TEST
    model = jb.fit(squared, sparse.csr_array(X), Y, eval_set=eval_set, backend="jax", **OPTIONS)
    assert_same_model(model, dense_model, X_TEST)


@pytest.mark.parametrize(
    "options",
    [
        {"subsample": 0.6, "colsample_bytree": 0.5, "colsample_bynode": 0.3, "max_bins": 8},
        {"max_depth": 8, "min_samples_leaf": 1, "sample_weight": np.arange(900) % 3},
        {"method": jb.methods.dart(drop_rate=0.5)},
        {"max_leaves": 12, "categorical_features": [2], "monotone_constraints": {3: 1}},
    ],
)
def test_options_give_the_dense_model(options):
    models = (jb.fit(squared, x, Y, **OPTIONS | options) for x in (X, sparse.csc_array(X)))
    assert_same_model(*models, sparse.csr_array(X_TEST))


def test_vector_leaves_give_the_dense_model():
    y, options = np.digitize(Y, [-0.3, 1]), OPTIONS | {"multi_strategy": "multi_output_tree"}
    models = (jb.fit(softmax, x, y, **options) for x in (X, sparse.csr_array(X)))
    assert_same_model(*models, X_TEST)


def test_rounded_gradients_give_the_dense_model(monkeypatch):
    monkeypatch.setattr(tree_options, "MIN_QUANTIZED_ROWS", 1)
    assert_same_model(*(jb.fit(squared, x, Y, **OPTIONS) for x in (X, sparse.csr_array(X))), X)


def test_a_fit_continues_and_resumes_on_a_sparse_dataset(dense_model, tmp_path):
    data, valid = (jb.Dataset(sparse.csr_array(x), y) for x, y in [(X, Y), (X_TEST, Y_TEST)])
    options = OPTIONS | {"n_estimators": 2, "eval_set": valid}
    first = jb.fit(squared, data, **options, callbacks=[jb.Checkpoint(tmp_path, every=1)])
    assert_same_model(jb.fit(squared, data, **options, init_model=first), dense_model, X_TEST)
    resumed = jb.fit(
        squared, data, **OPTIONS, eval_set=valid, callbacks=[jb.Checkpoint(tmp_path, every=1)]
    )
    assert_same_model(resumed, dense_model, X_TEST)


@pytest.mark.skipif(not native.load(), reason="installed without a compiler")
def test_a_wide_array_is_stored_sparse_and_gives_the_same_model(monkeypatch):
    X, y = mostly_zero(width=64)
    X[:, 8] = np.where(X[:, 8] == 0, np.nan, X[:, 8])  # its default bin is that of missing values
    X[:, 9] += 7
    columns = sparse_where_faster(jb.Dataset(X, y).bins, TreeCost(len(X))).by_column
    assert columns.place[8] == columns.place[9] == -1
    assert columns.default_bin[8] == 0

    model = jb.fit(squared, X, y, **OPTIONS)
    monkeypatch.setattr(tree_options, "sparse_where_faster", lambda bins, cost: bins)
    assert_same_model(model, jb.fit(squared, X, y, **OPTIONS), X)
    assert {8, 9} <= set(model.forest.feature)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
@pytest.mark.parametrize("sample_rows", [2**17, 200])
def test_edges_are_those_of_the_array(monkeypatch, dtype, sample_rows):
    monkeypatch.setattr(binning, "MIN_SAMPLE_ROWS", sample_rows)
    x = (3 * X if np.dtype(dtype).kind == "f" else np.nan_to_num(3 * X)).astype(dtype)
    x[:, 10] = np.nan if x.dtype.kind == "f" else 1
    tables = x, as_table(sparse.csr_array(x))
    dense, found = (binning.find_edges(table, Schema.of(table), 6) for table in tables)
    assert_array_equal(found.offsets, dense.offsets)
    assert_array_equal(found.values, dense.values)


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_array, untidy])
def test_predictions_are_those_of_the_array(dense_model, monkeypatch, form):
    monkeypatch.setattr(sparse_prediction, "BLOCK_VALUES", 1)
    model, given = dense_model, form(X)
    assert_array_equal(model.predict(given), model.predict(X))
    assert_array_equal(model.predict(given, n_estimators=2), model.predict(X, n_estimators=2))
    assert_array_equal(list(model.staged_predict(given)), list(model.staged_predict(X)))
    assert_array_equal(model.leaf_indices(given), model.leaf_indices(X))
    assert_array_equal(model.encode(given), X)
    assert model.predict(given[:0]).shape == (0,)


def test_a_matrix_with_no_entries_gives_a_constant():
    empty = sparse.csr_array(X.shape)
    model = jb.fit(squared, empty, Y, n_estimators=1)
    assert_allclose(model.predict(empty), Y.mean())
    assert not model.leaf_indices(empty).any()


def test_the_matrix_is_left_as_it_was():
    given = untidy(X)
    before = given.copy()
    jb.fit(squared, given, Y, **OPTIONS).predict(given)
    for name in ("data", "indices", "indptr"):
        assert_array_equal(getattr(given, name), getattr(before, name))


def test_a_dataset_takes_memory_for_the_entries_only():
    rng = np.random.default_rng(0)
    cells = rng.integers(50_000, size=50_000), rng.integers(5_000, size=50_000)
    given = sparse.csr_array((rng.random(50_000), cells), (50_000, 5_000))
    tracemalloc.start()
    bins = jb.Dataset(given, np.zeros(50_000)).bins
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(bins.by_column, SparseColumns)
    assert peak < 25e6  # a tenth of a byte for each cell


def test_an_estimator_takes_sparse_matrices(dense_model):
    estimator = jb.JaxBoostRegressor(squared, **OPTIONS).fit(sparse.csr_matrix(X), Y)
    assert_allclose(estimator.predict(sparse.csc_array(X_TEST)), dense_model.predict(X_TEST))


def test_what_cannot_take_a_sparse_matrix_says_so(dense_model):
    given, mesh = sparse.csr_array(X), jax.make_mesh((1,), ("rows",))
    for call in [
        lambda: jb.fit(squared, given, Y, base_learner="linear"),
        lambda: jb.fit(squared, given, Y, base_learner="linear_tree"),
        lambda: jb.fit(squared, given, Y, grow_policy="symmetric"),
        lambda: jb.fit(squared, given, Y, mesh=mesh),
        lambda: jb.fit(squared, jb.Dataset(given, Y), mesh=mesh),
        lambda: dense_model.apply(given),
    ]:
        with pytest.raises(TypeError, match=r"sparse matrix.*X\.toarray\(\)"):
            call()


def test_a_bad_matrix_is_refused(dense_model):
    broken = sparse.csr_array(X)
    broken.indices[0] = X.shape[1]
    for given, message in [
        (broken, "not a valid sparse matrix"),
        (sparse.csr_array(X[:, :5]), "has 5 columns"),
        (sparse.coo_array(X[0]), "must be 2-D"),
        (sparse.csr_array(X * 1j), "real numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            dense_model.predict(given)
