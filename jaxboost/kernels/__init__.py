"""The hot operations. This file imports nothing, so that prediction can do without JAX."""
