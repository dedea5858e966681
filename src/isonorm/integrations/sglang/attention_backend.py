"""SGLang's attention backend: `varlen_attention` on the KV pool, read in place as pages of one token."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor

import isonorm
from isonorm.core.int_math import next_power_of_2
from isonorm.integrations.checks import UnsupportedServerError

_MIN_TABLE_WIDTH = 256


class AttentionMetadata(NamedTuple):
    """The int32 index arguments of `varlen_attention`, which all layers of a forward pass share."""

    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor


class IsonormAttentionBackend(AttentionBackend):
    """No method synchronizes with the device: the width of the block table comes from the host's `seq_lens_cpu`."""

    requires_eager_metadata = True  # that width must be computed before each replay, not captured
    forward_metadata: AttentionMetadata
    _graph_buffers: AttentionMetadata

    def __init__(self, model_runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool = model_runner.token_to_kv_pool
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.runner_ids = model_runner.runner_ids
        self._check_pool(model_runner.model_config.dtype)

    @property
    def max_sequence_length(self) -> int:
        return self.req_to_token_pool.req_to_token.shape[1]

    def get_kv_caches(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Return the key and value caches of a `RadixAttention`, each `[slots, kv_heads, head_dim]`."""
        return self.kv_layers.read(layer.layer_id).kv()

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Allocate the metadata of an eager forward pass."""
        seq_lens = forward_batch.seq_lens
        if forward_batch.forward_mode.is_decode_or_idle():
            cu_seqlens_q = torch.arange(len(seq_lens) + 1, dtype=torch.int32, device=seq_lens.device)
        else:
            cu_seqlens_q = F.pad(forward_batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        self.forward_metadata = AttentionMetadata(cu_seqlens_q, seq_lens.int(), self._gather_block_table(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Allocate the buffers that every decode graph reads, for batches of up to `max_bs` requests."""
        req_to_token = self.req_to_token_pool.req_to_token
        self._graph_buffers = AttentionMetadata(
            cu_seqlens_q=torch.arange(max_bs + 1, dtype=torch.int32, device=req_to_token.device),
            seqused_k=torch.ones(max_bs, dtype=torch.int32, device=req_to_token.device),
            block_table=req_to_token.new_zeros(max_bs, self.max_sequence_length),
        )

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Update those buffers in place, before the capture or a replay of a decode graph."""
        batch_size, buffers = forward_batch.batch_size, self._graph_buffers
        block_table = self._gather_block_table(forward_batch)
        buffers.block_table[:batch_size, : block_table.shape[1]].copy_(block_table)
        buffers.seqused_k[:batch_size].copy_(forward_batch.seq_lens)
        self.forward_metadata = AttentionMetadata(
            buffers.cu_seqlens_q[: batch_size + 1], buffers.seqused_k[:batch_size], buffers.block_table[:batch_size]
        )

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        """Return `[tokens, heads * head_dim]`. With `save_kv_cache`, k and v are first written to `out_cache_loc`."""
        k_cache, v_cache = self.get_kv_caches(layer)
        if save_kv_cache:
            isonorm.write_kv_cache(k, v, k_cache, v_cache, forward_batch.out_cache_loc)
        metadata = self.forward_metadata
        return isonorm.varlen_attention(
            q.view(-1, layer.tp_q_head_num, layer.qk_head_dim),
            k_cache.unsqueeze(1),
            v_cache.unsqueeze(1),
            metadata.cu_seqlens_q,
            seqused_k=metadata.seqused_k,
            block_table=metadata.block_table,
            causal=True,
            window=get_window(layer),
            scale=layer.scaling,
        ).flatten(1)

    forward_decode = forward_extend

    def _gather_block_table(self, forward_batch: Any) -> Tensor:
        """Return the requests' rows of `req_to_token`. The width is a power of 2, so that few call shapes occur."""
        lengths = forward_batch.seq_lens_cpu
        max_length = self.max_sequence_length if lengths is None or not len(lengths) else int(lengths.max())
        width = max(next_power_of_2(max_length), _MIN_TABLE_WIDTH)
        return self.req_to_token_pool.req_to_token[:, :width].index_select(0, forward_batch.req_pool_indices)

    def _check_pool(self, model_dtype: torch.dtype) -> None:
        pool = self.token_to_kv_pool
        if type(pool) is not MHATokenToKVPool or self.runner_ids.is_translating or pool.get_key_buffer(0).ndim != 3:
            raise UnsupportedServerError(
                f"the KV pool must be an MHATokenToKVPool of [slots, kv_heads, head_dim], got {type(pool).__name__}",
                "Remove the options and environment variables that select a KV cache layout",
            )
        if pool.dtype != model_dtype:
            raise UnsupportedServerError(
                f"the KV cache must have the model's dtype, {model_dtype}, got {pool.dtype}",
                "Make --kv-cache-dtype equal to --dtype",
            )


def get_window(layer: Any) -> int | None:
    """Return the `window` of a `RadixAttention`, whose `sliding_window_size` excludes the query's own key."""
    return layer.sliding_window_size + 1 if layer.sliding_window_size >= 0 else None
