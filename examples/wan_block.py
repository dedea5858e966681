"""A small block of diffusers' Wan: unpatched, fused, and with fused FP8 quantization. Needs the diffusers extra."""

import torch
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

import isonorm

with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
    block = WanTransformerBlock(dim=96, ffn_dim=200, num_heads=4, cross_attn_norm=True)
    rotary_tables = WanRotaryPosEmbed(attention_head_dim=24, patch_size=(1, 2, 2), max_seq_len=8)(
        torch.empty(1, 4, 3, 8, 8)
    )
    video, text, modulation = torch.randn(1, 3 * 4 * 4, 96), torch.randn(1, 16, 96), torch.randn(1, 6, 96) / 4
    expected = block(video, text, modulation, rotary_tables)

    for fp8 in (False, True):
        report = isonorm.patch(block, only_norms=True, fp8=fp8)
        error = float(torch.dist(block(video, text, modulation, rotary_tables), expected) / expected.norm())
        print(f"{report}\nWith fp8={fp8}, the relative error against the unpatched block is {error:.1e}\n")
        report.undo()
