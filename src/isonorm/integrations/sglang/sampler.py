"""SGLang's sampler and log-probabilities, on `isonorm.log_softmax`."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler as sampler_module
from torch import Tensor
from torch.overrides import TorchFunctionMode

import isonorm
from isonorm.integrations import sampling


class IsonormSampler(sampler_module.Sampler):
    """A row's token and log-probabilities depend only on its logits, sampling parameters, seed and position."""

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int]],
        positions: Tensor,
    ) -> Tensor:
        logits, is_all_greedy = logits_output.next_token_logits, sampling_info.facts.all_greedy
        token_ids, weights = logits.argmax(-1), None
        if return_logprob or not is_all_greedy:  # SGLang gives a greedy row a temperature of 1 and a top_k of 1
            logprobs = isonorm.log_softmax(logits, temperature=sampling_info.temperatures)
        if not is_all_greedy:
            weights = _compute_truncated_weights(logprobs, sampling_info)
            sampled_ids = sampling.sample_tokens(weights, _compute_uniforms(sampling_info.sampling_seeds, positions))
            token_ids = torch.where(sampling_info.top_ks <= 1, token_ids, sampled_ids)
        if return_logprob:
            if sampler_module.SGLANG_RETURN_ORIGINAL_LOGPROB:
                logprobs = isonorm.log_softmax(logits)
            self.output_logprob_processor.compute_logprobs(
                logprobs, top_logprobs_nums, token_ids_logprobs, token_ids
            ).write_output_to(logits_output)
        if sampling_info.sampling_mask_batch_indices is not None:
            logits_output.sampling_mask_output = self._make_sampling_mask(token_ids, weights, sampling_info)
        return token_ids

    def _make_sampling_mask(self, token_ids: Tensor, weights: Tensor | None, sampling_info: Any) -> Any:
        """Return the output for requests with `return_sampling_mask`. `weights` is None if every row is greedy."""
        rows = sampling_info.sampling_mask_batch_indices
        logprob_rows = sampling_info.sampling_support_logprobs_capture_indices
        if weights is None:
            return self._build_greedy_sampling_mask_output(rows, token_ids, logprob_rows)
        capture = sampler_module._SamplingMaskCapture(
            weights=weights[rows].float(), token_ids=None, selected_weight=None, batch_rows=rows
        )
        return self._build_sampling_mask_output(token_ids, capture, logprob_rows)


class _InvariantLogprobMode(TorchFunctionMode):
    """Replaces `log_softmax` and `topk`, which SGLang's log-probability code calls inline, over the last dimension."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.log_softmax:
            return isonorm.log_softmax(args[0])
        if func is Tensor.topk:
            return torch.return_types.topk(sampling.select_top_k(args[0], args[1]))
        return func(*args, **(kwargs or {}))


def call_with_invariant_logprobs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _InvariantLogprobMode():
        return original(*args, **kwargs)


def _compute_truncated_weights(logprobs: Tensor, sampling_info: Any) -> Tensor:
    weights = sampling.compute_weights(logprobs)
    if not sampling_info.facts.truncates:
        return weights
    return sampling.truncate_weights(weights, sampling_info.top_ks, sampling_info.top_ps, sampling_info.min_ps)


def _compute_uniforms(seeds: Tensor | None, positions: Tensor) -> Tensor:
    """`seeds` is None if no request of the batch has a seed. Otherwise SGLang gives the others a random one."""
    if seeds is None:
        return torch.rand(positions.shape, dtype=torch.float64, device=positions.device)
    return sampling.compute_uniforms(seeds, positions)
