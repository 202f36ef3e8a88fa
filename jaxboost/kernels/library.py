"""Finds and loads the compiled C++ kernels."""

import ctypes
import functools
import importlib.util
import sys
import warnings
from pathlib import Path


@functools.cache
def load_library() -> ctypes.CDLL | None:
    """The native library. If there is none that loads, this warns once and gives None."""
    spec = importlib.util.find_spec("jaxboost.kernels._cpu")
    if spec is None:
        cause = _why_missing()
    else:
        try:
            return ctypes.CDLL(spec.origin)
        except OSError as error:
            cause = f"Its native library failed to load ({error}). Reinstall it on this machine."
    warnings.warn(
        f"jaxboost is on its slow path: it trains in pure JAX and predicts in NumPy. {cause}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _why_missing() -> str:
    package = Path(__file__).parents[1]
    for folder in sys.path:
        installed = Path(folder, "jaxboost")
        if any(installed.glob("kernels/_cpu.*")) and not installed.samefile(package):
            return (
                f"The source folder {package} has no compiled kernels, and shadows the copy "
                f"installed in {installed}. Run from another folder, or use `pip install -e .`."
            )
    if (package / "kernels" / "cpu" / "runtime.h").exists():
        return f"The sources in {package} are not built. Run `pip install -e .` with GCC or Clang."
    return "It was installed without a C++ compiler. Install GCC or Clang, and reinstall it."
