"""The GPU's bandwidth bound: a plain Triton copy, launched like isonorm's kernels."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _copy_kernel(
    source: tl.tensor, destination: tl.tensor, count: tl.tensor, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Copy `count` elements. The grid is 1-D, and each program copies `BLOCK_SIZE` consecutive elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    tl.store(destination + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def launch_copy(destination: torch.Tensor, source: torch.Tensor, block_size: int) -> None:
    use_pdl = torch.version.hip is None and torch.cuda.get_device_capability(source.device) >= (9, 0)
    options = {"launch_pdl": True} if use_pdl else {}
    _copy_kernel[(triton.cdiv(source.numel(), block_size),)](
        source, destination, source.numel(), block_size, use_pdl, **options
    )
