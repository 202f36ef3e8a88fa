import os

import jax

# The suite's time is nearly all compiling, so XLA's output is left unoptimised, in child processes too.
# The test of threads and bits runs the optimised code.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
