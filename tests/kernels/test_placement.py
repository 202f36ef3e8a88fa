"""Where a fit runs when JAX's default device is a GPU. Without one, a host device plays it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import assert_same_model, regression, squared
from jax.sharding import Mesh
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost import jax_compat
from jaxboost.data import binning
from jaxboost.kernels import backends, cuda, native, reference
from jaxboost.training import bursts, device_bins, device_edges, devices, initialize
from jaxboost.training.compiling import Runner
from jaxboost.training.fit import own_devices
from tests.kernels.conftest import Disguised

pytestmark = pytest.mark.skipif(not native.load(), reason="installed without a compiler")
X, Y = (array.astype("f4").astype(float) for array in regression())  # as JAX holds them


@pytest.fixture
def places(monkeypatch):
    """The kernels, and the devices of the arguments, of every stage that a round runs."""
    seen, run_stage = set(), Runner.__call__

    def run(runner, stage, *arguments):
        arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
        seen.update((runner.kernels.backend, device) for x in arrays for device in x.devices())
        return run_stage(runner, stage, *arguments)

    monkeypatch.setattr(Runner, "__call__", run)
    return seen


def fit_with_all_arrays(put):
    table = put(jnp.float32([1, 3]))

    def loss(y, f, shift, key):
        return table[(y > 0).astype(int)] * squared(y + shift + jax.random.key_data(key)[1], f)

    args = {"shift": put(jnp.float32(0.5)), "key": put(jax.random.key(1))}
    X_, y, weight, margin = (put(x.astype("f4")) for x in (X, Y, 1 + X[:, 0] ** 2, X[:, 1]))
    options = {"method": "newton", "n_estimators": 3, "dtype": "float64"}
    return jb.fit(
        jb.Loss(loss, args=args), X_, y, sample_weight=weight, base_margin=margin, **options
    )


def test_auto_trains_on_the_cpu_kernels_though_every_array_is_on_the_gpu(gpu, places):
    found = fit_with_all_arrays(lambda x: jax.device_put(x, gpu))
    cpu = jax.devices("cpu")[0]
    assert places == {(native, cpu)}
    assert jnp.zeros(1).devices() == {gpu}
    with jax.default_device(cpu):
        assert_same_model(found, fit_with_all_arrays(jnp.asarray), X, base_margin=0.0)


def test_so_does_a_refresh_that_has_captured_an_array(gpu, places):
    scale = jax.device_put(np.float32([1, 3]), gpu)
    loss = jb.Loss(
        lambda y, f, shift: squared(y + shift, f),
        refresh=lambda y, f, weight: {"shift": scale.sum() + 0 * y[0]},
    )
    model = jb.fit(loss, X, Y, method="newton", n_estimators=1)
    assert places == {(native, jax.devices("cpu")[0])}
    assert model.f0 == pytest.approx(Y.mean() + 4)


def test_cross_validation_does_too(gpu, places):
    jb.cv(squared, jax.device_put(X, gpu), Y, folds=2, n_estimators=1)
    assert places == {(native, jax.devices("cpu")[0])}


def test_an_array_that_is_bound_to_a_mesh_of_another_platform_is_explained(gpu):
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    table = jax.device_put(np.float32([1, 3]), jax.NamedSharding(mesh, jax.P()))
    with pytest.raises(ValueError, match=r"runs on the GPU.*np\.asarray"):
        devices.OneDevice().put([table])


@pytest.fixture
def fetched(monkeypatch):
    """The size of each JAX array that `np.asarray` is given."""
    sizes, asarray = [], np.asarray

    def noting(x, *args, **options):
        if isinstance(x, jax.Array):
            sizes.append(x.size)
        return asarray(x, *args, **options)

    monkeypatch.setattr(np, "asarray", noting)
    return sizes


@pytest.mark.parametrize(
    ("dtype", "rows", "max_bins"), [("f4", 9_000, 255), ("f4", 900, 7), ("f8", 900, 400)]
)
def test_a_table_on_the_gpu_gets_the_bins_that_it_would_on_the_host(
    gpu, dtype, rows, max_bins, monkeypatch
):
    monkeypatch.setattr(binning, "MIN_SAMPLE_ROWS", 512)
    monkeypatch.setattr(device_edges, "MIN_LENGTH", 512)
    monkeypatch.setattr(device_edges, "BLOCK_VALUES", 2**16)
    monkeypatch.setattr(device_bins, "BLOCK_VALUES", 2**13)
    rng = np.random.default_rng(0)
    table = rng.normal(size=(rows, 20)).astype(dtype)
    table[:, 5] = 1 + rng.integers(0, 9, rows) * 2.0**-23  # no float32 lies between these
    for j in range(6, 20):  # some values are too common for one bin
        table[:, j] = np.floor(rng.pareto(rng.uniform(0.1, 0.6), rows)) * rng.choice([-1, 1])
        table[rng.random(rows) < rng.choice([0, 0.5]), j] = np.nan
    table[:, 1], table[:, 2], table[:, 4] = table[:, 1].round(), np.nan, 1
    table[:4, 3] = np.inf, -np.inf, np.nan, -0.0
    table[rng.choice(rows, 200), 4] = np.arange(200)  # so rare that the sample misses some
    weight = np.arange(rows) % 100
    with jax.enable_x64(True):
        on_gpu = jax.device_put(table, gpu)
    found, expected = (
        jb.Dataset(x, sample_weight=weight, max_bins=max_bins) for x in (on_gpu, table)
    )
    assert found.bins.by_row.devices() == found.bins.by_column.devices() == {gpu}
    assert found.schema == expected.schema
    assert_array_equal(found.rows.table, expected.rows.table, strict=True)
    assert_array_equal(found.edges.values, expected.edges.values)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), found.bins, expected.bins)


def test_a_fit_on_the_gpu_fetches_only_samples_of_x_g_and_h(gpu, fetched, monkeypatch):
    monkeypatch.setattr(binning, "MIN_SAMPLE_ROWS", 512)
    monkeypatch.setattr(initialize, "SAMPLE_SCORES", 2**12)
    monkeypatch.setattr(bursts, "MAX_RECORDED", 2**12)
    table, y = (array.astype("f4") for array in regression(20_000))
    options = {"backend": "jax", "n_estimators": 2, "max_depth": 2, "max_bins": 16}
    found = jb.fit(squared, jax.device_put(table, gpu), y, **options)
    assert 0 < max(fetched) < len(y)
    assert_same_model(found, jb.fit(squared, table, y, **options), table)


def test_a_table_that_was_binned_on_the_gpu_also_trains_on_the_cpu(gpu, places):
    table = X.astype("f4")
    options = {"n_estimators": 2, "base_learner": "linear_tree"}
    found = jb.fit(squared, jb.Dataset(jax.device_put(table, gpu), Y), **options)
    assert places == {(native, jax.devices("cpu")[0])}
    assert_same_model(found, jb.fit(squared, table, Y, **options), table)


def choice(**options):
    with own_devices(options):
        return backends.choose(options.get("backend", "auto")), jax_compat.default_device()


def test_the_other_backends_stay_on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "load", lambda device: ("CUDA", device.id))
    assert choice(backend="jax") == (reference, gpu)
    assert choice(backend="native") == (("CUDA", gpu.id), gpu)


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_mesh_of_cpus_has_the_cpu_kernels(gpu, backend):
    cpus = jax.devices("cpu")[:2]
    assert choice(backend=backend, mesh=Mesh(np.array(cpus), "rows")) == (native, cpus[0])


def test_a_mesh_of_gpus_stays_there_in_pure_jax(gpu, monkeypatch):
    if gpu.platform == "cpu":
        monkeypatch.setattr(Mesh, "local_devices", [Disguised(gpu)])
    assert choice(mesh=Mesh(np.array([gpu]), "rows")) == (reference, gpu)


def test_a_jax_without_the_cpu_is_explained(gpu, monkeypatch):
    def local_devices(backend):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu.")
        return [gpu]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(ValueError, match="JAX_PLATFORMS=cuda,cpu"):
        jb.fit(squared, X, Y)
