"""Running one request whole and in chunks, and finding where the two diverge."""

import collections
import contextlib
import functools
import inspect
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm.audit.bits import to_canonical_bits


@dataclass
class Completion:
    text: str
    prefill_ms: float
    ms_per_token: float | None  # None if the first token ended the completion


@dataclass
class Comparison:
    logits: int  # at all of the prompt's positions
    differing_logits: int
    first_difference: str | None
    whole: Completion
    chunked: Completion


class Trace(NamedTuple):
    logits: Tensor
    checksums: dict[str, Tensor]  # of each module's inputs and outputs, in the order of their first calls


def compare_prefills(
    model: Any, processor: Any, request: dict[str, Any], chunk_size: int, max_new_tokens: int
) -> Comparison:
    # Tracing comes first, and so warms up the timed calls.
    whole, chunked = record_trace(model, request, None), record_trace(model, request, chunk_size)
    differing = int((to_canonical_bits(whole.logits) != to_canonical_bits(chunked.logits)).sum())
    locations = (key for key, checksum in whole.checksums.items() if checksum != chunked.checksums.get(key))
    completions = (_time_completion(model, processor, request, size, max_new_tokens) for size in (None, chunk_size))
    return Comparison(whole.logits.numel(), differing, next(locations, None), *completions)


def record_trace(model: Any, request: dict[str, Any], chunk_size: int | None) -> Trace:
    logits: list[Tensor] = []
    checksums: dict[str, Any] = collections.defaultdict(int)

    def record_checksums(name: str, _: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for side, values in (("input", inputs), ("output", output if isinstance(output, tuple) else (output,))):
            for tensor in values:
                if isinstance(tensor, Tensor) and tensor.is_floating_point():
                    checksums[f"the {side} of {name}"] += _compute_checksum(tensor)

    every_position = {"logits_to_keep": 0} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_hook(lambda _, __, output: logits.append(output.logits)))
        for name, module in model.named_modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(functools.partial(record_checksums, name)))
        _generate(model, request | every_position, chunk_size, 1)
    return Trace(torch.cat(logits, 1), dict(checksums))


def _compute_checksum(tensor: Tensor) -> Tensor:
    """Sum over elements, so that the chunks' checksums add up to the whole's. Cubing keeps errors from cancelling."""
    mixed = to_canonical_bits(tensor).long() * 0x2545F4914F6CDD1D + 1
    return (mixed * mixed * mixed).sum()


class _TimestampStreamer:
    """Records when `generate` passes it the prompt, and then each token after its copy to the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(1e3 * time.perf_counter())

    def end(self) -> None:
        pass


def _time_completion(
    model: Any, processor: Any, request: dict[str, Any], chunk_size: int | None, max_new_tokens: int
) -> Completion:
    streamer, start = _TimestampStreamer(), 1e3 * time.perf_counter()
    sequence = _generate(model, request | {"streamer": streamer}, chunk_size, max_new_tokens)[
        0, request["input_ids"].shape[1] :
    ]
    _, first_time, *later_times = streamer.times
    per_token = (later_times[-1] - first_time) / len(later_times) if later_times else None
    return Completion(processor.decode(sequence, skip_special_tokens=True), first_time - start, per_token)


def _generate(model: Any, request: dict[str, Any], chunk_size: int | None, max_new_tokens: int) -> Tensor:
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True, "return_dict_in_generate": False}
    return model.generate(
        **request, **greedy, max_new_tokens=max_new_tokens, prefill_chunk_size=chunk_size, disable_compile=True
    )
