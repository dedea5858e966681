"""The Numba kernels of the row-wise operations."""
