"""The Numba kernels of `linear`."""
