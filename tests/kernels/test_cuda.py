"""What the CUDA kernels promise beyond agreeing with their twins."""

import ctypes
import shutil
import subprocess
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.kernels import backends as kernel_choice
from jaxboost.kernels import cuda, portable
from jaxboost.kernels.cuda import nvrtc
from jaxboost.kernels.cuda.device import SOURCES, Grid, defines, launcher
from jaxboost.kernels.layout import Rule

on_gpus = pytest.mark.parametrize(
    "kernels", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
FILES = sorted(SOURCES.glob("*.cu"))
BUILDS = [(75, "uint16", "float64"), (90, "uint8", "float32"), (120, "uint32", "float32")]
ROWS, LEAVES = 6_000, 1_500  # more leaves than the emulated GPU has shared memory for


@pytest.mark.parametrize(("architecture", "bins", "values"), BUILDS)
def test_the_source_compiles(architecture, bins, values, tmp_path):
    if compiler := nvrtc.find():
        programs = [
            nvrtc.build(compiler, file, defines(bins, values), architecture) for file in FILES
        ]
        assert all(b"\x7fELF" in program or b".entry" in program for program in programs)
    elif shutil.which("nvcc"):
        if (
            f"sm_{architecture}"
            not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
        ):
            pytest.skip("this nvcc does not know the architecture")
        flags = [
            f"-arch=sm_{architecture}",
            "-std=c++17",
            "-Werror=all-warnings",
            *defines(bins, values),
        ]
        (tmp_path / "all.cu").write_text("".join(f'#include "{file}"\n' for file in FILES))
        subprocess.run(["nvcc", "-cubin", *flags, "all.cu"], cwd=tmp_path, check=True)
        assert b"move_marked" in (tmp_path / "all.cubin").read_bytes()
    else:
        pytest.skip("no CUDA compiler")


@pytest.mark.skipif(not nvrtc.find(), reason="no NVRTC")
def test_nvrtc_serves_newer_gpus_and_explains_its_failures(tmp_path):
    compiler, flags = nvrtc.find(), defines("uint8", "float32")
    assert b".entry digitize" in nvrtc.build(compiler, SOURCES / "binning.cu", flags, 990)
    with pytest.raises(ValueError, match="too old"):
        nvrtc.build(compiler, SOURCES / "binning.cu", flags, 61)
    (tmp_path / "broken.cu").write_text("unknown_type x;")
    with pytest.raises(RuntimeError, match="unknown_type"):
        nvrtc.build(compiler, tmp_path / "broken.cu", flags, 90)


def sums_by_bin(kernels, bins, g):
    """Through a histogram, through leaves and in all; and the rows after a partition."""
    order, start, count = (
        jnp.arange(ROWS, dtype=jnp.int32),
        jnp.zeros(1, jnp.int32),
        jnp.full(1, ROWS, jnp.int32),
    )
    histogram = kernels.histogram(
        bins[:, None], jnp.int32([0, 1_504]), order, start, count, g[:1], g[1:], 1_504
    )
    rule = Rule(start, start + LEAVES // 3, start > 0, jnp.zeros((1, 0), jnp.uint32))
    moved, _ = kernels.partition(rule, bins[None], order, start, count)
    return (
        histogram[0, :LEAVES, 1:3].T,
        kernels.leaf_sums(bins.astype(jnp.int32), [g], LEAVES),
        kernels.total(g),
        moved,
    )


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
    histogram, by_leaf, *_ = run(kernels, bins, g * size)
    # The unit is at most 2⁻⁶¹ of Σ|g|, and each of a bin's rows is rounded to the nearest.
    assert_allclose(
        histogram / size, expected, rtol=1e-15, atol=np.bincount(bins).max() * 1.01e9 * 2.0**-62
    )
    assert_allclose(by_leaf / size, expected, rtol=1e-14, atol=1e-14)


@on_gpus
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_shows_and_spoils_no_other_leaf_or_channel(kernels, rows, bad):
    bins, g = rows
    g[0, 0] = bad
    expected = np.array([np.bincount(bins, channel, LEAVES) for channel in g])
    histogram, by_leaf, *_ = run(kernels, bins, g)
    assert not np.isfinite(histogram[0, bins[0]])
    assert_allclose(histogram[1], expected[1], atol=1e-13)
    assert_allclose(by_leaf, expected, atol=1e-14)


@on_gpus
def test_the_order_of_threads_changes_no_bit(kernels, rows, request):
    first = run(kernels, *rows)
    if request.node.callspec.params["kernels"] == "emulated":
        request.getfixturevalue("emulator").backwards.value ^= True
    jax.tree.map(assert_array_equal, run(kernels, *rows), first)


@pytest.mark.parametrize("kernels", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "blocks", "complaint"),
    [("f8", 1, "an index out of bounds"), ("f4", 2, "an array of the wrong type")],
)
def test_a_faulty_launch_is_an_error(kernels, dtype, blocks, complaint, capfd):
    with (
        jax.enable_x64(True),
        pytest.raises(jax.errors.JaxRuntimeError, match=r"719 on launching sums\.sum_values"),
    ):
        parts = jax.ShapeDtypeStruct((1, blocks), jnp.float64)
        jax.device_get(
            kernels.device.launch("sums.sum_values", Grid(1, 2), [jnp.ones((1, 9), dtype)], [parts])
        )
    assert complaint in capfd.readouterr().err


def test_the_handler_tells_xla_that_it_may_be_recorded_in_a_cuda_graph(emulator):
    jax.devices("cpu")  # XLA asks about handlers once their platform has started
    assert emulator.recordable.value


def test_on_a_gpu_only_native_asks_for_cuda(monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=3)
    monkeypatch.setattr(kernel_choice, "_default_device", lambda: gpu)
    monkeypatch.setattr(kernel_choice.native, "load", lambda: True)
    monkeypatch.setattr(cuda, "load", lambda ordinal: f"CUDA on {ordinal}")
    assert [kernel_choice.choose(name) for name in ("auto", "jax", "native")] == [
        portable,
        portable,
        "CUDA on 3",
    ]
    assert kernel_choice.available() is portable


@pytest.mark.skipif(launcher() is None, reason="installed without a compiler")
def test_a_missing_driver_is_named(monkeypatch):
    def missing(name):
        raise OSError(f"no {name}")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(ValueError, match=r"driver \(no libcuda\.so\.1\).*backend=\"auto\""):
        cuda.load.__wrapped__(0)


def test_nvrtc_must_be_no_newer_than_the_driver(emulator, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: emulator.library)  # a driver for CUDA 12.8
    monkeypatch.setattr(nvrtc, "find", lambda newest: "NVRTC 13" if newest >= 13 else None)
    with pytest.raises(ValueError, match=r"NVRTC.*`cuda` extra"):
        cuda.load.__wrapped__(0)
    monkeypatch.setattr(nvrtc, "find", lambda newest: "NVRTC 12")
    assert cuda.load.__wrapped__(0).device.architecture == 75
