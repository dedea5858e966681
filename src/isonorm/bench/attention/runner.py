"""Validation and timing of the attention benchmark's cases."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isonorm.bench import runner, timing
from isonorm.bench.attention.cases import AttentionCase
from isonorm.bench.attention.implementations import BindFn, bind_isonorm, bind_reference
from isonorm.bench.attention.inputs import InputPool, count_pool_elements, make_inputs

TOLERANCE, LOGPROB_TOLERANCE = 0.02, 1e-4
FP8_BASELINE_TOLERANCE = 0.15  # FlashAttention 3 rounds the softmax probabilities to FP8
NOMINAL_FLOPS_PER_SECOND, MIN_CALL_SECONDS = 6e14, 2e-5  # only set how many calls a graph holds
ROUNDS, LONG_CASE_ROUNDS = 5, 3
CPU_MEMORY_BYTES = 8 * 2**30
MEMORY_PER_INPUT_BYTE = 12  # bounds the pool, SDPA's dense copies, the outputs, and float32 copies for validation
COMPILE_THREADS = 8


@dataclass
class AttentionResult(runner.Result):
    """`wall_seconds` is the time spent on the case. `skipped` is the reason why it did not run, or is empty."""

    flops: int = 0
    wall_seconds: float = 0.0
    skipped: str = ""


def measure_cases(
    cases: list[AttentionCase],
    implementations: dict[str, BindFn],
    device: torch.device,
    progress: Callable[[list[AttentionCase]], Iterable[AttentionCase]] = iter,
) -> Iterator[AttentionResult]:
    """Yield one result per case. The cases have one dtype. A failure is recorded, and does not end the run."""
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else CPU_MEMORY_BYTES
    pool_sizes = {case: count_pool_elements(case, _count_input_sets(case, device)) for case in cases}
    required_bytes = {case: MEMORY_PER_INPUT_BYTE * size * case.dtype.itemsize for case, size in pool_sizes.items()}
    runnable_cases = [case for case in cases if required_bytes[case] <= free_bytes]
    pool = InputPool(max((pool_sizes[case] for case in runnable_cases), default=0), cases[0].dtype, device)
    if device.type == "cuda":
        _precompile_kernels(runnable_cases, pool)

    for case in progress(cases):
        dtype_name, start = str(case.dtype).removeprefix("torch."), time.perf_counter()
        result = AttentionResult(case.name, case.shape, dtype_name, case.count_bytes_moved(), flops=case.count_flops())
        if case in runnable_cases:
            try:
                _measure_case(case, implementations, pool, result)
                if device.type == "cuda":
                    torch.cuda.empty_cache()  # releases the graphs' private memory pools
            except Exception as error:
                result.failures.setdefault("isonorm", f"the case did not finish: {runner.format_error(error)}")
        else:
            result.skipped = f"requires {required_bytes[case] / 2**30:.0f} GiB, of {free_bytes / 2**30:.0f} GiB free"
        result.wall_seconds = time.perf_counter() - start
        yield result


def _count_input_sets(case: AttentionCase, device: torch.device) -> int:
    """Rotate inputs through the cache as the other benchmarks do, except that one set suffices for a long call."""
    is_long = device.type == "cpu" or _estimate_seconds(case) > timing.ROUND_SECONDS / 10
    return 1 if is_long else runner.count_buffer_sets(case.count_bytes_moved(), device)


def _estimate_seconds(case: AttentionCase) -> float:
    memory_seconds = case.count_bytes_moved() / runner.NOMINAL_BYTES_PER_SECOND
    return max(memory_seconds, case.count_flops() / NOMINAL_FLOPS_PER_SECOND, MIN_CALL_SECONDS)


def _precompile_kernels(cases: list[AttentionCase], pool: InputPool) -> None:
    """Run one case of each operation and head dimension concurrently, so that their kernels compile in parallel."""
    calls = []
    for case in {(case.name, case.head_dim): case for case in reversed(cases)}.values():
        pool.reset()  # no call writes its inputs, so the cases can share memory
        calls.append(bind_isonorm(case, make_inputs(case, pool, 0)))

    def run_call(call: Callable[[], Any]) -> None:
        # An error recurs when the case is measured, and is reported there. Autograd's one thread per device would
        # compile the backward kernels serially.
        with contextlib.suppress(Exception), torch.autograd.set_multithreading_enabled(False):
            call()

    with ThreadPoolExecutor(COMPILE_THREADS) as executor:
        executor.map(run_call, calls)


@torch.no_grad()
def _measure_case(
    case: AttentionCase, implementations: dict[str, BindFn], pool: InputPool, result: AttentionResult
) -> None:
    """Validate each implementation against PyTorch, and store the times of those that match in `result`."""
    device, expected_seconds = pool.buffer.device, _estimate_seconds(case)
    pool.reset()
    input_sets = [make_inputs(case, pool, seed) for seed in range(_count_input_sets(case, device))]
    expected = bind_reference(case, input_sets[0])()
    stream = torch.cuda.Stream() if device.type == "cuda" else None
    timers, bound_calls = {}, []  # a graph does not keep its inputs alive, so `bound_calls` does

    def add_timer(name: str, calls: timing.Calls) -> None:
        bound_calls.append(calls)
        for call in calls:  # compilation and planning must precede graph capture
            call()
        if stream is None:
            timers[name] = timing.make_eager_timer(calls, device)
        else:
            timers[name] = timing.make_graph_timer(calls, expected_seconds, stream)

    for name, bind in implementations.items():
        try:
            if calls := [call for inputs in input_sets if (call := bind(case, inputs))]:
                if mismatch := _find_mismatch(case, name, calls[0](), expected):
                    result.failures[name] = mismatch
                else:
                    add_timer(name, calls)
        except Exception as error:
            result.failures[name] = runner.format_error(error)
    if case.name == "logprobs":
        for name, copy_calls in runner.make_copy_calls(result.bytes_moved, len(input_sets), device).items():
            add_timer(name, copy_calls)

    is_long = stream is None or expected_seconds > timing.ROUND_SECONDS
    times = timing.measure_medians(timers, LONG_CASE_ROUNDS if is_long else ROUNDS)
    if case.name == "logprobs":
        times = runner.keep_fastest_copy(times)
    (result.eager if stream is None else result.graph).update(times)


def _find_mismatch(case: AttentionCase, name: str, actual: Any, expected: Tensor | tuple[Tensor, ...]) -> str | None:
    if isinstance(expected, tuple):
        pairs = zip(actual, expected, strict=True)
        mismatches = (runner.find_mismatch(left.float(), right.float(), TOLERANCE) for left, right in pairs)
        return next(filter(None, mismatches), None)
    if case.name == "logprobs":
        return runner.find_mismatch(actual, expected, LOGPROB_TOLERANCE)
    # Per token: an output shrinks with its number of keys, so one norm would hide errors in the long sequences.
    reference = expected.float().flatten(1)
    error = float(((actual.float().flatten(1) - reference).norm(dim=1) / reference.norm(dim=1)).max())
    return runner.describe_mismatch(error, FP8_BASELINE_TOLERANCE if case.is_fp8 and name != "isonorm" else TOLERANCE)
