"""The limits and constants that determine the results.

docs/arithmetic.md derives them. Changing one changes results on every device.
"""

import torch

from isonorm.core.int_math import next_power_of_2

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_WIDTH = 2**20
MAX_ROTATED_WIDTH = 2**14  # rotary embedding keeps the whole row in registers
SEGMENT_TILES = 16  # tiles per segment of a reduction

# A row's first-pass statistics are used if variance + eps is finite and at least MIN_VAR_PLUS_EPS, and if
# mean² < MAX_MEAN_RATIO * variance. Any other row takes the rescale fallback: it is scaled, shifted and reduced again.
MIN_VAR_PLUS_EPS = 2.0**-100
MAX_MEAN_RATIO = 16.0
RESCALE_EXPONENT = 40

MIN_SCALE = 2.0**-126  # so that a scale's reciprocal is finite
NVFP4_RANGE = 448.0 * 6.0  # the maximum group scale (E4M3) times the maximum value (E2M1)
MIN_GLOBAL_AMAX = 2.0**-106  # so that the global scale divided by the minimum group scale is finite

SCALE_ROUNDINGS = ("up", "even", "down")

# exp(t) = 2**n * exp(r), with r = t - n * ln(2). Polynomials are minimax fits, listed from the highest power.
MIN_EXP_ARGUMENT = -110.0  # below it, even t * exp(t) rounds to zero
EXP_SCALE = 2.0**-64
# Adding it rounds to n, and leaves the exponent of 2**n / EXP_SCALE in the low bits
EXP_ROUNDING_BIAS = 1.5 * 2**23 + 127 + 64
LOG2_E = 1.442695
LN2 = (0.693359375, -0.00021219444)  # n times the first is exact
EXP_SERIES = (0.008290289, 0.04189812, 0.16667637, 0.49999148, 0.9999997, 1.0)
RECIPROCAL_SERIES = (0.32323232, -1.4545455, 2.121212)  # within 1% of 1 / d, for d from 1 to 2
# The normal distribution's tail beyond a is exp(-a² / 2) * t * TAIL_SERIES(t), with t = 1 / (1 + TAIL_RATE * a).
TAIL_RATE = 0.3125
TAIL_SERIES = (0.03538053, -0.13602999, 0.14076672, -0.0049175033, 0.105621055, 0.10960266, 0.12491508, 0.12466154)
TANH_SERIES = (0.07135481, 1.5957692)  # the tanh form of GELU is x * sigmoid(x * TANH_SERIES(x²))
TANH_GRAD_SERIES = (0.21406443, 1.5957692)  # the derivative of that argument
INV_SQRT_2PI = 0.3989423

# Keyed on the row width rounded up to a power of two. Tuned on small and large row counts on an H100.
_TILE_WIDTHS = {
    32: 32, 64: 32, 128: 64, 256: 128, 512: 256, 1024: 256, 2048: 512, 4096: 1024, 8192: 1024, 16384: 2048, 32768: 4096,
}  # fmt: skip


def get_tile_width(width: int) -> int:
    """Return the columns per tile. It fixes the reduction order, so it may depend on `width` alone."""
    padded = next_power_of_2(width)
    return _TILE_WIDTHS.get(padded, 8192) if padded > 16 else padded


def get_backward_tile_width(width: int) -> int:
    """`get_tile_width` for the backward pass, whose register use calls for more threads at some widths."""
    return 2048 if 4096 < width <= 8192 else get_tile_width(width)
