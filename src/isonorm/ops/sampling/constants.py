"""The constants that determine log-probabilities. docs/logprobs.md derives them; changing one changes results."""

TILE_WIDTH = 256  # columns per tile, each with its own running sum
SEGMENT_WIDTH = 16 * TILE_WIDTH  # so that the maximum vocabulary has TILE_WIDTH segments

IGNORE_INDEX = -100
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30  # every factor derived from the temperature is then a normal float32

# The exponential reads (logit - max) / 2, which cannot overflow. Polynomials are minimax fits, highest power first.
TWO_LOG2_E = 2.88539
MIN_HALF_DIFFERENCE = -66.19556  # times the temperature. It gives 2**-191, whose biased exponent field encodes zero
EXP2_SERIES = (0.0013264742, 0.009671518, 0.055507336, 0.24022242, 0.693147, 1.0)  # 2**r, for |r| <= 1/2

# log(1 + f) = f + f**2 * LOG1P_SERIES(f), for 1 + f from sqrt(1/2) to sqrt(2).
SQRT_HALF_BITS = 0x3F3504F3
LOG1P_SERIES = (
    -0.07621883, 0.12904574, -0.13243015, 0.14181805, -0.16609077, 0.20001975, -0.25001583, 0.33333325, -0.49999988,
)  # fmt: skip
