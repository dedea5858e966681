"""A worker process that runs kernels in Triton's interpreter."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from support import spec

INTERPRETER_TARGET = SimpleNamespace(backend="interpreter", arch="generic", warp_size=32)  # selects no inline assembly


def enable_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"  # read when kernels are defined, hence the separate process
    warnings.simplefilter("ignore")
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # The interpreter's FMA rounds twice.
    InterpreterBuilder.create_fma = lambda _, a, b, c: TensorHandle(spec.fma(a.data, b.data, c.data), c.dtype.scalar)
    # Its dot calls BLAS, whose rounding depends on a row's index in the tile.
    InterpreterBuilder.create_dot = lambda _, a, b, total, *__: TensorHandle(
        np.einsum("mk,kn->mn", a.data, b.data, dtype=total.data.dtype) + total.data, total.dtype.scalar
    )
    # Triton 3.6 passes a one-element array as a loop bound, which NumPy no longer converts to an integer.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), enable_interpreter) as pool:
        yield pool
