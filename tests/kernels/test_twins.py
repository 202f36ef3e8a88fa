"""Every C++ and CUDA kernel against its pure JAX reference, on seeded random inputs."""

import collections
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.kernels import reference
from jaxboost.kernels.layout import (
    TILE,
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    RowValues,
    SplitCondition,
    Tree,
)
from jaxboost.kernels.quantize import dequantize, quantize

# `top` is the largest bin. Tiny; several blocks and threads; wide bins and many features.
CASES = [(1, 1, 1, "f8"), (70_001, 6, 255, "f4"), (2_500, 35, 700, "f8")]
cases = pytest.mark.parametrize(("n", "features", "top", "dtype"), CASES)


def run(backend, name, *arguments, static=()):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(getattr(backend, name), static_argnums=static)(*arguments))


@pytest.fixture
def both(kernels):
    """Runs the native kernel, and its reference on the CPU."""

    def run_both(name, *arguments, static=()):
        found = run(kernels, name, *arguments, static=static)
        with jax.default_device("cpu"):
            return found, run(reference, name, *arguments, static=static)

    return run_both


def random_bins(rng, n, features, top, categorical_share=0.0, missing=True):
    n_bins = np.append(top, rng.integers(1, top + 1, features - 1)).astype(np.int32)
    offsets = TILE * np.cumsum([0, *(n_bins // TILE + 1)], dtype=np.int32)
    by_row = rng.integers(int(not missing), n_bins + 1, (n, features))
    by_row = by_row.astype(np.min_scalar_type(top))
    categorical = rng.permutation(features) < categorical_share * features
    return Bins(
        by_row=by_row,
        by_column=by_row.T,
        offsets=offsets,
        n_bins=n_bins,
        categorical=categorical if categorical.any() else None,
        cells=int(offsets[-1]) + TILE,
        subset_words=top // 32 + 1,
        has_missing=missing,
    )


def random_values(rng, n, outputs, curvatures, dtype):
    g, curvature = rng.normal(size=(outputs, n)), rng.normal(1, 1, (curvatures, n))
    return RowValues(g.astype(dtype), curvature.astype(dtype), None)


def random_conditions(rng, splits, bins, categorical_share):
    feature = rng.integers(0, len(bins.n_bins), splits, np.int32)
    threshold = rng.integers(1, bins.n_bins[feature] + 1, dtype=np.int32)
    threshold[rng.random(splits) < categorical_share] = -1
    subset = rng.integers(0, 2**32, (splits, bins.subset_words), np.uint32)
    return SplitCondition(feature, threshold, rng.random(splits) < 0.5, subset)


def random_nodes(rng, n):
    """Three stretches of a random order of rows, one of them empty."""
    cut = int(rng.integers(0, n // 4 + 1))
    order = rng.permutation(n).astype(np.int32)
    return NodeRows(order, np.int32([cut, 0, 0]), np.int32([n - cut, 0, cut]))


@cases
@pytest.mark.parametrize(("outputs", "curvatures"), [(1, 1), (3, 3)])
def test_histogram(both, n, features, top, dtype, outputs, curvatures):
    rng = np.random.default_rng(1)
    bins, rows = random_bins(rng, n, features, top), random_nodes(rng, n)
    found, expected = both(
        "histogram", bins, random_values(rng, n, outputs, curvatures, dtype), rows
    )
    assert_allclose(found, expected, atol=1e-10)
    assert_array_equal(found[..., 0].sum(1), rows.size * features)


def test_histogram_whose_channels_fill_its_lanes(both):
    """As with the full Hessian of six outputs: an odd number of sums, and no padding."""
    rng = np.random.default_rng(1)
    bins, values = random_bins(rng, 300, 2, 20), random_values(rng, 300, 6, 21, "f8")
    assert values.channels == values.lanes
    assert_allclose(*both("histogram", bins, values, random_nodes(rng, 300)), atol=1e-10)


@pytest.mark.parametrize(
    ("n", "features", "top"), [(20_000, 3, 1), (3_000, 35, 255), (1_500, 2, 700)]
)
def test_histogram_of_quantized_rows(both, n, features, top):
    """Most rows have the largest values that a word holds, so a bin's sums come near overflow."""
    rng = np.random.default_rng(1)
    bins, extreme = random_bins(rng, n, features, top), np.arange(n) < 0.9 * n
    bins.by_row[:, 0] = 1
    largest = np.where(np.arange(n) < 8192, -2047, 2047)
    g = np.where(extreme, largest, rng.normal(size=n) * 10 ** rng.uniform(-3, 5, n))
    c = np.where(extreme, 4095, rng.normal(300, 300, n))
    with jax.enable_x64(True):
        quantized = jax.device_get(quantize(g, c, 256.0, 256.0))
    assert quantized.words[extreme].all()
    assert 0.2 < (quantized.words[~extreme] == 0).mean() < 0.9
    start, size = np.int32([0, n - 100]), np.int32([min(n - 100, 2 * 8192), 100])
    rows = NodeRows(np.arange(n, dtype=np.int32), start, size)
    values = RowValues(g[None], c[None], quantized)
    assert_allclose(*both("histogram", bins, values, rows), rtol=1e-12, atol=1e-7)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
def test_quantizing_moves_no_value_far_whatever_the_others_are(scale):
    rng = np.random.default_rng(2)
    g, c = scale * rng.normal(size=(2, 5000)) * 10 ** rng.uniform(-9, 3, (2, 5000))
    with jax.enable_x64(True):
        rounded = dequantize(quantize(g, c, scale, scale), g, c)
    assert_allclose(rounded, [g, c], rtol=1 / 7)
    assert_allclose(rounded, [g, c], rtol=0, atol=scale / 511)


class CutCase(NamedTuple):
    n: int
    features: int
    top: int
    outputs: int = 1
    curvatures: int = 1
    dtype: str = "f8"
    categorical_share: float = 0.0
    missing: bool = True
    in_tree_share: float = 1.0
    min_rows: float = 1.0
    quantized: bool = False
    given: bool = False  # the histograms, as on a mesh


CUT_CASES = {
    "tiny": CutCase(12, 2, 2),
    "no missing values": CutCase(900, 5, 40, missing=False, min_rows=20.0),
    "missing values": CutCase(900, 5, 700, outputs=2, curvatures=3, min_rows=3.0),
    "categories": CutCase(900, 8, 60, categorical_share=0.5, min_rows=3.0),
    "full Hessian": CutCase(900, 8, 60, outputs=3, curvatures=6, categorical_share=0.5),
    "wide, some features": CutCase(2_500, 90, 300, categorical_share=0.1, in_tree_share=0.6),
    "chunks": CutCase(70_001, 9, 255, dtype="f4", in_tree_share=0.6),
    "quantized chunks": CutCase(70_001, 9, 255, dtype="f4", in_tree_share=0.6, quantized=True),
    "given": CutCase(900, 8, 60, categorical_share=0.5, in_tree_share=0.7, given=True),
    "given numbers": CutCase(900, 4, 60, given=True),
}
QUICK = "missing values", "given"  # the CUDA kernels, and the reference that lists categories


def numpy_histogram(bins, values, rows):
    g, curvature = values.g, values.curvature
    if values.quantized is not None:
        with jax.enable_x64(True):
            g, curvature = dequantize(values.quantized, g, curvature)
    channels = np.vstack([np.ones(g.shape[1]), g, curvature])
    sums = np.zeros((bins.cells, values.lanes))
    for cell in (bins.offsets[:-1] + bins.by_row[rows]).T:
        for lane, channel in enumerate(channels):
            sums[:, lane] += np.bincount(cell, channel[rows], bins.cells)
    return sums


def cut_arguments(case):
    """The arguments of `list_cuts` for five pairs of siblings, and each node's true histogram.

    In the first two pairs one node subtracts, from a sibling that is kept and from one that is
    neither kept nor asked about. In the next two both are built. The last pair is not in use.
    """
    rng = np.random.default_rng(2)
    bins = random_bins(rng, case.n, case.features, case.top, case.categorical_share, case.missing)
    if case.missing:
        bins.by_row[rng.random(case.n) < 0.1, 0] = 0  # enough to be a child by themselves
    values = random_values(rng, case.n, case.outputs, case.curvatures, case.dtype)
    if case.quantized:
        with jax.enable_x64(True):
            quantized = jax.device_get(quantize(values.g[0], values.curvature[0], 1.0, 1.0))
        values = values._replace(quantized=quantized)

    order = rng.permutation(case.n).astype(np.int32)
    edges = np.int32(case.n * np.array([0, 0.15, 0.35, 0.5, 0.55, 0.8, 0.95, 0.99, 1, 1, 1]))
    truth = np.array([numpy_histogram(bins, values, part) for part in np.split(order, edges[1:-1])])
    slot = np.int32([4, 1, 0, -1, 6, -1, -1, -1, -1, -1])
    subtract = np.isin(np.arange(10), [1, 2])
    pool = rng.normal(size=(7, bins.cells, values.lanes))
    pool[1], pool[0] = truth[0] + truth[1], truth[2] + truth[3]

    in_tree = rng.permutation(case.features) < case.in_tree_share * case.features
    allowed = in_tree & (rng.random((10, case.features)) < 0.8)
    allowed[:, np.argmax(in_tree)] = True
    allowed[[3, 8, 9]] = False
    smoothing = np.full(case.outputs, 0.5)
    request = CutRequest(slot, subtract, allowed, in_tree, np.float64(case.min_rows), smoothing)

    size = np.where(subtract | case.given, 0, np.diff(edges)).astype(np.int32)
    given = np.where(subtract[:, None, None], 0, truth) if case.given else None
    tiles = 10 * 2 * bins.cells // TILE + 3
    return (bins, values, NodeRows(order, edges[:-1], size), request, pool, tiles, given), truth


def listed_cuts(cuts):
    """The (owner, label) of every cut, sorted; and the sums of its left side and of its node."""
    tile, lane = np.nonzero(~np.isnan(cuts.left[0, : cuts.n_tiles]))
    order = np.lexsort((cuts.label[tile, lane], cuts.owner[tile]))
    tile, lane = tile[order], lane[order]
    names = np.column_stack([cuts.owner[tile], cuts.label[tile, lane]])
    return names, cuts.left[:, tile, lane], cuts.total[:, tile]


@pytest.mark.parametrize(
    ("kernels", "name"),
    [
        *(("cpu", name) for name in CUT_CASES),
        *(
            pytest.param("emulated", name, marks=[] if name in QUICK else pytest.mark.thorough)
            for name in CUT_CASES
        ),
        *(pytest.param("gpu", name, marks=pytest.mark.gpu) for name in CUT_CASES),
    ],
    indirect=["kernels"],
)
def test_list_cuts(both, name):
    arguments, truth = cut_arguments(CUT_CASES[name])
    bins, _, _, request, old_pool, *_ = arguments
    results = both("list_cuts", *arguments, static=5)

    (found, _), (expected, _) = results
    (names, *sums), (expected_names, *expected_sums) = listed_cuts(found), listed_cuts(expected)
    assert len(names) > 0
    assert_array_equal(names, expected_names)
    assert_allclose(sums, expected_sums, rtol=0, atol=1e-9)
    assert_array_equal(found.n_categories, expected.n_categories)

    feature = np.repeat(np.arange(len(bins.n_bins)), np.diff(bins.offsets))  # of each cell in use
    if bins.categorical is not None:
        ranked = np.nonzero((request.allowed & bins.categorical)[:, feature])
        assert_array_equal(found.rank[ranked], expected.rank[ranked])

    if found.span is not None:
        tile = np.flatnonzero(~np.isnan(found.left[0, : found.n_tiles]).all(1))
        first, end = found.span[found.owner[tile]].T
        assert ((first <= tile) & (tile < end)).all()

    kept, cells = request.slot >= 0, np.flatnonzero(request.in_tree[feature])
    for _, pool in results:
        assert_allclose(pool[request.slot[kept]][:, cells], truth[kept][:, cells], atol=1e-9)
        assert_array_equal(pool[[2, 3, 5]], old_pool[[2, 3, 5]])


def test_the_reference_lists_the_cuts_that_the_layout_describes():
    arguments, truth = cut_arguments(CUT_CASES["categories"])
    bins, values, _, request, *_ = arguments
    expected = {}
    for node, feature in zip(*np.nonzero(request.allowed), strict=True):
        sums = truth[node, bins.offsets[feature] : bins.offsets[feature + 1], : values.channels]
        total, seen = sums.sum(0), np.flatnonzero(sums[:, 0])
        if bins.categorical[feature]:
            _, G, C = sums[seen].T
            mean = total[1] / total[2] if total[2] > 0 else 0
            order = seen[np.argsort((G - C * mean) / (np.maximum(C, 0) + 0.5))]
            lefts = {3 * rank: sums[order[: rank + 1]].sum(0) for rank in range(len(order))}
        elif sums[0, 0] == 0:
            lefts = {3 * last: sums[: last + 1].sum(0) for last in seen}
        else:
            lefts = {3 * last + 1: sums[: last + 1].sum(0) for last in seen[1:]}
            lefts |= {3 * last + 2: sums[1 : last + 1].sum(0) for last in seen[1:-1]}
            lefts[3 * bins.n_bins[feature] + 2] = sums[1:].sum(0)
        for label, left in lefts.items():
            if min(left[0], total[0] - left[0]) >= request.min_rows:
                expected[node * len(bins.n_bins) + feature, label] = left, total

    names, left, total = listed_cuts(run(reference, "list_cuts", *arguments, static=5)[0])
    assert_array_equal(names, sorted(expected))
    in_order = [expected[name] for name in sorted(expected)]
    assert_allclose(np.stack([left.T, total.T], axis=1), in_order, rtol=0, atol=1e-10)


@pytest.mark.parametrize("tolerance", [0.0, 0.05])
def test_best_cuts(both, tolerance):
    """Scores tie often, some owners have no cut or no score, and the unused tiles hold rubbish."""
    rng = np.random.default_rng(3)
    owner = np.repeat(rng.permutation(24).astype(np.int32), rng.integers(0, 5, 24))
    n_tiles, owner = np.int32(len(owner)), np.append(owner, np.int32([5, -7, 2**30]))
    label = rng.permutation(len(owner) * TILE).astype(np.int32).reshape(-1, TILE)
    scores = rng.integers(0, 40, label.shape) - 45.0 * (owner[:, None] % 2)
    scores[(rng.random(label.shape) < 0.3) | (owner[:, None] % 5 == 0)] = -np.inf
    scores[n_tiles:] = [[1e9], [np.nan], [np.inf]]

    candidates = collections.defaultdict(list)
    for i in np.flatnonzero(scores[:n_tiles] > -np.inf):
        candidates[owner[i // TILE]].append(i)
    best, index = np.full(24, -np.inf), np.zeros(24, int)
    for key, indices in candidates.items():
        best[key] = top = scores.flat[indices].max()
        near = [i for i in indices if scores.flat[i] >= top - tolerance * abs(top)]
        index[key] = min(near, key=lambda i: label.flat[i])

    tiles = [np.flatnonzero(owner[:n_tiles] == key) for key in range(24)]
    span = np.int32([(own[0], own[-1] + 1) if len(own) else (0, 0) for own in tiles])
    cuts = Cuts(None, None, owner, label, n_tiles, None, np.zeros((4, 6), np.int32), span)
    for found_best, found_index in both("best_cuts", cuts, scores, tolerance, static=2):
        assert_array_equal(found_best.ravel(), best)
        assert_array_equal(found_index.ravel(), index)


def test_empty(both):
    shapes = jax.ShapeDtypeStruct((3, 5), np.float64), jax.ShapeDtypeStruct((7,), np.int32)
    for arrays in both("empty", shapes, [np.ones(2)], static=0):
        assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in shapes]


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_select_rows(both, share):
    chosen = np.random.default_rng(3).random(1001) < share
    for order, count in both("select_rows", chosen):
        assert_array_equal(order[:count], np.flatnonzero(chosen))
        assert not order[count:].any()


@cases
@pytest.mark.parametrize("categorical_share", [0, 1])
def test_partition(both, n, features, top, dtype, categorical_share):
    rng = np.random.default_rng(4)
    bins = random_bins(rng, n, features, top)
    conditions = random_conditions(rng, 3, bins, categorical_share)
    found, expected = both("partition", conditions, bins.by_column, random_nodes(rng, n))
    jax.tree.map(assert_array_equal, found, expected)
    assert_array_equal(np.sort(found[0]), np.arange(n))


@cases
@pytest.mark.parametrize(
    ("splits", "categorical_share"), [(0, 0), (40, 0.1), (255, 0), (256, 0), (300, 0.5)]
)
def test_find_leaves(both, n, features, top, dtype, splits, categorical_share):
    rng = np.random.default_rng(5)
    bins = random_bins(rng, n, features, top)
    parent = rng.integers(0, np.arange(300) + 1).astype(np.int32)
    tree = Tree(random_conditions(rng, 300, bins, categorical_share), parent, np.int32(splits))
    assert_array_equal(*both("find_leaves", tree, bins.by_column))


@cases
@pytest.mark.parametrize("weights", [0, 1, 5])
def test_total(both, n, features, top, dtype, weights):
    rng = np.random.default_rng(7)
    values = rng.normal(size=(5, n)).astype(dtype)
    weight = rng.random((weights, n)).astype(dtype) if weights else None
    for found in both("total", values, weight):
        assert_allclose(
            found, (values.astype(float) * (weight if weights else 1)).sum(1), atol=1e-9
        )


@cases
def test_leaf_sums(both, n, features, top, dtype):
    rng = np.random.default_rng(7)
    values, leaf = rng.normal(size=(5, n)).astype(dtype), rng.integers(0, top, n, np.int32)
    sampled = rng.random(n) < 0.8
    values[:, ~sampled] = np.nan
    expected = [np.bincount(leaf[sampled], channel[sampled], top) for channel in values]
    for found in both("leaf_sums", leaf, sampled, [values[:2], values[2:]], top, static=3):
        assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("axes", [(0, None, 0), (0, None, None), (None, 0, 0)])
def test_leaf_sums_of_many_trees_at_once_are_those_of_each(kernels, channels, axes):
    rng, n = np.random.default_rng(0), 40_007
    leaf, sampled = rng.integers(0, 9, (3, n), np.int32), rng.random((3, n)) < 0.8
    stacked, shared = (leaf, sampled, rng.normal(size=(3, channels, n))), rng.normal(size=(1, n))

    def sums(leaf, sampled, values):
        return kernels.leaf_sums(leaf, sampled, [values, shared], 9)

    given = [x if axis == 0 else x[0] for x, axis in zip(stacked, axes, strict=True)]
    with jax.enable_x64(True):
        for k, found in enumerate(jax.vmap(sums, axes)(*given)):
            own = (x[k] if axis == 0 else x for x, axis in zip(given, axes, strict=True))
            assert_array_equal(found, sums(*own))


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
def test_padding_changes_no_bit_of_a_sum(both):
    values = np.random.default_rng(8).normal(size=(1, 40_007))
    padded = np.pad(values, ((0, 0), (0, 9_001)))
    assert_array_equal(both("total", values, None), both("total", padded, None))


def test_bins_of_32_bits(both):
    """A feature with the most categories allowed, and a bin for missing values besides."""
    rng = np.random.default_rng(9)
    bins, rows = random_bins(rng, 300, 2, 65_536), random_nodes(rng, 300)
    bins.by_row[0, 0] = 65_536
    values = random_values(rng, 300, 1, 1, "f8")
    assert_allclose(*both("histogram", bins, values, rows), atol=1e-10)
    conditions = random_conditions(rng, 3, bins, 0.5)
    jax.tree.map(assert_array_equal, *both("partition", conditions, bins.by_column, rows))
