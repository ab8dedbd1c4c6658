"""The solvers: direct, active-set, spectral and iterative."""
