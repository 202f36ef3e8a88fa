"""Write a loss, and see which boosting method suits it. `make demo` runs this."""

import jax
from jax import Array
from sklearn.datasets import load_digits

import jaxboost as jb


def focal(y: Array, f: Array) -> Array:
    """The logistic loss, faded out for rows that are well classified. It needs no derivative."""
    margin = (2 * y - 1) * f
    return jax.nn.sigmoid(-margin) ** 2 * jax.nn.softplus(-margin)


if __name__ == "__main__":
    X, digit = load_digits(return_X_y=True)
    print(
        f"Odd or even? Focal loss on {len(X):,} handwritten digits, "
        "with every method at one rate.\n"
    )
    methods = ["gradient", "hybrid", "newton", "treeboost", "auto"]
    result = jb.compare(focal, X, digit % 2, methods=methods, learning_rate=0.3, max_depth=3)
    print(result)
    result.plot().savefig("demo.png", dpi=120)
    print("\nWrote demo.png")
