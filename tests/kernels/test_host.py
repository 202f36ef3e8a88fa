"""Binning and prediction on the host: the C++ against NumPy, and NumPy against a row at a time."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxboost.kernels import host


@pytest.fixture(params=["native", "numpy"])
def either(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(host, "_library", lambda: None)
    elif host._library() is None:
        pytest.skip("installed without a compiler")


def random_table(rng, n, n_edges, dtype="f8"):
    """Values on and beside the edges, with gaps and infinities."""
    edges = [np.sort(rng.normal(size=count)) for count in n_edges]
    columns = []
    for cuts in edges:
        cuts = cuts.astype(dtype)
        beside = [np.nextafter(cuts, side) for side in (np.inf, -np.inf)]
        pool = np.concatenate([cuts, *beside, [np.nan, np.inf, -np.inf] * (1 + len(cuts) // 20)])
        columns.append(rng.choice(pool, n))
    return np.column_stack(columns).astype(dtype), edges


def naive_bins(matrix, edges):
    columns = zip(matrix.T.astype(float), edges, strict=True)
    return np.array([np.where(x == x, 1 + cuts.searchsorted(x), 0) for x, cuts in columns])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("most_edges", [254, 600, 70_000])
@pytest.mark.parametrize("n", [0, 1, 700])
def test_digitize(either, n, most_edges, dtype):
    n_edges = [0, 1, 15, 16, 31, 32, 33, 63, 64, 100, 128, most_edges]
    matrix, edges = random_table(np.random.default_rng(0), n, n_edges, dtype)
    by_column = np.full((13, n + 5), 7, host.bin_dtype(edges))
    by_row = np.full((n + 2, 16), 7, by_column.dtype)
    host.digitize(matrix, edges, by_column, by_row)
    expected = naive_bins(matrix, edges).reshape(12, n)
    assert_array_equal(by_column, np.pad(expected, ((0, 1), (0, 5)), constant_values=7))
    assert_array_equal(by_row, np.pad(expected.T, ((0, 2), (0, 4)), constant_values=7))


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x[::-2, ::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype("f2"),
        lambda x: np.nan_to_num(x, posinf=9, neginf=-9).astype(int),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape),
    ],
)
def test_digitize_takes_any_layout_in_threads(either, monkeypatch, layout):
    monkeypatch.setattr(host, "_TASK_STEPS", 1)
    matrix, edges = random_table(np.random.default_rng(1), 3000, [200, 5, 40])
    matrix = layout(matrix)
    by_column = np.empty(matrix.shape[::-1], np.uint8)
    host.digitize(matrix, edges, by_column)
    assert_array_equal(by_column, naive_bins(matrix, edges))


def test_digitize_refuses_outputs_that_it_would_overrun():
    matrix, edges = random_table(np.random.default_rng(2), 10, [3, 300])
    good = np.empty((2, 10), np.uint16)
    for outputs in [
        (good.astype(np.uint8),),
        (good.astype(np.int16),),
        (good[:, :9].copy(),),
        (np.empty((2, 20), np.uint16)[:, ::2],),
        (good, good.copy()),
        (good, np.empty((10, 2), np.uint8)),
    ]:
        with pytest.raises(ValueError, match="uint16"):
            host.digitize(matrix, edges, *outputs)


def random_trees(rng, edges, width):
    """Runs of shallow trees, and trees that are empty, deep, or too large for a byte."""
    complete = np.concatenate([np.arange(2**level) for level in range(8)])
    parents = [complete[: rng.integers(1, 64)] for _ in range(60)]
    parents += [rng.integers(0, np.arange(size) + 1) for size in (0, 0, 9, 40, 255, 256, 300)]
    parents += [complete, np.arange(8), np.arange(9)]
    parents = [parents[i] for i in rng.permutation(len(parents))]
    parent = np.concatenate(parents)
    n_bins = np.array([len(cuts) + 1 for cuts in edges])
    feature = rng.integers(len(edges), size=len(parent))
    threshold = rng.integers(1, n_bins[feature] + 1)
    # The first half are all numeric, so that each feature has a long run of such tests.
    categorical = rng.random(len(parent)) < 0.2 * (np.arange(len(parent)) > len(parent) / 2)
    return host.BinnedTrees(
        columns=np.arange(len(edges)),
        edges=edges,
        feature=feature,
        threshold=np.where(categorical, -1, threshold),
        missing_left=rng.random(len(parent)) < 0.5,
        subset=rng.integers(2**32, size=(len(parent), n_bins.max() // 32 + 1), dtype=np.uint32),
        parent=parent,
        offsets=np.cumsum([0, *map(len, parents)]),
        output=rng.integers(4 - width, size=len(parents)),
        value=rng.normal(size=(len(parent) + len(parents), width)),
        n_outputs=3,
    )


def naive_sums(trees, coefficients, bins):
    """For one row."""
    scores = np.zeros(trees.n_outputs)
    for tree, first in enumerate(trees.offsets[:-1]):
        leaf = 0
        for split in range(first, trees.offsets[tree + 1]):
            if trees.parent[split] != leaf:
                continue
            value = bins[trees.feature[split]]
            if trees.threshold[split] < 0:
                left = int(trees.subset[split, value // 32]) >> value % 32 & 1
            else:
                left = value <= trees.threshold[split] if value else trees.missing_left[split]
            leaf = leaf if left else split - first + 1
        for k, value in enumerate(trees.value[first + tree + leaf]):
            scores[trees.output[tree] + k] += coefficients[tree] * value
    return scores


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("most_edges", "dtype"), [(254, "f4"), (700, "f8"), (65_535, "f4")])
def test_every_route_gives_the_same_bits(monkeypatch, most_edges, dtype, width):
    rng = np.random.default_rng(3)
    matrix, edges = random_table(rng, 1400, [0, 3, 40, most_edges], dtype)
    trees = random_trees(rng, edges, width)
    coefficients = rng.normal(size=len(trees.output)) * (rng.random(len(trees.output)) < 0.9)
    reference, forest = host.NumpyForest(trees), host.prepare_forest(trees)
    expected = reference.sums(matrix, coefficients)
    for row, bins in enumerate(naive_bins(matrix[:20], edges).T.tolist()):
        assert_array_equal(expected[row], naive_sums(trees, coefficients, bins))
    for n in (0, 1, 15, 16, 300, 512, 1400):
        assert_array_equal(forest.sums(matrix[:n], coefficients), expected[:n])
    by_column = forest.bins(matrix)
    for tree in range(len(trees.output)):
        assert_array_equal(forest.leaves(tree, by_column), reference.leaves(tree, by_column))
    monkeypatch.setattr(host, "_TASK_STEPS", 1)
    assert_array_equal(forest.sums(matrix, coefficients), expected)
