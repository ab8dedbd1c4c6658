"""Numba kernels that XLA calls through its FFI. Importing a module here compiles or loads them."""
