"""Triton kernels for the primitives. Only `support` and `configs` work without `jaxols[cuda]`."""
