"""Branch-free, correctly rounded square root, reciprocal and division for Hopper, each over a stated range.

`sqrt.rn` and `div.rn` branch to a slow path for extreme inputs, and no instruction can be scheduled across that branch.
`sqrt_rn` and `rcp_rn` refine a hardware approximation, so a test compares them with the general instructions at every
value in their range.
"""

import triton
import triton.language as tl

TESTED_DIVISORS = (127.0, 224.0, 240.0, 448.0, 57344.0)

SQRT_PTX = tl.constexpr(
    "{ .reg .f32 r, s, e; rsqrt.approx.ftz.f32 r, $1; mul.rn.f32 s, $1, r; mul.rn.f32 r, r, 0f3F000000;"
    " neg.f32 e, s; fma.rn.f32 e, e, s, $1; fma.rn.f32 $0, e, r, s; }"
)
RECIPROCAL_PTX = tl.constexpr(
    "{ .reg .f32 r, e; rcp.approx.ftz.f32 r, $1; neg.f32 e, $1; fma.rn.f32 e, e, r, 0f3F800000;"
    " fma.rn.f32 $0, r, e, r; }"
)
DIVIDE_PTX = tl.constexpr(
    "{ .reg .f32 q, e; mul.rn.f32 q, $1, $3; neg.f32 e, q; fma.rn.f32 e, e, $2, $1; fma.rn.f32 $0, e, $3, q; }"
)


@triton.jit
def sqrt_rn(values: tl.tensor) -> tl.tensor:
    """The square root of finite `values` of at least `numerics.MIN_VAR_PLUS_EPS`."""
    return tl.inline_asm_elementwise(SQRT_PTX, "=f,f", [values], tl.float32, True, 1)


@triton.jit
def rcp_rn(values: tl.tensor) -> tl.tensor:
    """The reciprocal of `values` from 2⁻¹²⁶ to 2¹²², or of NaN."""
    return tl.inline_asm_elementwise(RECIPROCAL_PTX, "=f,f", [values], tl.float32, True, 1)


@triton.jit
def div_rn(values: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Divide finite, non-negative `values` by `DIVISOR`, which must be in `TESTED_DIVISORS`.

    A quotient below 2⁻¹²⁶ may be inexact, but the result then never exceeds 2⁻¹²⁶.
    """
    divisor, reciprocal = tl.full(values.shape, DIVISOR, tl.float32), tl.full(values.shape, 1 / DIVISOR, tl.float32)
    return tl.inline_asm_elementwise(DIVIDE_PTX, "=f,f,f,f", [values, divisor, reciprocal], tl.float32, True, 1)
