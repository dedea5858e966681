"""Rotary tables that are bitwise identical to the values that a transformers model computes in each forward pass."""

from typing import Any

import torch
from torch import Tensor

from isonorm.integrations.checks import UnsupportedServerError

_SUPPORTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def compute_rotary_tables(
    rope_parameters: dict[str, Any],
    head_dim: int,
    max_position_embeddings: int,
    position_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return cos and sin, each `[position_count, head_dim / 2]` in `dtype` on `device`.

    An engine's own tables do not qualify: it keeps them in float32, and orders the scaling operations differently.
    The first three arguments are those of the model's configuration.

    Raises:
        UnsupportedServerError: The frequencies depend on the batch, or the rotation is partial or multimodal.
    """
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    is_whole_head = rope_parameters.get("partial_rotary_factor", 1) == 1 and "mrope_section" not in rope_parameters
    if rope_parameters["rope_type"] not in _SUPPORTED_ROPE_TYPES or not is_whole_head:
        raise UnsupportedServerError(
            f"rope_parameters must rotate whole heads with a rope_type in {_SUPPORTED_ROPE_TYPES}, "
            f"got {rope_parameters}",
            "Change the model's configuration",
        )
    config = LlamaConfig(
        head_dim=head_dim, max_position_embeddings=max_position_embeddings, rope_parameters=dict(rope_parameters)
    )
    with torch.device("cpu"):  # transformers computes the frequencies on the CPU, and the angles on the device
        rotary_embedding = LlamaRotaryEmbedding(config)
    positions = torch.arange(position_count, device=device)[None]
    cos, sin = rotary_embedding.to(device)(torch.empty(0, dtype=dtype, device=device), positions)
    return cos[0, :, : head_dim // 2].contiguous(), sin[0, :, : head_dim // 2].contiguous()
