"""Options for XLA that shorten compiling."""

import jax

# XLA's older CPU emitters compile twice as fast, and only their scatters, which the pure JAX kernels use,
# run slower. JAX 0.12 has no such option; drop this when 0.10 is no longer supported.
FAST_COMPILE_OPTIONS: dict[str, str | bool] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
