"""Integer arithmetic for Numba kernels."""

from isonorm.backends.cpu.jit import inline_jit
from isonorm.core import int_math

cdiv = inline_jit(int_math.cdiv)
