"""The attention benchmark's inputs, which are views of one random buffer."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm.bench.attention.cases import KV_HEAD_COUNT, PAGE_SIZE, QUERY_HEAD_COUNT, AttentionCase
from isonorm.core.formats import E4M3
from isonorm.core.int_math import cdiv, round_up

K_SCALE, V_SCALE = 0.5, 2.0  # powers of two, so that the reference dequantizes exactly
ALIGNMENT = 256  # of each view, in elements
MAX_VIEWS_PER_SET = 4


class InputPool:
    """A buffer of normal random values that is allocated once, and that every case divides into views."""

    def __init__(self, element_count: int, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self.buffer = torch.randn(element_count, dtype=dtype, device=device, generator=generator)
        self.offset = 0

    def reset(self) -> None:
        self.offset = 0

    def take_view(self, *shape: int) -> Tensor:
        """Return a contiguous view that overlaps no other view taken since `reset`."""
        count = math.prod(shape)
        view = self.buffer[self.offset : self.offset + count].view(shape)
        self.offset += round_up(count, ALIGNMENT)
        return view


def count_pool_elements(case: AttentionCase, set_count: int) -> int:
    return set_count * (case.count_input_elements() + MAX_VIEWS_PER_SET * ALIGNMENT)


class LogprobInputs(NamedTuple):
    logits: Tensor
    token_ids: Tensor


class PackedInputs(NamedTuple):
    """The inputs of a training step. All but `cu_seqlens` are `[tokens, heads, head_dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    dy: Tensor
    cu_seqlens: Tensor


class PagedInputs(NamedTuple):
    """Packed queries, and a `[pages, PAGE_SIZE, KV_HEAD_COUNT, head_dim]` KV cache. Index tensors are int32."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor

    def gather_keys_and_values(self, sequences: slice, length: int) -> tuple[Tensor, Tensor]:
        """Return dense, dequantized `[batch, length, KV_HEAD_COUNT, head_dim]` copies of k and v."""
        pages = self.block_table[sequences, : cdiv(length, PAGE_SIZE)]

        def gather(cache: Tensor, scale: float) -> Tensor:
            if cache.dtype == E4M3:
                slots = cache.view(torch.uint8)[pages].view(E4M3).to(self.q.dtype).mul_(scale)
            else:
                slots = cache[pages]
            return slots.flatten(1, 2)[:, :length].contiguous()

        return gather(self.k, K_SCALE), gather(self.v, V_SCALE)


def make_inputs(case: AttentionCase, pool: InputPool, seed: int) -> LogprobInputs | PackedInputs | PagedInputs:
    device, generator = pool.buffer.device, torch.Generator().manual_seed(seed)
    if case.name == "logprobs":
        token_ids = torch.randint(case.length, (case.batch_size,), generator=generator)
        return LogprobInputs(pool.take_view(case.batch_size, case.length), token_ids.to(device))

    make_indices = partial(torch.tensor, dtype=torch.int32, device=device)
    query_lengths, key_lengths = case.get_query_lengths(), case.get_key_lengths()
    cu_seqlens_q = make_indices([0, *itertools.accumulate(query_lengths)])
    q = pool.take_view(sum(query_lengths), QUERY_HEAD_COUNT, case.head_dim)
    if case.name == "backward":
        k, v = (pool.take_view(len(q), KV_HEAD_COUNT, case.head_dim) for _ in range(2))
        return PackedInputs(q, k, v, pool.take_view(*q.shape), cu_seqlens_q)

    page_counts = [cdiv(length, PAGE_SIZE) for length in key_lengths]
    pages = torch.randperm(sum(page_counts), generator=generator, dtype=torch.int32)
    block_table = torch.nn.utils.rnn.pad_sequence(list(pages.split(page_counts)), batch_first=True)
    k, v = (pool.take_view(len(pages), PAGE_SIZE, KV_HEAD_COUNT, case.head_dim) for _ in range(2))
    if case.is_fp8:  # FlashAttention 3 also needs q in FP8, so q gets values that FP8 represents exactly
        q, k, v = q.to(E4M3).to(q.dtype), k.to(E4M3), v.to(E4M3)
    return PagedInputs(q, k, v, cu_seqlens_q, make_indices(key_lengths), block_table.to(device))
