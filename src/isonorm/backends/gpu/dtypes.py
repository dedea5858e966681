"""Triton's types for PyTorch's dtypes."""

import torch
import triton.language as tl

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
TRITON_ELEMENT_TYPES = TRITON_DTYPES | {torch.int32: "i32", torch.int64: "i64"}
