import jax
import pytest

from jaxboost.kernels import native, reference
from jaxboost.kernels.interface import Kernels


@pytest.fixture(params=["native", "jax"])
def kernels(request):
    """Each backend of the CPU, with the 64-bit types that the core runs under."""
    if request.param == "native" and not native.load():
        pytest.skip("installed without a compiler")
    with jax.enable_x64(True), jax.default_device("cpu"):
        yield Kernels(native if request.param == "native" else reference)
