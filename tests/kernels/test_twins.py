"""Every C++ and CUDA kernel against its pure JAX twin, on seeded random inputs."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.kernels import portable
from jaxboost.kernels.layout import TILE, Rule, Tree, Trees
from jaxboost.kernels.packed import pack, unpack

# rows, features, the largest bin, values' dtype: tiny; several blocks and threads; wide bins and many features
CASES = [(1, 1, 1, "f8"), (70_001, 6, 255, "f4"), (2_500, 35, 700, "f8")]
cases = pytest.mark.parametrize(("n", "features", "top", "dtype"), CASES)


@pytest.fixture
def both(kernels):
    """Runs the native kernel, and its twin on the CPU."""

    def run(name, *arguments, static=()):
        ours, twin = (
            jax.jit(getattr(each, name), static_argnums=static) for each in (kernels, portable)
        )
        with jax.enable_x64(True):
            found = jax.device_get(ours(*arguments))
            with jax.default_device("cpu"):
                return found, jax.device_get(twin(*arguments))

    return run


def random_bins(rng, n, features, top):
    n_bins = np.append(top, rng.integers(1, top + 1, features - 1))
    offsets = TILE * np.cumsum([0, *(n_bins // TILE + 1)], dtype=np.int32)
    return (
        rng.integers(0, n_bins + 1, (n, features)).astype(np.min_scalar_type(top)),
        n_bins,
        offsets,
    )


def random_rule(rng, splits, n_bins, categorical_share):
    feature = rng.integers(0, len(n_bins), splits, np.int32)
    threshold = np.where(
        rng.random(splits) < categorical_share, -1, rng.integers(1, n_bins[feature] + 1)
    )
    subset = rng.integers(0, 2**32, (splits, n_bins.max() // 32 + 1), np.uint32)
    return Rule(feature, threshold.astype(np.int32), rng.random(splits) < 0.5, subset)


def random_segments(rng, n):
    """Three stretches of a random order of rows, one of them empty."""
    cut = int(rng.integers(0, n // 4 + 1))
    return rng.permutation(n).astype(np.int32), np.int32([cut, 0, 0]), np.int32([n - cut, 0, cut])


@cases
def test_digitize(both, n, features, top, dtype):
    rng = np.random.default_rng(0)
    edges = [
        np.unique(rng.normal(size=rng.integers(0, top)).astype(dtype).round(2))
        for _ in range(features)
    ]
    x = rng.normal(size=(n, features)).astype(dtype).round(2)
    x[rng.random(x.shape) < 0.1] = np.nan
    x[rng.random(x.shape) < 0.05] *= np.float32(1e30)
    x[0] = -np.inf
    flat, offsets = (
        np.concatenate([*edges, np.zeros(1, dtype)]),
        np.cumsum([0, *map(len, edges)], dtype=np.int32),
    )
    expected = [
        np.where(np.isnan(c), 0, 1 + np.searchsorted(e, c)) for e, c in zip(edges, x.T, strict=True)
    ]
    for found in both("digitize", x, flat, offsets, np.min_scalar_type(top), static=3):
        assert_array_equal(found, expected)


@cases
@pytest.mark.parametrize("outputs", [1, 3])
def test_histogram(both, n, features, top, dtype, outputs):
    rng = np.random.default_rng(1)
    bins, _, offsets = random_bins(rng, n, features, top)
    g, c = rng.normal(size=(2, outputs, n)).astype(dtype)
    order, start, count = random_segments(rng, n)
    ours, twin = both(
        "histogram", bins, offsets, order, start, count, g, c, int(offsets[-1]) + TILE, static=7
    )
    assert_allclose(ours, twin, atol=1e-10)
    assert_array_equal(ours[..., 0].sum(1), count * features)


@pytest.mark.parametrize(
    ("n", "features", "top"), [(20_000, 3, 1), (3_000, 35, 255), (1_500, 2, 700)]
)
def test_histogram_of_packed_rows(both, n, features, top):
    """Most rows have the largest values that a word holds, so a bin's sums come as near to overflow as they can."""
    rng = np.random.default_rng(1)
    bins, _, offsets = random_bins(rng, n, features, top)
    bins[:, 0], extreme = 1, np.arange(n) < 0.9 * n
    g = np.where(
        extreme,
        np.where(np.arange(n) < 8192, -2047, 2047),
        rng.normal(size=n) * 10 ** rng.uniform(-3, 5, n),
    )
    c = np.where(extreme, 4095, rng.normal(300, 300, n))
    with jax.enable_x64(True):
        packed = jax.device_get(pack(g, c, 256.0, 256.0))
    assert packed.words[extreme].all()
    assert 0.2 < (packed.words[~extreme] == 0).mean() < 0.9
    start, count = np.int32([0, n - 100]), np.int32([min(n - 100, 2 * 8192), 100])
    arguments = (
        bins,
        offsets,
        np.arange(n, dtype=np.int32),
        start,
        count,
        g[None],
        c[None],
        int(offsets[-1]),
        packed,
    )
    assert_allclose(*both("histogram", *arguments, static=7), rtol=1e-12, atol=1e-7)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_packing_moves_no_value_far_whatever_the_others_are(scale):
    rng = np.random.default_rng(2)
    g, c = scale * rng.normal(size=(2, 5000)) * 10 ** rng.uniform(-9, 3, (2, 5000))
    with jax.enable_x64(True):
        rounded = unpack(pack(g, c, scale, scale), g, c)
    assert_allclose(rounded, [g, c], rtol=1 / 7)
    assert_allclose(rounded, [g, c], rtol=0, atol=scale / 511)


@pytest.mark.parametrize(
    ("outputs", "width", "with_levels"), [(1, 4, False), (1, 4, True), (3, 8, True)]
)
def test_cumulate(both, outputs, width, with_levels):
    rng = np.random.default_rng(2)
    _, _, offsets = random_bins(rng, 1, 30, 300)

    def histograms(nodes):
        counts = rng.integers(0, 3, (nodes, offsets[-1] + TILE, 1))
        counts[:, offsets[-1] :] = 0
        sums = [
            rng.normal(size=(*counts.shape[:2], outputs)),
            rng.random((*counts.shape[:2], width - 1 - outputs)),
        ]
        return np.concatenate([counts, *sums], axis=2) * (counts > 0)

    built, store, slots = histograms(3), histograms(7), np.int32([0, -1, 2, 5, -1, -1])
    store[5] += built[0]
    categorical = rng.random(30) < 0.5 if with_levels else None
    arguments = store, built, slots, offsets, categorical, np.full(outputs, 0.5), 1 + 2 * outputs
    ours, twin = both("cumulate", *arguments, np.zeros(3, bool), static=6)
    last = both("cumulate", *arguments, np.ones(3, bool), static=6)[0]
    jax.tree.map(assert_array_equal, last[1], ours[1])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), ours, twin)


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
    bins, n_bins, _ = random_bins(rng, n, features, top)
    ours, twin = both(
        "partition",
        random_rule(rng, 3, n_bins, categorical_share),
        bins.T,
        *random_segments(rng, n),
    )
    jax.tree.map(assert_array_equal, ours, twin)
    assert_array_equal(np.sort(ours[0]), np.arange(n))


@cases
@pytest.mark.parametrize(
    ("splits", "categorical_share"), [(0, 0), (40, 0.1), (255, 0), (256, 0), (300, 0.5)]
)
def test_find_leaves(both, n, features, top, dtype, splits, categorical_share):
    rng = np.random.default_rng(5)
    bins, n_bins, _ = random_bins(rng, n, features, top)
    parent = rng.integers(0, np.arange(300) + 1).astype(np.int32)
    tree = Tree(random_rule(rng, 300, n_bins, categorical_share), parent, np.int32(splits))
    assert_array_equal(*both("find_leaves", tree, bins.T))


@cases
@pytest.mark.parametrize("width", [1, 3])
def test_sum_trees(kernels, both, n, features, top, dtype, width):
    if not hasattr(kernels, "sum_trees"):
        pytest.skip("the CPU predicts through kernels/host.py")
    rng = np.random.default_rng(6)
    bins, n_bins, _ = random_bins(rng, n, features, top)
    sizes = [5, 0, 270, 1, 60]
    parent = np.concatenate([rng.integers(0, np.arange(size) + 1) for size in sizes]).astype(
        np.int32
    )
    offsets, output = (
        np.cumsum([0, *sizes], dtype=np.int32),
        rng.integers(0, 4 - width, 5, np.int32),
    )
    values = rng.normal(size=(len(parent) + 5, width))
    trees = Trees(random_rule(rng, len(parent), n_bins, 0.1), parent, offsets, output, values)
    assert_allclose(
        *both("sum_trees", trees, np.array([1, 0.5, 2, 0, -1]), bins.T, 3, static=3), atol=1e-12
    )


@cases
def test_sums(both, n, features, top, dtype):
    rng = np.random.default_rng(7)
    values, leaf = rng.normal(size=(5, n)).astype(dtype), rng.integers(-1, top, n, np.int32)
    for power in (1, 2):
        for found in both("total", values, power == 2, static=1):
            assert_allclose(found, (values.astype(float) ** power).sum(1), atol=1e-9)
    for found in both("leaf_sums", leaf, [values[:2], values[2:]], top, static=2):
        assert_allclose(
            found, [np.bincount(leaf + 1, row, top + 1)[1:] for row in values], atol=1e-10
        )


def test_padding_changes_no_bit_of_a_sum(both):
    values = np.random.default_rng(8).normal(size=(1, 40_007))
    assert_array_equal(both("total", values), both("total", np.pad(values, ((0, 0), (0, 9_001)))))


def test_bins_of_32_bits(both):
    """A category with the most levels allowed, and a bin for missing values besides."""
    rng = np.random.default_rng(9)
    bins, n_bins, offsets = random_bins(rng, 300, 2, 65_536)
    bins[0, 0], segments, (g, c) = 65_536, random_segments(rng, 300), rng.normal(size=(2, 1, 300))
    assert_allclose(
        *both("histogram", bins, offsets, *segments, g, c, int(offsets[-1]), static=7), atol=1e-10
    )
    jax.tree.map(
        assert_array_equal, *both("partition", random_rule(rng, 3, n_bins, 0.5), bins.T, *segments)
    )
