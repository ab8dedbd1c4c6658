"""Ridge regression from a kernel matrix: the dual of a wide fit, with the inner products given."""

from .fit import fit_kernel
from .path import kernel_path

__all__ = ["fit_kernel", "kernel_path"]
