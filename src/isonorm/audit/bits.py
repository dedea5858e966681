"""Bitwise comparison of results, with all NaNs equal."""

from typing import Any

import torch
from torch import Tensor

from isonorm import Quantized


def flatten_tensors(results: Any) -> list[Tensor]:
    """Return the tensors in a result or in a nested tuple of results, including the fields of a `Quantized`."""
    if isinstance(results, Quantized):
        results = (results.data, results.scale, results.global_scale)
    if isinstance(results, tuple):
        return [tensor for result in results if result is not None for tensor in flatten_tensors(result)]
    return [results]


def to_canonical_bits(tensor: Tensor) -> Tensor:
    """Return the bit patterns as integers, with every NaN replaced by one value."""
    if tensor.itemsize == 1:  # isonorm writes a single NaN encoding in each one-byte format
        return _view_as_integers(tensor)
    return _view_as_integers(tensor).masked_fill(tensor.isnan(), -1)


def _view_as_integers(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def count_differing_rows(first: Tensor, second: Tensor) -> int:
    """Return the number of rows that are not bitwise identical."""
    if torch.equal(_view_as_integers(first), _view_as_integers(second).to(first.device)):
        return 0
    return int((to_canonical_bits(first) != to_canonical_bits(second).to(first.device)).any(-1).sum())


def get_ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spacing of `dtype` at each of `values`."""
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.smallest_normal).log2().floor().exp2()


def compute_ulp_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return each row's maximum distance in ulps. For 16-bit dtypes, an ulp is at least 2⁻¹⁶."""
    first_values, second_values = first.float(), second.to(first.device).float()
    ulp = get_ulp(torch.maximum(first_values.abs(), second_values.abs()), first.dtype).clamp(
        min=2.0**-16 if first.itemsize == 2 else 0
    )
    distance = ((first_values - second_values).abs() / ulp).nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill(
        (first_values == second_values) | (first_values.isnan() & second_values.isnan()), 0
    ).amax(-1)
