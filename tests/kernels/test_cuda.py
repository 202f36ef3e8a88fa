"""What the CUDA kernels promise beyond agreeing with the reference."""

import os
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.kernels import cuda, reference
from jaxboost.kernels.cuda import histogram
from jaxboost.kernels.cuda.device import SOURCES, Grid, defines, load_launcher
from jaxboost.kernels.cuda.histogram import ROW_LANES
from jaxboost.kernels.layout import Bins, NodeRows, RowValues, SplitCondition
from jaxboost.kernels.quantize import quantize
from tests.kernels.test_twins import random_bins, random_nodes

on_gpus = pytest.mark.parametrize(
    "kernels", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
FILES = sorted(SOURCES.glob("*.cu"))
BUILDS = [(75, "uint16", "float64"), (90, "uint8", "float32"), (120, "uint32", "float32")]
CONSTANTS = {"kRowLanes": 8, "kWholeWords": 0, "kChannels": 3, "kSides": 2}
ROWS, LEAVES = 6_000, 3_000  # more leaves than the emulated GPU has shared memory for


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings")
    from jaxboost.kernels.cuda import nvrtc

    try:
        nvrtc.major_version()
    except RuntimeError:
        pytest.skip("no NVRTC")
    return nvrtc


@pytest.mark.nvrtc
@pytest.mark.parametrize(("architecture", "bins", "values"), BUILDS)
def test_nvrtc_compiles_the_source(nvrtc, architecture, bins, values):
    for file in FILES:
        code = nvrtc.build(file, defines(bins, values, **CONSTANTS), architecture)
        assert code.startswith(b"\x7fELF") or b".entry" in code


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_compiles_the_source_without_a_warning(tmp_path):
    (tmp_path / "all.cu").write_text("".join(f'#include "{file}"\n' for file in FILES))
    flags = ["-arch=sm_90", "-std=c++17", "-Werror=all-warnings"]
    flags += defines("uint8", "float32", **CONSTANTS)
    subprocess.run(["nvcc", "-cubin", *flags, "all.cu"], cwd=tmp_path, check=True)
    assert b"move_marked" in (tmp_path / "all.cubin").read_bytes()


@pytest.mark.nvrtc
def test_nvrtc_serves_newer_gpus_and_explains_its_failures(nvrtc, tmp_path):
    flags = defines("uint8", "float32")
    assert b".entry find_leaves" in nvrtc.build(SOURCES / "traversal.cu", flags, 990)
    with pytest.raises(ValueError, match="too old"):
        nvrtc.build(SOURCES / "traversal.cu", flags, 61)
    (tmp_path / "broken.cu").write_text("unknown_type x;")
    with pytest.raises(RuntimeError, match="unknown_type"):
        nvrtc.build(tmp_path / "broken.cu", flags, 90)


USE_THE_DRIVER = """
import ctypes, sys
from jaxboost.kernels.cuda.driver import CudaDriver, major_version

driver = CudaDriver((0, 1))
launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p)
print(major_version(), tuple(driver.limits), driver.launch_kernel == launch.value)
kernel = driver.find_kernel(driver.load_library(sys.argv[1].encode()), "sum_by_leaf")
driver.allow_shared_bytes(kernel, driver.limits.shared_bytes, 1)
try:
    driver.allow_shared_bytes(kernel, driver.limits.shared_bytes + 1, 1)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.nvrtc
def test_nvidias_bindings_load_a_kernel_into_the_emulator(emulator, tmp_path):
    """In a process of its own, where the emulator can take the driver's name."""
    pytest.importorskip("cuda.bindings")
    (tmp_path / "libcuda.so.1").symlink_to(emulator.path)
    code = emulator.compile(SOURCES / "sums.cu", defines("uint8", "float64", kChannels=1), 75)
    printed = subprocess.check_output(
        [sys.executable, "-c", USE_THE_DRIVER, code],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "JAX_PLATFORMS": "cpu"},
        text=True,
    )
    assert f"13 {tuple(emulator.limits)} True" in printed
    assert "cuKernelSetAttribute failed with CUDA_ERROR_INVALID_VALUE" in printed


def one_feature(column, cells):
    offsets, n_bins = jnp.int32([0, cells]), jnp.int32([cells - 1])
    return Bins(column[:, None], column[None], offsets, n_bins, None, cells, 0, True)


def sums_by_bin(kernels, bins, g):
    """Through a histogram, through leaves and in all; and the rows after a partition."""
    zero = jnp.zeros(1, jnp.int32)
    rows = NodeRows(jnp.arange(ROWS, dtype=jnp.int32), zero, zero + ROWS)
    by_bin = kernels.histogram(one_feature(bins, 3_200), RowValues(g[:1], g[1:], None), rows)
    by_leaf = kernels.leaf_sums(bins.astype(jnp.int32), jnp.ones(ROWS, bool), [g], LEAVES)
    condition = SplitCondition(zero, zero + LEAVES // 3, zero > 0, jnp.zeros((1, 0), jnp.uint32))
    moved, _ = kernels.partition(condition, bins[None], rows)
    return by_bin[0, :LEAVES, 1:3].T, by_leaf, kernels.total(g, None), moved


def run(kernels, bins, g):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(sums_by_bin, static_argnums=0)(kernels, bins, g))


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    return rng.integers(0, LEAVES, ROWS, np.uint16), rng.normal(size=(2, ROWS))


@on_gpus
@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_a_huge_gradient_leaves_the_other_bins_precise(kernels, rows, size):
    bins, g = rows
    g[:, 0] = 1e9
    expected = np.array([np.bincount(bins, channel, LEAVES) for channel in g])
    by_bin, by_leaf, *_ = run(kernels, bins, g * size)
    # The unit is at most 2⁻⁶¹ of Σ|g|, and each of a bin's rows is rounded to the nearest.
    assert_allclose(
        by_bin / size, expected, rtol=1e-15, atol=np.bincount(bins).max() * 1.01e9 * 2.0**-62
    )
    assert_allclose(by_leaf / size, expected, rtol=1e-14, atol=1e-14)


@on_gpus
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_shows_and_spoils_no_other_leaf_or_channel(kernels, rows, bad):
    bins, g = rows
    g[0, 0] = bad
    expected = np.array([np.bincount(bins, channel, LEAVES) for channel in g])
    by_bin, by_leaf, *_ = run(kernels, bins, g)
    assert not np.isfinite(by_bin[0, bins[0]])
    assert_allclose(by_bin[1], expected[1], atol=1e-13)
    assert_allclose(by_leaf, expected, atol=1e-14)


@on_gpus
@pytest.mark.parametrize("lanes", ROW_LANES)
@pytest.mark.parametrize(("features", "top"), [(32, 255), (35, 255), (19, 700)])
def test_every_width_of_block_builds_the_same_histogram(kernels, lanes, features, top, monkeypatch):
    """Large tables alone would choose the wider ones. Some warps hold only rounded rows."""
    monkeypatch.setattr(histogram, "ROW_LANES", {lanes: 0})
    rng = np.random.default_rng(0)
    bins, nodes = random_bins(rng, 2_500, features, top), random_nodes(rng, 2_500)
    g, curvature = rng.normal(size=(1, 2_500)), rng.uniform(0.1, 2, (1, 2_500))
    with jax.enable_x64(True):
        values = RowValues(g, curvature, quantize(g[0], curvature[0], 1.0, 1.0))
        found = jax.jit(lambda: kernels.histogram(*jax.device_put((bins, values, nodes))))()
        expected = jax.jit(reference.histogram)(bins, values, nodes)
    assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("rows", [2**16, 10**7, 10**8])
def test_a_step_of_a_rounded_row_leaves_the_low_half_of_a_cell_alone(rows):
    """That is what makes such rows faster. Here every row is typical, and rounds upwards."""
    steps, step = min(256, histogram.most_typical_steps(rows)), np.float64(0.003)
    with jax.enable_x64(True):
        unit = float(histogram._unit(rows * (steps + 0.5) * step, step))
    assert step / unit % 2**32 == 0
    assert rows * (steps + 0.5) * step / unit < 2**63


@on_gpus
def test_the_order_of_threads_changes_no_bit(kernels, rows, request):
    first = run(kernels, *rows)
    if request.node.callspec.params["kernels"] == "emulated":
        request.getfixturevalue("emulator").backwards.value ^= True
    jax.tree.map(assert_array_equal, run(kernels, *rows), first)


@pytest.mark.parametrize("kernels", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "complaint"), [("f8", "an index out of bounds"), ("f4", "an array of the wrong type")]
)
def test_a_faulty_launch_is_an_error(kernels, dtype, complaint, capfd):
    with (
        jax.enable_x64(True),
        pytest.raises(jax.errors.JaxRuntimeError, match=r"719 on launching choosing\.best_cuts"),
    ):
        span = jnp.int32([[0, 2]])  # of two tiles, where there is one
        reads = [jnp.ones((1, 8), dtype), jnp.ones((1, 8), jnp.int32), span, jnp.zeros(())]
        writes = [jax.ShapeDtypeStruct((1,), own) for own in (jnp.float64, jnp.int32)]
        jax.device_get(kernels.device.launch("choosing.best_cuts", Grid(1), reads, writes))
    assert complaint in capfd.readouterr().err


def test_the_handler_tells_xla_that_it_may_be_recorded_in_a_cuda_graph(emulator):
    jax.devices("cpu")  # XLA asks about handlers once their platform has started
    assert emulator.recordable.value


@pytest.mark.parametrize("kernels", ["emulated"], indirect=True)
def test_every_gpu_of_a_mesh_has_the_shared_memory(kernels, emulator, rows, monkeypatch):
    first = run(kernels, *rows)
    monkeypatch.setattr(emulator.current_device, "value", 1)
    jax.tree.map(assert_array_equal, run(kernels, *rows), first)


needs_launcher = pytest.mark.skipif(load_launcher() is None, reason="installed without a compiler")


@needs_launcher
def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxboost.kernels.cuda.driver", None)
    monkeypatch.delattr(cuda, "driver", raising=False)
    with pytest.raises(ValueError, match=r"cuda-bindings.*`cuda` extra.*backend=\"auto\""):
        cuda.load.__wrapped__(None)


@needs_launcher
def test_the_kernels_are_loaded_for_every_local_gpu_of_one_model(monkeypatch):
    def gpu(ordinal, model):
        return types.SimpleNamespace(platform="gpu", local_hardware_id=ordinal, device_kind=model)

    gpus = [gpu(2, "H100"), gpu(3, "T4"), gpu(5, "H100")]
    driver = types.SimpleNamespace(major_version=lambda: 12, CudaDriver=lambda ordinals: ordinals)
    nvrtc = types.SimpleNamespace(major_version=lambda: 13, build=None)
    monkeypatch.setattr(cuda, "driver", driver, raising=False)
    monkeypatch.setattr(cuda, "nvrtc", nvrtc, raising=False)
    monkeypatch.setattr(cuda, "Device", lambda driver, compiler, launcher: driver)
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    with pytest.raises(ValueError, match=r"a driver for CUDA 13.*this one is for CUDA 12"):
        cuda.load.__wrapped__(gpus[0])
    driver.major_version = lambda: 13
    assert cuda.load.__wrapped__(gpus[0]).device == (2, 5)
