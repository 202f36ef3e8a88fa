"""What steers XLA is no promise of JAX's, so this checks that it still does."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.loops import quick_to_compile


def test_a_step_stays_a_call_and_also_runs_in_numpy():
    step = quick_to_compile(lambda x, xp: xp.flip(x) + 1)
    x = np.arange(4, dtype=np.float32)
    compiled = jax.jit(lambda x: 2 * step(x, jnp)).lower(x).compile()
    assert " call(" in compiled.as_text()
    assert compiled(x).tolist() == (2 * step(x, np)).tolist() == [8, 6, 4, 2]
