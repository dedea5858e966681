"""The Numba kernels of `attention`."""
