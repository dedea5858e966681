"""`Quantized`: quantized data and its scales."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm.core.formats import (
    E2M1,
    E5M2,
    FORMATS,
    SCALE_BLOCK_SIZE,
    SCALE_GROUP_SIZES,
    get_packing_factor,
    get_swizzled_shape,
    unswizzle_scales,
)
from isonorm.core.int_math import cdiv
from isonorm.core.torch_private import pytree
from isonorm.core.validation import check_dtype, check_tensor, is_broadcastable

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(slots=True, eq=False)
class Quantized:
    """A quantized tensor, `data * scale / global_scale`, in the dtypes and layouts of `torch._scaled_mm`.

    Construct one to wrap a checkpoint's weight, or preallocated buffers for `out`. The tensors are validated on use.

    Attributes:
        data: FP8, INT8 or FP4 values. FP4 packs two per byte, the first in the low nibble.
        scale: Broadcasts against `data`, or has one column per group, or one element per 128 x 128 block.
        global_scale: NVFP4's divisor, a one-element float32 tensor; otherwise None.
        swizzled: Whether `scale` is in the 128 x 4 layout.
        source_dtype: The dtype before quantization, which `linear` returns by default.
    """

    data: Tensor
    scale: Tensor
    global_scale: Tensor | None = None
    _: KW_ONLY
    swizzled: bool = False
    source_dtype: torch.dtype = torch.bfloat16

    @property
    def shape(self) -> torch.Size:
        """The dequantized shape. For FP4, its last dimension is twice that of `data`."""
        return torch.Size(get_unpacked_shape(self.data))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the values as a tensor of `self.shape`, computed in float32 and rounded to `dtype`.

        Quantization can round a finite input up past the largest value of `dtype`, so finite data and scales
        saturate there. NaN and infinity in `data` or `scale` propagate.

        Args:
            dtype: float32, bfloat16 or float16.

        Raises:
            TypeError: `dtype` or the dtype of an attribute is unsupported.
            ValueError: The shapes or devices of `data`, `scale` and `global_scale` are inconsistent.
        """
        max_value = torch.finfo(check_dtype("dtype", dtype)).max
        block = check_quantized_tensors("", self.data, self.scale, self.global_scale, self.swizzled)
        shape = self.shape
        group_count, scale = cdiv(shape[-1], block.columns), self.scale
        if self.swizzled:
            scale = unswizzle_scales(scale.view(torch.uint8), math.prod(shape[:-1]), group_count).view(scale.dtype)
            scale = scale.reshape(*shape[:-1], group_count)
        scale = scale.float()
        if block.rows > 1:
            scale = scale.repeat_interleave(block.rows, -2)[..., : shape[-2], :]
        if scale.numel() == 1:
            scale = scale.reshape(())
        values = _decode_to_float32(self.data)
        if padding := group_count * block.columns - shape[-1]:
            values = F.pad(values, (0, padding))
        values, scale = values.unflatten(-1, (group_count, block.columns)), scale.unsqueeze(-1)
        saturates = scale.isfinite()
        if self.data.dtype == E5M2:  # the only format that can encode infinity
            saturates = saturates & values.isfinite()
        values.mul_(scale)
        if self.global_scale is not None:
            global_scale = self.global_scale.reshape(())
            values.div_(global_scale)
            saturates = saturates & (global_scale != 0)
        # Dividing by False restores the signed infinities that the clamp must not remove.
        return values.clamp_(-max_value, max_value).div_(saturates).flatten(-2)[..., : shape[-1]].to(dtype)

    def to(self, device: torch.device | str | int) -> "Quantized":
        """Return the same data and scales on `device`.

        Raises:
            TypeError: `device` is not a device. To convert to a dtype, use `dequantize`.
        """
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a torch.device, a string or an index, got {type(device).__name__}")
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        data, scale = self.data.view(torch.uint8).to(device).view(self.data.dtype), self.scale.to(device)
        return Quantized(data, scale, global_scale, swizzled=self.swizzled, source_dtype=self.source_dtype)


torch.serialization.add_safe_globals([Quantized])  # allows `torch.load(weights_only=True)`

_TENSOR_FIELDS = ("data", "scale", "global_scale")


def _flatten(quantized: Quantized) -> tuple[list[Any], tuple[bool, torch.dtype]]:
    return [getattr(quantized, name) for name in _TENSOR_FIELDS], (quantized.swizzled, quantized.source_dtype)


def _flatten_with_keys(quantized: Quantized) -> tuple[list[tuple[Any, Any]], tuple[bool, torch.dtype]]:
    tensors, context = _flatten(quantized)
    return [(pytree.GetAttrKey(name), tensor) for name, tensor in zip(_TENSOR_FIELDS, tensors, strict=True)], context


def _unflatten(tensors: Iterable[Any], context: tuple[bool, torch.dtype]) -> Quantized:
    swizzled, source_dtype = context
    return Quantized(*tensors, swizzled=swizzled, source_dtype=source_dtype)


def _serialize_context(context: tuple[bool, torch.dtype]) -> list[Any]:
    swizzled, source_dtype = context
    return [swizzled, str(source_dtype).removeprefix("torch.")]


def _deserialize_context(serialized: list[Any]) -> tuple[bool, torch.dtype]:
    swizzled, dtype_name = serialized
    return swizzled, getattr(torch, dtype_name)


if pytree is None:
    torch.export.register_dataclass(Quantized, serialized_type_name="isonorm.Quantized")
else:
    pytree.register_pytree_node(
        Quantized,
        _flatten,
        _unflatten,
        flatten_with_keys_fn=_flatten_with_keys,
        serialized_type_name="isonorm.Quantized",
        to_dumpable_context=_serialize_context,
        from_dumpable_context=_deserialize_context,
    )


class ScaleBlockShape(NamedTuple):
    """The rows and columns of data that one element of `scale` covers, before broadcasting."""

    rows: int
    columns: int


def get_unpacked_shape(data: Tensor) -> tuple[int, ...]:
    return (*data.shape[:-1], data.shape[-1] * get_packing_factor(data.dtype))


def get_block_scale_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the scale shape for 128 x 128 blocks, of which the last in each dimension may be partial.

    Returns None for a vector, and for a stack in which a block would span two matrices.
    """
    if len(shape) < 2 or (len(shape) > 2 and shape[-2] % SCALE_BLOCK_SIZE):
        return None
    return (*shape[:-2], cdiv(shape[-2], SCALE_BLOCK_SIZE), cdiv(shape[-1], SCALE_BLOCK_SIZE))


def check_quantized_tensors(
    prefix: str, data: Any, scale: Any, global_scale: Any, swizzled: bool, x: Any = None
) -> ScaleBlockShape:
    """Validate the tensors of a `Quantized`, and return the block of data that each scale covers.

    `prefix` precedes the attribute names in error messages. If `x` is given, the tensors must be on its device.
    """
    check_tensor(f"{prefix}data", data, FORMATS, x)
    scale_dtypes = SCALE_GROUP_SIZES if swizzled else (torch.float32, *SCALE_GROUP_SIZES)
    check_tensor(f"{prefix}scale", scale, scale_dtypes, data, f"{prefix}data")
    if data.ndim == 0 or data.shape[-1] == 0:
        raise ValueError(f"{prefix}data must have at least one column, got shape {tuple(data.shape)}")
    if global_scale is not None:
        check_tensor(f"{prefix}global_scale", global_scale, (torch.float32,), data, f"{prefix}data")
        if global_scale.numel() != 1:
            raise ValueError(f"{prefix}global_scale must have one element, got shape {tuple(global_scale.shape)}")

    shape = *leading_shape, width = get_unpacked_shape(data)
    if group_size := SCALE_GROUP_SIZES.get(scale.dtype):
        if width % group_size:
            raise ValueError(
                f"{prefix}data must have a multiple of {group_size} values per row for {scale.dtype} scales, "
                f"got {width}"
            )
        group_count = width // group_size
        expected = (
            get_swizzled_shape(math.prod(leading_shape), group_count) if swizzled else (*leading_shape, group_count)
        )
        if not (
            scale.numel() == math.prod(expected) and scale.is_contiguous() if swizzled else scale.shape == expected
        ):
            requirement = f"be contiguous with shape {expected}" if swizzled else f"have shape {expected}"
            raise ValueError(
                f"{prefix}scale must {requirement} for swizzled={swizzled}, "
                f"got shape {tuple(scale.shape)} and strides {scale.stride()}"
            )
        return ScaleBlockShape(1, group_size)
    if scale.numel() == 1:
        return ScaleBlockShape(1, width)
    # With one row, the scales of partial blocks can also fit equal groups of a size that no scheme has. Blocks win.
    if len(shape) == 2 and width % SCALE_BLOCK_SIZE and scale.shape == get_block_scale_shape(shape):
        return ScaleBlockShape(SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE)
    # Group scales never broadcast: a checkpoint's per-row scales of shape [N] or [1, N] could be mistaken for them.
    is_per_row = scale.shape[:-1] == tuple(leading_shape) and scale.shape[-1] and width % scale.shape[-1] == 0
    if is_per_row or is_broadcastable(scale.shape, shape):
        return ScaleBlockShape(1, width // scale.shape[-1])
    if scale.shape == get_block_scale_shape(shape):
        return ScaleBlockShape(SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE)
    raise ValueError(
        f"{prefix}scale must have shape {(*leading_shape, 1)}, broadcast to {shape}, "
        f"or have one element per group or block, got {tuple(scale.shape)}"
    )


def _decode_to_float32(data: Tensor) -> Tensor:
    """Convert `data` to a new float32 tensor, which the caller may modify."""
    if data.dtype != E2M1:
        return data.float()
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=data.device)
    values = torch.cat([magnitudes, -magnitudes])
    pair_table = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    indices = torch.ops.isonorm.fp4_bytes(data)
    return F.embedding(indices, pair_table).flatten(-2)


def _get_fp4_bytes(data: Tensor) -> Tensor:
    """Return the bytes of packed FP4 `data` as a new, contiguous int32 tensor."""
    return data.view(torch.uint8).to(torch.int32, memory_format=torch.contiguous_format)


# Inductor cannot generate a load from an FP4 buffer, even through a uint8 view. It does not look inside an operator.
torch.library.define("isonorm::fp4_bytes", "(Tensor data) -> Tensor")
torch.library.impl("isonorm::fp4_bytes", "default", _get_fp4_bytes)
torch.library.register_fake("isonorm::fp4_bytes", _get_fp4_bytes)
