"""The Numba kernels of `log_softmax` and `token_logprobs`."""
