"""JAX primitives. Each has a reference in plain JAX, and kernels in `cpu/` and `gpu/`."""
