"""transformers' continuous batching: `generate_batch`, and the manager behind it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm.models import configs
from isonorm.models.forward import Block
from isonorm.models.overrides import GUARD_ATTRIBUTE
from isonorm.models.packing import Packing, flatten_rows, get_score_options
from isonorm.ops.attention.op import varlen_attention
from isonorm.ops.sampling.op import token_logprobs

# A multiple of every back end's segment length. Shifting a sequence's keys by it changes no bit of attention.
SEGMENT_PERIOD = 2048
_ACCEPTED_IMPLEMENTATION = "paged|eager"  # the manager neither refuses nor replaces it


class PagedBatch(Packing):
    """One step's requests in one row. The paged cache gathers their keys into one packed row too."""

    def __init__(self, cache: Any, position_ids: Tensor) -> None:
        self.allocators, self.positions = cache.layer_to_allocator, position_ids[0]
        self.block_tables: dict[int, tuple[Tensor, Tensor]] = {}  # by window, for all its layers

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, key_ranges: Tensor | None, kwargs: dict[str, Any]
    ) -> Tensor:
        window = kwargs.get("sliding_window")
        cu_seqlens_q, cu_seqlens_k = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
        if (cache_window := getattr(self.allocators[module.layer_idx], "sliding_window", None)) != window:
            raise NotImplementedError(
                f"sliding_window must equal the paged cache's window of {cache_window}, got {window}; use generate"
            )
        q, k, v = flatten_rows(q, k, v)
        options: dict[str, Any] = get_score_options(kwargs) | {"causal": True, "window": window}
        if window is None:
            return varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)[None]
        if window not in self.block_tables:
            max_key_count = min(window - 1 + q.shape[0], k.shape[0])
            self.block_tables[window] = self._build_block_table(cu_seqlens_q, cu_seqlens_k, max_key_count)
        options["block_table"], options["seqused_k"] = self.block_tables[window]
        return varlen_attention(q, k[:, None], v[:, None], cu_seqlens_q, **options)[None]

    def _build_block_table(
        self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_key_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return a table of one-token pages and the key counts, which include the keys that the cache has dropped.

        Attention counts its blocks from a sequence's first key. No query sees a dropped key, so any page serves.
        """
        key_counts = cu_seqlens_k[1:] - cu_seqlens_k[:-1]
        lengths = self.positions[(cu_seqlens_q[1:] - 1).clamp(min=0)] + 1
        dropped_counts = (lengths - key_counts) % SEGMENT_PERIOD
        key_index = torch.arange(max_key_count + SEGMENT_PERIOD, dtype=key_counts.dtype, device=key_counts.device)
        return ((cu_seqlens_k[:-1] - dropped_counts)[:, None] + key_index).clamp(min=0), key_counts + dropped_counts


class InitContinuousBatching(Block):
    """Creates the manager with isonorm's attention, which is not in the manager's list of implementations."""

    method_name = "init_continuous_batching"

    def apply(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        guard = vars(model)[GUARD_ATTRIBUTE]
        guard.check()
        if not configs.has_isonorm_attention(model):
            return type(model).init_continuous_batching(model, *args, **kwargs)
        if guard.padding_policy is not None:  # raise here, since the manager's thread only logs its errors
            guard.padding_policy.check_packing_support(model)
        implementation = configs.get_implementation(model.config)
        configs.set_implementation(model.config, _ACCEPTED_IMPLEMENTATION)
        try:
            manager = type(model).init_continuous_batching(model, *args, **kwargs)
        finally:
            configs.set_implementation(model.config, implementation)
        if "_get_batch_processor" not in vars(manager):  # a persistent manager is returned again
            manager._get_batch_processor = functools.partial(_get_batch_processor, manager._get_batch_processor)
        return manager


def _get_batch_processor(get_processor: Callable[[], Any]) -> Any:
    processor = get_processor()
    runner = processor.model_runner
    if runner.return_logprobs:
        runner._sample = functools.partial(_sample_with_logprobs, runner)
    return processor


def _sample_with_logprobs(runner: Any, scores: Tensor, output_ids: Tensor) -> None:
    """Replace the runner's log-probabilities, which come from PyTorch's softmax, with those of `token_logprobs`."""
    type(runner)._sample(runner, scores, output_ids)
    token_ids, logprob_bits = output_ids[:2, : scores.shape[1]]
    logprob_bits.copy_(token_logprobs(scores[0], token_ids).view(torch.int32))
