"""Each round's sample of the rows, or for a group loss of the groups."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxboost.core.sampling import Sample, fold_in, permute


class Sampler(NamedTuple):
    rank: Array  # int32[rows or units]: each one's number among those of all devices, or −1
    unit_of_row: Array | None  # for a group loss
    population: Array
    size: Array
    seed: Array


def sample_size(share: float, population: int) -> int:
    return min(population, max(1, round(float(share) * population)))


def row_ranks(first: int, size: int, length: int) -> np.ndarray:
    rank = np.arange(first, first + length, dtype=np.int32)
    rank[size:] = -1
    return rank


def draw_sample(sampler: Sampler, weight: Array, unit_weight: Array | None, index: Array) -> Sample:
    """The sample of round `index`, drawn without replacement."""
    seed = fold_in(fold_in(sampler.seed, index), 0)
    chosen = permute(sampler.rank, sampler.population, sampler.size, seed) < sampler.size
    if sampler.unit_of_row is not None and unit_weight is not None:
        chosen, unit_weight = chosen[sampler.unit_of_row], unit_weight * chosen
    return Sample(chosen & (weight > 0), weight * chosen, unit_weight)
