"""Chooses between the CPU and a GPU for a fit."""

import contextlib
from collections.abc import Mapping

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxboost.data.schema import from_native
from jaxboost.jax_compat import default_device
from jaxboost.kernels import backends
from jaxboost.kernels.cuda import CudaKernels
from jaxboost.losses.loss import Loss
from jaxboost.training.dataset import Dataset
from jaxboost.training.options import Options

# Rows × features × outputs. With fewer, a CPU runs 100 rounds while a GPU is still compiling.
MIN_GPU_WORK = 2**26
# Generous estimates of the device memory that a fit takes.
BYTES_PER_VALUE = 4
BYTES_PER_SCORE = 256


def training_platform(
    loss: Loss, X: object, given: Mapping[str, object]
) -> contextlib.AbstractContextManager[object]:
    """Makes JAX's default device one of the kind that the fit runs on, which picks the kernels."""
    current = device = default_device()
    is_auto = given.get("backend", Options.backend) == "auto"
    if isinstance(mesh := given.get("mesh"), Mesh):
        device = mesh.local_devices[0]
    elif is_auto and current.platform != "cpu" and not suits_gpu(loss, X, given):
        try:
            device = jax.local_devices(backend="cpu")[0]
        except RuntimeError as error:
            raise ValueError(
                'backend="auto" trains this on the CPU, which JAX was started without. Add it, as '
                'in JAX_PLATFORMS=cuda,cpu, or pass backend="native" to train on the GPU.'
            ) from error
    moves = device.platform != current.platform
    return jax.default_device(device) if moves else contextlib.nullcontext()


def suits_gpu(loss: Loss, X: object, given: Mapping[str, object]) -> bool:
    """Whether a fit is faster on JAX's default device, fits there, and repeats bit for bit.

    XLA adds with float atomics to order categories, and may do so in the gradient of a coupled loss
    or of a loss's parameters.
    """
    if loss.over != "row" or loss.params is not None:
        return False
    if given.get("categorical_features") is not None or given.get("base_learner", "tree") != "tree":
        return False
    rows, features = _shape_if_dense_numbers(X)
    if rows * features * loss.n_outputs < MIN_GPU_WORK:
        return False
    needed = rows * (features * BYTES_PER_VALUE + loss.n_outputs * BYTES_PER_SCORE)
    memory = default_device().memory_stats() or {}
    free = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
    return needed <= free and isinstance(backends.choose("auto"), CudaKernels)


def _shape_if_dense_numbers(X: object) -> tuple[int, ...]:
    """(0, 0) for any other table."""
    if isinstance(X, Dataset):
        return (0, 0) if X.schema.categorical.any() else _shape_if_dense_numbers(X.rows.source)
    table = from_native("X", X)
    if isinstance(table, nw.DataFrame):
        is_numbers = all(own.is_numeric() or own == nw.Boolean for own in table.schema.dtypes())
    else:
        is_matrix = isinstance(table, np.ndarray | Array) and table.ndim == 2
        is_numbers = is_matrix and table.dtype.kind in "biuf"
    return table.shape if is_numbers else (0, 0)
