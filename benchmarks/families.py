"""NumPyro families recover known parameters from simulated data, under the defaults.

    python -m benchmarks.families [FAMILY ...]

Every raw score is a step function of one feature. The score is the share of the true distribution's
gain in test log-likelihood, over the best constant, that the model reaches. The error is the
largest, over the outputs, of the median distance from the true raw score.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

import jaxboost as jb

ROWS = 6000
LEAST_SCORE, MOST_ERROR = 0.9, 0.2


class Case(NamedTuple):
    low: list[float]  # the raw scores where an output's feature is 0
    high: list[float]  # and where it is 1
    fixed: dict[str, float] | None = None


CASES = {
    "Normal": Case([100, 0], [103, 1]),
    "Laplace": Case([0, 0], [3, 1]),
    "Cauchy": Case([0, -1], [3, 0]),
    "Logistic": Case([0, -1], [3, 0]),
    "Gumbel": Case([0, -1], [3, 0]),
    "StudentT": Case([0.5, 0, -1], [1.3, 3, 0]),
    "LogNormal": Case([10, -1], [11, 0]),
    "Exponential": Case([-8], [-7]),
    "HalfNormal": Case([0], [1]),
    "Gamma": Case([1, -5], [2, -4]),
    "InverseGamma": Case([1, 0], [2, 1]),
    "Weibull": Case([3, 0], [4, 1]),
    "Beta": Case([2, 3], [3, 2]),
    "Kumaraswamy": Case([0, 0.5], [1, 1.5]),
    "VonMises": Case([-0.5, 0.5], [0.5, 1.5]),
    "Bernoulli": Case([-1], [1]),
    "Binomial": Case([-2], [0], {"total_count": 10}),
    "Poisson": Case([0], [2]),
    "Geometric": Case([-2], [0]),
    "NegativeBinomial2": Case([2, 0], [3, 1]),
    "ZeroInflatedPoisson": Case([-1.5, 1], [0, 2]),
    "BetaBinomial": Case([0, 1], [1, 0], {"total_count": 20}),
    "Categorical": Case([-1, 0, 0], [1, 0, 0]),
    "Dirichlet": Case([1, 2, 1], [2, 1, 2]),
    "MultivariateNormal": Case([0, 0, -1, -0.5, -1], [2, 2, 0, 0.5, 0]),
}


def recover(name: str, **options: object) -> tuple[float, float]:
    """The score and the error."""
    low, high, fixed = CASES[name]
    loss = jb.losses.likelihood(getattr(dist, name), n_outputs=len(low), **fixed or {})
    X = np.random.default_rng(0).integers(0, 2, (2 * ROWS, 3))
    raw = np.where(X[:, np.arange(len(low)) % 2], high, low).astype(float).squeeze()
    train, test = slice(ROWS), slice(ROWS, None)
    with jax.enable_x64(True):
        y = np.asarray(jax.jit(lambda f: loss.family.of_rows(f).sample(jax.random.key(0)))(raw))
        model = jb.fit(loss, X[train], y[train], **options)
        fitted = model.predict(X[test], raw=True)
        mean_loss = jax.jit(lambda y, f: jax.vmap(loss.fn)(y, f).mean())
        constant = np.broadcast_to(model.f0, fitted.shape)
        ours, true, none = (float(mean_loss(y[test], f)) for f in (fitted, raw[test], constant))
    errors = (fitted - raw[test]).reshape(ROWS, -1)
    if loss.link == "softmax":
        errors -= errors.mean(1, keepdims=True)
    return (none - ours) / (none - true), float(np.median(abs(errors), axis=0).max())


def main() -> int:
    failed = False
    print("| family | score | error |\n|---|---|---|")
    for name in sys.argv[1:] or CASES:
        score, error = recover(name)
        print(f"| {name} | {score:.3f} | {error:.3f} |", flush=True)
        failed |= not (score >= LEAST_SCORE and error <= MOST_ERROR)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
