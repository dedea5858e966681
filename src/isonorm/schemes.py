"""Quantization schemes: the values of the `quant` argument."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from isonorm.core.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E8M0, FORMATS, SCALE_BLOCK_SIZE, SCALE_GROUP_SIZES
from isonorm.core.numerics import MIN_SCALE, SCALE_ROUNDINGS
from isonorm.core.validation import check_dtype, check_number, to_integer
from isonorm.recipe import Encoding

GROUP_SIZES = (16, 32, 64, 128, 256)
MAX_GLOBAL_SCALE = 2.0**118  # a larger one, divided by the minimum group scale, overflows float32
MIN_MAXIMUM = 4.0  # below this, a power-of-two scale or its reciprocal could leave float32's normal range

type ScaleRounding = Literal["up", "even", "down"]


class Scheme:
    """Base class of the quantization schemes. An instance can be reused for any number of calls.

    Attributes:
        encoding: The format, the scale granularity and every option that is not a tensor.
        given_scale: The static scale or NVFP4's global scale, if it is a tensor.
        smooth: INT8's per-channel multiplier, if any.
        amax_bound: The upper bound on amax, if it is a tensor.
    """

    __slots__ = ("amax_bound", "encoding", "given_scale", "smooth")

    def __init__(
        self, encoding: Encoding, given_scale: Any = None, smooth: Tensor | None = None, amax_bound: Any = None
    ) -> None:
        self.encoding = encoding
        self.given_scale = given_scale
        self.smooth = smooth
        self.amax_bound = amax_bound

    def __repr__(self) -> str:
        defaults = Encoding._field_defaults
        options = (
            f"{name}={value!r}" for name, value in self.encoding._asdict().items() if defaults.get(name) != value
        )
        return f"{type(self).__name__}({', '.join(options)})"


class FP8(Scheme):
    """8-bit floats with float32 scales: `x ≈ data * scale`.

    Args:
        per: Granularity of a dynamic scale: "token" (the default), "tensor", a group size of 16, 32, 64, 128 or
            256 columns, or (128, 128) for the blocks of a weight. "tensor" and blocks are not batch-invariant.
        dtype: float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz.
        scale: A static scale, instead of `per`: a number, or a tensor that broadcasts against x.
        maximum: The maximum magnitude in `data`, such as 224 for float8_e4m3fnuz. Defaults to the dtype's.
        amax_bound: Upper bound on the amax of a dynamic scale: a number or a one-element tensor.
            Larger values saturate.
        amax_floor: Lower bound on the amax of a dynamic scale.
        power_of_two: Round dynamic scales up to powers of two.
        column_major: Give group scales the strides `(1, rows rounded up to 4)`, as DeepGEMM requires.
        pad_rows: Pad the result of a 2-D x to at least this many rows, with data of 0 and scales of 1.

    Raises:
        TypeError: An argument has the wrong type, or `dtype` is not one of the three above.
        ValueError: An argument is out of range, or is not applicable to the chosen `per` or `scale`.
    """

    __slots__ = ()

    def __init__(
        self,
        per: Literal["token", "tensor"] | int | tuple[int, int] | None = None,
        dtype: torch.dtype = E4M3,
        *,
        scale: Tensor | float | None = None,
        maximum: float | None = None,
        amax_bound: Tensor | float | None = None,
        amax_floor: float = 0.0,
        power_of_two: bool = False,
        column_major: bool = False,
        pad_rows: int = 0,
    ) -> None:
        check_dtype("dtype", dtype, (E4M3, E5M2, E4M3_FNUZ))
        if scale is not None and (per is not None or amax_bound is not None or amax_floor or power_of_two):
            raise ValueError("a static scale cannot be combined with per, amax_bound, amax_floor or power_of_two")
        granularity, group_size = _parse_granularity(per) if scale is None else ("static", 0)
        if column_major and granularity != "group":
            raise ValueError(f"per must be a group size with column_major=True, got {per!r}")
        if (min_row_count := to_integer(pad_rows)) is None or min_row_count < 0:
            raise ValueError(f"pad_rows must be a non-negative integer, got {pad_rows!r}")
        if pad_rows and granularity == "block":
            raise ValueError(f"pad_rows must be 0 with per={per!r}, got {pad_rows!r}")
        encoding = Encoding(
            dtype=dtype,
            maximum=_check_maximum(maximum, dtype),
            per=granularity,
            group=group_size,
            layout="columns" if column_major else "rows",
            constant=_check_constant("scale", scale),
            amax_bound=_check_constant("amax_bound", amax_bound),
            power_of_two=bool(power_of_two),
            pad_rows=min_row_count,
            amax_floor=check_number("amax_floor", amax_floor, 0.0),
        )
        super().__init__(encoding, given_scale=_get_tensor_or_none(scale), amax_bound=_get_tensor_or_none(amax_bound))


class INT8(Scheme):
    """Symmetric 8-bit integers with float32 scales: `x * smooth ≈ data * scale`.

    Args:
        scale: A static scale: a number, or a tensor that broadcasts against x. Dynamic per token by default.
        smooth: A tensor that broadcasts against x and multiplies it before quantization, as in SmoothQuant.
        amax_floor: Lower bound on the amax of a dynamic scale.

    Raises:
        TypeError: `scale` or `amax_floor` has the wrong type.
        ValueError: One of them is out of range, or both are given.
    """

    __slots__ = ()

    def __init__(
        self, scale: Tensor | float | None = None, *, smooth: Tensor | None = None, amax_floor: float = 0.0
    ) -> None:
        if scale is not None and amax_floor:
            raise ValueError("a static scale cannot be combined with amax_floor")
        encoding = Encoding(
            dtype=torch.int8,
            maximum=FORMATS[torch.int8].max_value,
            per="token" if scale is None else "static",
            constant=_check_constant("scale", scale),
            amax_floor=check_number("amax_floor", amax_floor, 0.0),
        )
        super().__init__(encoding, _get_tensor_or_none(scale), smooth)


class NVFP4(Scheme):
    """4-bit floats with a float8_e4m3fn scale per 16 columns: `x ≈ data * scale / global_scale`.

    Args:
        global_scale: A number or a one-element tensor; or "tensor", for `448 * 6 / amax` of the whole tensor.
            "tensor" is not batch-invariant, so this argument has no default.
        swizzled: Store the scales in the 128 x 4 layout of `torch._scaled_mm` and CUTLASS. If False, row-major.

    Raises:
        TypeError: `global_scale` has the wrong type.
        ValueError: `global_scale` is a number outside `[2**-126, 2**118]`.
    """

    __slots__ = ()

    def __init__(self, global_scale: Tensor | float | Literal["tensor"], *, swizzled: bool = True) -> None:
        per, constant = "static", 0.0
        if isinstance(global_scale, str) and global_scale == "tensor":
            per = "tensor"
        elif not isinstance(global_scale, Tensor):
            constant = check_number("global_scale", global_scale, MIN_SCALE, MAX_GLOBAL_SCALE, '"tensor", a tensor or ')
        super().__init__(
            _make_byte_scale_encoding(E2M1, per, E4M3, swizzled, constant), _get_tensor_or_none(global_scale)
        )


class MXFP8(Scheme):
    """8-bit floats with a power-of-two (float8_e8m0fnu) scale per 32 columns: `x ≈ data * scale`.

    Args:
        dtype: float8_e4m3fn or float8_e5m2.
        swizzled: As in `NVFP4`.
        scale_rounding: As in `MXFP4`.

    Raises:
        TypeError: `dtype` is neither of those.
        ValueError: `scale_rounding` is unknown.
    """

    __slots__ = ()

    def __init__(
        self, dtype: torch.dtype = E4M3, *, swizzled: bool = True, scale_rounding: ScaleRounding = "up"
    ) -> None:
        super().__init__(_make_mx_encoding(check_dtype("dtype", dtype, (E4M3, E5M2)), swizzled, scale_rounding))


class MXFP4(Scheme):
    """4-bit floats with a power-of-two (float8_e8m0fnu) scale per 32 columns: `x ≈ data * scale`.

    Args:
        swizzled: As in `NVFP4`.
        scale_rounding: How a block's amax becomes its scale. "up" never clips. "even" takes the exponent of the
            amax after rounding it to the data's precision, as AMD Quark does. "down" takes the exponent of the amax
            itself, as the OCP specification does. Both of those can clip.

    Raises:
        ValueError: `scale_rounding` is unknown.
    """

    __slots__ = ()

    def __init__(self, *, swizzled: bool = True, scale_rounding: ScaleRounding = "up") -> None:
        super().__init__(_make_mx_encoding(E2M1, swizzled, scale_rounding))


def _make_mx_encoding(dtype: torch.dtype, swizzled: bool, scale_rounding: Any) -> Encoding:
    if not isinstance(scale_rounding, str) or scale_rounding not in SCALE_ROUNDINGS:
        raise ValueError(f"scale_rounding must be one of {SCALE_ROUNDINGS}, got {scale_rounding!r}")
    return _make_byte_scale_encoding(dtype, "group", E8M0, swizzled)._replace(scale_rounding=scale_rounding)


def _make_byte_scale_encoding(
    dtype: torch.dtype, per: str, scale_dtype: torch.dtype, swizzled: bool, constant: float = 0.0
) -> Encoding:
    """Return the encoding of a format with one-byte group scales: NVFP4 or MX."""
    return Encoding(
        dtype=dtype,
        maximum=FORMATS[dtype].max_value,
        per=per,
        group=SCALE_GROUP_SIZES[scale_dtype],
        scale_dtype=scale_dtype,
        layout="swizzled" if swizzled else "rows",
        constant=constant,
        power_of_two=scale_dtype == E8M0,
    )


def _parse_granularity(per: Any) -> tuple[str, int]:
    """Convert `FP8`'s `per` argument to the `per` and `group` fields of an `Encoding`."""
    if per is None or (isinstance(per, str) and per in ("token", "tensor")):
        return per or "token", 0
    if (group := to_integer(per)) is not None and group in GROUP_SIZES:
        return "group", group
    if isinstance(per, tuple | list) and tuple(per) == (SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE):
        return "block", SCALE_BLOCK_SIZE
    raise ValueError(
        f'per must be "token", "tensor", one of {GROUP_SIZES}, or ({SCALE_BLOCK_SIZE}, {SCALE_BLOCK_SIZE}), got {per!r}'
    )


def _check_constant(name: str, value: Any) -> float:
    """Return the `Encoding` field for a number-or-tensor argument: the number, or 0 for a tensor or None."""
    if value is None or isinstance(value, Tensor):
        return 0.0
    return check_number(name, value, MIN_SCALE, alternatives="a tensor or ")


def _get_tensor_or_none(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) else None


def _check_maximum(maximum: Any, dtype: torch.dtype) -> float:
    number_format = FORMATS[dtype]
    if maximum is None:
        return number_format.max_value
    value = check_number("maximum", maximum, MIN_MAXIMUM, number_format.max_value)
    if math.frexp(value)[0] * 2 ** (number_format.mantissa_bits + 1) % 1:
        raise ValueError(f"maximum must be exactly representable in {dtype}, got {maximum}")
    return value
