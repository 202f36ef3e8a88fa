"""Fifteen more losses from the literature, and the hinge, scored as in the gauntlet.

    python -m benchmarks.literature --data DIR [--rows N] [CASE ...]

Nothing was tuned on the fifteen.
"""

import sys

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from benchmarks import folder, gauntlet
from benchmarks.gauntlet import Case


def margin(y: Array, f: Array) -> Array:
    return (2 * y - 1) * f


def tukey(y: Array, f: Array) -> Array:
    return 1 - (1 - jnp.minimum(((y - f) / 20) ** 2, 1)) ** 3


def normal_crps(y: Array, f: Array) -> Array:
    """Gneiting et al. (2005), with f = (μ, log σ)."""
    z = (y - f[0]) * jnp.exp(-f[1])
    return jnp.exp(f[1]) * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - jnp.pi**-0.5)


def interval_score(y: Array, f: Array) -> Array:
    """Winkler (1972), for an 80% interval from f[0] to f[1]."""
    return f[1] - f[0] + 10 * (jax.nn.relu(f[0] - y) + jax.nn.relu(y - f[1]))


CASES = {
    "log_cosh": Case("power", lambda y, f: jnp.logaddexp(y - f, f - y)),
    "tukey": Case("power", tukey, outliers=50),
    "geman_mcclure": Case("power", lambda y, f: (y - f) ** 2 / ((y - f) ** 2 + 50), outliers=50),
    "barron": Case("bike_hour", lambda y, f: (((y - f) / 10) ** 2 / 1.5 + 1) ** 0.25),
    "expectile": Case("diamonds", lambda y, f: jnp.where(y > f, 0.9, 0.1) * (y - f) ** 2),
    "epsilon_insensitive": Case("california", lambda y, f: jax.nn.relu(abs(y - f) - 20_000)),
    "linex": Case("power", lambda y, f: jnp.exp((f - y) / 10) - (f - y) / 10 - 1),
    "smape": Case("bike_hour", lambda y, f: abs(y - jnp.exp(f)) / (y + jnp.exp(f))),
    "mape": Case("diamonds", lambda y, f: abs(y - f) / y),
    "inverse_gaussian": Case("diamonds", lambda y, f: 1000 * (y * jnp.exp(-f) - 1) ** 2 / y),
    "squared_hinge": Case("adult", lambda y, f: jax.nn.relu(1 - margin(y, f)) ** 2),
    "savage": Case("adult", lambda y, f: jax.nn.sigmoid(-2 * margin(y, f)) ** 2),
    "generalised_entropy": Case("adult", lambda y, f: 1 - jax.nn.sigmoid(margin(y, f)) ** 0.7),
    "normal_crps": Case("power", normal_crps, n_outputs=2),
    "interval_score": Case("california", interval_score, n_outputs=2),
    "hinge": Case("adult", lambda y, f: jnp.maximum(0, 1 - margin(y, f))),
}


def main() -> int:
    parser = folder.parser(__doc__, CASES)
    parser.add_argument("--rows", type=int, default=gauntlet.MOST_ROWS, help="of each table")
    args = parser.parse_args()
    return gauntlet.run({name: CASES[name] for name in args.names}, args.data, args.rows)


if __name__ == "__main__":
    sys.exit(main())
