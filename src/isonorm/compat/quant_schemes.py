"""Quantization schemes that the shims share. A shim may add about 1 µs to a call, so encodings are built once."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isonorm.core.formats import E2M1, E4M3, E4M3_FNUZ, E5M2
from isonorm.core.numerics import MIN_SCALE
from isonorm.core.validation import check_number
from isonorm.recipe import Encoding
from isonorm.schemes import FP8, INT8, MAX_GLOBAL_SCALE, MXFP4, MXFP8, NVFP4, Scheme

ALLOCATE: Any = None  # marks a field of a `Quantized` output that the call allocates
FP4_DTYPES = (torch.uint8, E2M1)  # the dtypes of packed FP4 data
ENGINE_FNUZ_MAX = 224.0  # vLLM's and SGLang's; AITER uses the format's own 240


def raise_unsupported(name: str, value: Any, reason: str) -> NoReturn:
    description = "a tensor" if isinstance(value, Tensor) else repr(value)
    raise NotImplementedError(f"{name} is {description}, which is not supported: {reason}")


def cache_if_eager[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Apply `functools.cache` except under `torch.compile`, which warns about it.

    `factory` must treat equal arguments, such as 17 and 17.0, identically: a typed cache would slow every call.
    """
    cached = functools.cache(factory)
    return cast(Factory, lambda *arguments: factory(*arguments) if is_dynamo_compiling() else cached(*arguments))


def make_engine_fp8_scheme(dtype: torch.dtype | None, **options: Any) -> FP8:
    """Return the FP8 scheme of vLLM and SGLang. `dtype` defaults to the native FP8 format of GPU 0."""
    if dtype is None:
        is_fnuz = torch.version.hip and torch.cuda.is_available() and "gfx94" in _get_gpu_architecture()
        dtype = E4M3_FNUZ if is_fnuz else E4M3
    return FP8(dtype=dtype, maximum=ENGINE_FNUZ_MAX if dtype == E4M3_FNUZ else None, **options)


def make_dynamic_int8_scheme(per: Any, amax_floor: float) -> Scheme:
    """Return the INT8 scheme with dynamic scales. `per` is as in `FP8`."""
    granularity = FP8(per).encoding
    return replace_encoding(INT8(amax_floor=amax_floor), per=granularity.per, group=granularity.group)


def _get_gpu_architecture() -> str:
    return torch.cuda.get_device_properties(0).gcnArchName


def make_static_encoding(scheme: Scheme, **changes: Any) -> Encoding:
    """Return the encoding of a static `scheme` with its placeholder scale cleared and `changes` applied."""
    return scheme.encoding._replace(constant=0.0, **changes)


def bind_scale(encoding: Encoding, scale: Any) -> Scheme:
    """Return the scheme with one static `scale`, which is a number or a one-element tensor."""
    if not isinstance(scale, Tensor):
        return Scheme(encoding._replace(constant=check_number("scale", scale, MIN_SCALE, alternatives="a tensor or ")))
    if scale.numel() != 1:
        raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
    return Scheme(encoding, scale)


def bind_global_scale(encoding: Encoding, scale: Any) -> Scheme:
    """Return the NVFP4 scheme with the global `scale`. The operation validates a tensor's size."""
    if isinstance(scale, Tensor):
        return Scheme(encoding, scale)
    number = check_number("global_scale", scale, MIN_SCALE, MAX_GLOBAL_SCALE, "a tensor or ")
    return Scheme(encoding._replace(constant=number))


def _make_full_range_encoding(dtype: torch.dtype) -> Encoding:
    return make_static_encoding(INT8(1.0) if dtype == torch.int8 else FP8(dtype=dtype, scale=1.0))


_STATIC_ENCODINGS = {dtype: _make_full_range_encoding(dtype) for dtype in (E4M3, E5M2, E4M3_FNUZ, torch.int8)}


def get_static_encoding(dtype: torch.dtype) -> Encoding:
    """Return the FP8 or INT8 encoding that uses the full range of `dtype`, for `bind_scale`."""
    return _STATIC_ENCODINGS.get(dtype) or _make_full_range_encoding(dtype)  # raises for any other dtype


@cache_if_eager
def get_engine_static_encoding(dtype: torch.dtype | None, pad_rows: int | None) -> Encoding:
    return make_static_encoding(make_engine_fp8_scheme(dtype, scale=1.0, pad_rows=pad_rows or 0))


@cache_if_eager
def get_engine_dynamic_scheme(
    dtype: torch.dtype | None, per_token: bool, pad_rows: int | None, token_floor: float = 0.0, token_rank: int = 2
) -> Scheme:
    per, amax_floor, scale_rank = ("token", token_floor, token_rank) if per_token else ("tensor", 0.0, 1)
    return replace_encoding(
        make_engine_fp8_scheme(dtype, per=per, amax_floor=amax_floor, pad_rows=pad_rows or 0), scale_rank=scale_rank
    )


# For `bind_global_scale`, keyed by (swizzled, data_as_bytes, scale_as_bytes, scale_rank).
NVFP4_ENCODINGS = {
    (swizzled, data, scale, scale_rank): make_static_encoding(
        NVFP4(1.0, swizzled=swizzled), data_as_bytes=data, scale_as_bytes=scale, scale_rank=scale_rank
    )
    for swizzled, data, scale, scale_rank in itertools.product((False, True), (False, True), (False, True), range(3))
}


@cache_if_eager
def get_mx_scheme(dtype: torch.dtype, swizzled: bool, scale_rank: int) -> Scheme:
    """Return the MX scheme with uint8 scales: MXFP4 if `dtype` is in `FP4_DTYPES`, otherwise MXFP8."""
    scheme = MXFP4(swizzled=swizzled) if dtype in FP4_DTYPES else MXFP8(dtype, swizzled=swizzled)
    return replace_encoding(scheme, data_as_bytes=dtype == torch.uint8, scale_as_bytes=True, scale_rank=scale_rank)


def replace_encoding(scheme: Scheme, **changes: Any) -> Scheme:
    return Scheme(scheme.encoding._replace(**changes))
