"""Validation and timing of one case."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from isonorm.bench import timing
from isonorm.bench.cases import Case
from isonorm.bench.implementations import BindFn
from isonorm.bench.reference import get_output_values, run_unquantized_reference

CPU_CACHE_BYTES = 32 * 2**20
MAX_COPY_BYTES = 2**31
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TOLERANCES |= {torch.int8: 0.05, torch.float8_e4m3fn: 0.04, torch.float4_e2m1fn_x2: 0.17}
NOMINAL_BYTES_PER_SECOND = 3e12  # only sets how many calls a graph holds
# The only baseline of each variant, which uses the same kind of entry point.
VARIANT_BASELINES = {"module": "pytorch", "compiled": "compile"}


@dataclass
class Result:
    """Times in microseconds per call, by implementation. "copy" moves the case's minimum memory traffic."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    bytes_moved: int
    graph: dict[str, float] = field(default_factory=dict)
    eager: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@torch.no_grad()
def measure_case(case: Case, implementations: dict[str, BindFn], device: torch.device) -> Result:
    result = Result(case.label, case.shape, str(case.dtype).removeprefix("torch."), case.count_bytes_moved(device))
    set_count = count_buffer_sets(result.bytes_moved, device)
    timed = make_copy_calls(result.bytes_moved, set_count, device)
    expected = run_unquantized_reference(case.operation, **case.make_inputs(device, 0)).float()
    tolerance = TOLERANCES[case.operation.quant.encoding.dtype if case.operation.quant else case.dtype]
    inputs = [case.make_inputs(device, seed) for seed in range(set_count)]
    for name, bind in implementations.items():
        if name != "isonorm" and name != VARIANT_BASELINES.get(case.variant, name):
            continue
        try:
            trial_call = bind(case, case.make_inputs(device, 0))  # separate inputs, as some kernels run in place
            if trial_call is None:
                continue
            mismatch = find_mismatch(get_output_values(case.operation, trial_call()), expected, tolerance)
        except Exception as error:  # a baseline that rejects a shape must not end the run
            result.failures[name] = format_error(error)
            continue
        if mismatch:
            result.failures[name] = mismatch
        else:
            timed[name] = [call for tensors in inputs if (call := bind(case, tensors))]

    result.eager = keep_fastest_copy(timing.measure_eager_times(timed, device))
    if device.type == "cuda":
        result.graph = keep_fastest_copy(
            timing.measure_graph_times(timed, result.bytes_moved / NOMINAL_BYTES_PER_SECOND)
        )
        torch.cuda.empty_cache()
    return result


def measure_copy_time(bytes_moved: int, device: torch.device) -> float:
    """Return the copy time for `bytes_moved`, extrapolated from a copy of at most `MAX_COPY_BYTES`."""
    sample_bytes = min(bytes_moved, MAX_COPY_BYTES)
    copies = make_copy_calls(sample_bytes, 2, device)
    times = timing.measure_eager_times(copies, device)
    if device.type == "cuda":
        times = timing.measure_graph_times(copies, sample_bytes / NOMINAL_BYTES_PER_SECOND)
    return min(times.values()) * bytes_moved / sample_bytes


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def find_mismatch(y: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Return a failure message if the relative L2 error of `y` exceeds `tolerance` or is NaN."""
    return describe_mismatch(float(torch.dist(y, expected) / expected.norm()), tolerance)


def describe_mismatch(error: float, tolerance: float) -> str | None:
    return None if error <= tolerance else f"wrong result: relative error {error:.2g}"


def count_buffer_sets(bytes_moved: int, device: torch.device) -> int:
    """Return how many input sets to rotate. Small inputs stay cached, as in a model; larger ones are evicted."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else CPU_CACHE_BYTES
    return 2 if bytes_moved < cache_bytes / 4 else max(2, math.ceil(4 * cache_bytes / bytes_moved))


def make_copy_calls(bytes_moved: int, set_count: int, device: torch.device) -> dict[str, timing.Calls]:
    count = 16 * math.ceil(bytes_moved / 64)
    allocate_buffer = partial(torch.randn, count, dtype=torch.float16, device=device)
    pairs = [(allocate_buffer(), allocate_buffer()) for _ in range(set_count)]
    copies: dict[str, timing.Calls] = {"copy": [partial(Tensor.copy_, *pair) for pair in pairs]}
    if device.type == "cuda":
        from isonorm.bench import copy_kernel

        copies |= {
            f"copy {block_size}": [partial(copy_kernel.launch_copy, *pair, block_size) for pair in pairs]
            for block_size in (1024, 2048)
        }
    return copies


def keep_fastest_copy(times: dict[str, float]) -> dict[str, float]:
    copies = [times.pop(name) for name in list(times) if name.startswith("copy")]
    return {"copy": min(copies), **times}
