"""Launches histogram.cu, with units in which no sum can overflow."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxboost.kernels.cuda.device import THREADS, Device, Grid, ceil_div
from jaxboost.kernels.layout import Bins, NodeRows, RowValues

BLOCK_THREADS = 1024
TABLE_BYTES = 1024 * 20  # for each lane of a row: cells of a count and two 64-bit sums
# A block with more features adds faster, but has a larger table to clear and to hand in. These are
# estimates, not yet timed, of the rows from which a number of lanes to a row repays that.
ROW_LANES = {2: 0, 4: 2**18, 8: 2**21}


def fixed_point_histogram(
    device: Device, bins: Bins, values: RowValues, rows: NodeRows
) -> tuple[Array, Array]:
    """int64 sums [nodes, cells, lanes], and the unit of each channel that follows the count.

    The sums of a node with no rows are unspecified.
    """
    by_row, nodes, channels = bins.by_row, len(rows.start), values.channels - 1
    words, steps = values.quantized or (jnp.zeros(0, jnp.int32), jnp.zeros(channels))
    if (magnitude := values.magnitude) is None:
        magnitude = abs(jnp.concatenate([values.g, values.curvature])).sum(1, jnp.float64)
    unit = _unit(magnitude + len(by_row) * steps / 2, steps)

    row_bytes = by_row.shape[1] * by_row.dtype.itemsize
    row_words = ceil_div(row_bytes, 4)
    lanes = _row_lanes(device, len(by_row), row_words)
    launch = functools.partial(
        device.launch,
        bins=by_row.dtype,
        values=values.g.dtype,
        kRowLanes=lanes,
        kWholeWords=int(row_bytes % 4 == 0),
    )
    groups, pairs = ceil_div(row_words, lanes), ceil_div(channels, 2)
    at_once = max(1, device.limits.multiprocessors // (groups * pairs))
    if by_row.nbytes % 4:  # the kernel reads whole words
        by_row = jnp.pad(by_row, ((0, -len(by_row) % 4), (0, 0)))

    shape = Shape((nodes, bins.cells, values.lanes), jnp.int64)
    grid = Grid(ceil_div(bins.cells, THREADS), nodes)
    zeros = launch("histogram.clear", grid, [rows.size], [shape])
    grid = Grid(groups, at_once + nodes, pairs, BLOCK_THREADS, lanes * TABLE_BYTES)
    reads = [by_row, bins.offsets, *rows, values.g, values.curvature, words, steps, unit]
    (sums,) = launch("histogram.histogram", grid, reads, zeros)
    return sums, unit


def most_typical_steps(rows: int) -> int:
    """With more steps in a typical row, the sum of all would need the low half of a cell too."""
    return 2**31 // rows - 1


def _row_lanes(device: Device, rows: int, row_words: int) -> int:
    suitable = (
        lanes
        for lanes, least_rows in ROW_LANES.items()
        if rows >= least_rows
        and lanes < 2 * row_words
        and lanes * TABLE_BYTES <= device.limits.shared_bytes
    )
    return max(suitable, default=min(ROW_LANES))


def _unit(largest_sum: Array, step: Array) -> Array:
    """The least unit in which such a sum fits in 63 bits, and a step is a power of two.

    It is infinite if the sum is not finite, so that the histogram is not finite either.
    """
    step = jnp.where(step > 0, step, 1)
    steps = largest_sum / step * (1 + 2.0**-20)  # with room for rounding
    exponent_bits = lax.bitcast_convert_type(steps, jnp.int64) & (0x7FF << 52)
    power_of_two = lax.bitcast_convert_type(exponent_bits, jnp.float64)
    return jnp.maximum(step * power_of_two * 2.0**-62, np.finfo(float).tiny)
