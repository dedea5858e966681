"""The Triton kernels of `linear`."""
