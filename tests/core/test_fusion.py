"""What steers XLA is no promise of JAX's, so this checks that it still does."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.fusion import unfused


def test_an_unfused_function_stays_a_call():
    def function(x):
        return jnp.exp(unfused(lambda: x[::-1] + 1))

    x = np.arange(4, dtype=np.float32)
    compiled = jax.jit(function).lower(x).compile()
    assert " call(" in compiled.as_text()
    np.testing.assert_allclose(compiled(x), np.exp([4, 3, 2, 1]), rtol=1e-6)
