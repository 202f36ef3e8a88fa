"""SketchBoost with random projections (Iosipoi and Vakhrushev, arXiv 2211.12858).

Pass `multi_strategy="multi_output_tree"`. Splits are found on Π·g, where Π is a fresh k × outputs
matrix of N(0, 1/k) numbers, so a histogram has k gradients however many outputs there are. The
leaves use every output's own g and h.
"""

import dataclasses

import jax

import jaxboost as jb
from jaxboost.methods import Criterion, Round


def sketchboost(base: jb.Method = jb.methods.newton, k: int = 5) -> jb.Method:
    def split(round: Round) -> Criterion:
        projection = jax.random.normal(round.key, (k, len(round.g)), round.g.dtype) / k**0.5
        return Criterion(projection @ round.g, round.w[:1], round.lambda_w.mean())

    return dataclasses.replace(base, split=split, name=f"sketchboost_{base.name}")
