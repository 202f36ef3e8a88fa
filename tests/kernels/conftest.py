"""Where kernels are tested: the CPU, a GPU, and an emulated GPU that runs the same CUDA source."""

import os
import shutil
import sys

import jax
import pytest

from jaxboost import jax_compat
from jaxboost.kernels import backends, native
from jaxboost.kernels.cuda.device import load_launcher
from jaxboost.training import devices
from tests.kernels.emulator import Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++") or load_launcher() is None:
        pytest.skip("the emulated GPU needs Linux and g++")
    folder = tmp_path_factory.getbasetemp()
    return Emulator(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """A native backend, with JAX on the device that runs it."""
    if request.param == "gpu":
        if jax.default_backend() != "gpu":
            pytest.skip("JAX has no GPU")
        yield backends.choose("native")
        return
    if not native.load():
        pytest.skip("installed without a compiler")
    with jax.default_device("cpu"):
        yield native if request.param == "cpu" else request.getfixturevalue("emulator").kernels


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """JAX's default device."""
    if request.param == "real":
        if jax.default_backend() != "gpu":
            pytest.skip("JAX has no GPU")
        yield jax.devices()[0]
        return
    stand_in = jax.devices("cpu")[-1]

    def default_device(real=jax_compat.default_device):
        device = real()
        return Disguised(device) if device == stand_in else device

    for module in (backends, devices, jax_compat):
        monkeypatch.setattr(module, "default_device", default_device)
    with jax.default_device(stand_in):
        yield stand_in


class Disguised:
    platform = "gpu"

    def __init__(self, device):
        self.id, self.device = device.id, device

    def __eq__(self, other):
        return other is self.device

    def __hash__(self):
        return hash(self.device)
