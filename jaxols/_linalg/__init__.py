"""Linear algebra kernels that are independent of regression."""
