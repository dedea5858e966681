"""Probes of repeated calls, compilation, streams, CUDA graphs and devices."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

import isonorm
from isonorm.audit.bits import to_canonical_bits
from isonorm.audit.kernel import (
    RESIDUAL_NORMS,
    RMS_NORMS,
    ROWWISE_KERNELS,
    STATIC_SCALE,
    Kernel,
    UnsupportedInputError,
    describe_error,
    make_random_tensor,
)
from isonorm.audit.probe import Case, UnavailableError, WrongResultError, define_probe, expect_bitwise_equal
from isonorm.audit.probes.numerics import WIDTH

_COMPILER_MODULES = ("triton", "cutlass", "numba", "tilelang", "tvm", "torch._dynamo", "torch._inductor")
_GPU_CASE = Case((32, WIDTH), gpu_only=True)


@define_probe("Store hazards", ("rms_norm", "rms_norm_into", "layer_norm", *RESIDUAL_NORMS), Case((300, WIDTH)))
def check_store_hazards(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Repeat one call to detect races. On a GPU, another stream keeps the device busy."""
    x, is_gpu = case.make_random_input(device), device.type == "cuda"
    expected, call_count = [to_canonical_bits(result) for result in kernel(x.clone())], 1000 if is_gpu else 20
    busy_matrix = x.new_ones(2048, 2048)
    side_stream = torch.Stream(device)
    differing_count = x.new_zeros((), dtype=torch.int64)
    for _ in range(call_count):
        if is_gpu:
            with side_stream:
                torch.mm(busy_matrix, busy_matrix)
        pairs = zip(kernel(x.clone()), expected, strict=True)
        differing_count += torch.stack([(to_canonical_bits(result) != bits).any() for result, bits in pairs]).any()
    if differing_count:
        raise WrongResultError(f"{int(differing_count)} of {call_count} calls differ from the first")


@define_probe("Recompiling in service", (*RMS_NORMS, "layer_norm", "fp8_token"), Case((1000, 2048)))
def check_recompilation(kernel: Kernel, case: Case, device: torch.device) -> str:
    """After a warm-up with 1, 3, 16, 17 and 1000 rows, no other row count may invoke a compiler."""
    x = case.make_random_input(device)
    kernel(x[:1].clone())
    warm_up_counts = _find_compiling_row_counts(kernel, x, (3, 16, 17, 1000))
    if late_counts := _find_compiling_row_counts(kernel, x, (2, 5, 32, 33, 100, 999)):
        raise WrongResultError(f"compiles again for {', '.join(map(str, late_counts))} rows")
    return (
        f"needs a warm-up for {', '.join(map(str, warm_up_counts))} rows"
        if warm_up_counts
        else "needs one warm-up call"
    )


def _find_compiling_row_counts(kernel: Kernel, x: Tensor, row_counts: Iterable[int]) -> list[int]:
    """Detect compilation with a profiler hook. Timing would miss hits in a compiler's disk cache."""
    compiling_row_counts: set[int] = set()

    def record_compilation(frame: FrameType, event: str, _: Any) -> None:
        is_compile_call = event == "call" and frame.f_code.co_name.strip("_") == "compile"
        if is_compile_call and frame.f_globals.get("__name__", "").startswith(_COMPILER_MODULES):
            compiling_row_counts.add(row_count)

    previous_profiler = sys.getprofile()
    sys.setprofile(record_compilation)
    try:
        for row_count in row_counts:
            kernel(x[:row_count].clone())
    finally:
        sys.setprofile(previous_profiler)
    return sorted(compiling_row_counts)


@define_probe("Compiled scalars", ("rms_norm", "rms_norm_into", "layer_norm", *RESIDUAL_NORMS), Case((1024, WIDTH)))
def check_torch_compile(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Compare with `torch.compile`, which passes eps as float64 and may generate its own kernel."""
    x = case.make_random_input(device)
    expected = kernel(x.clone())
    torch.compiler.reset()
    expect_bitwise_equal(
        Kernel(kernel.name, torch.compile(kernel.function, dynamic=False))(x), expected, "from the eager result"
    )


@define_probe("Wrong device", ROWWISE_KERNELS, _GPU_CASE._replace(description="on a GPU that is not current"))
def check_non_current_device(kernel: Kernel, case: Case, device: torch.device) -> None:
    if torch.cuda.device_count() < 2:
        raise UnavailableError("needs two GPUs")
    current_index = torch.cuda.current_device()
    other_device = torch.device("cuda", (current_index + 1) % torch.cuda.device_count())
    expect_bitwise_equal(
        kernel(case.make_random_input(other_device)),
        kernel(case.make_random_input(device)),
        "from the result on the current GPU",
    )
    if torch.cuda.current_device() != current_index:
        raise WrongResultError("changed the current device")


def _capture_graph(run: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            results = run()
    except (UnsupportedInputError, RuntimeError) as error:
        raise WrongResultError(f"cannot be captured: {describe_error(error.__cause__ or error)}") from error
    return graph, results


@define_probe(
    "Wrong stream", (*ROWWISE_KERNELS, "fp8_tensor"), _GPU_CASE._replace(description="in a CUDA graph", parameter={})
)
def check_graph_replay(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Replay a CUDA graph with a new input. It is smaller in magnitude, which also exposes a stale amax."""
    x, new_x = 100 * case.make_random_input(device), make_random_tensor(case.shape, case.dtype, device, seed=9)
    expected = kernel(new_x.clone(), **case.parameter)
    graph, results = _capture_graph(lambda: kernel(x.clone(), **case.parameter))
    graph.replay()
    x.copy_(new_x)
    graph.replay()
    expect_bitwise_equal(results, expected, "from the eager result")


check_float_scale_in_graph = check_graph_replay._replace(
    name="Float scale in a graph",
    kernels=("rms_norm_fp8", "fp8_static"),
    cases=(_GPU_CASE._replace(description="a Python float as the scale", parameter={"scale": STATIC_SCALE}),),
)


@define_probe(
    "Early read",
    (*RMS_NORMS, "layer_norm", "rms_norm_fp8", "fp8_token"),
    *(
        Case((1, WIDTH), description=f"{name} just produced", parameter=name, gpu_only=True)
        for name in ("x", "residual", "weight", "scale")
    ),
)
def check_early_read(kernel: Kernel, case: Case, device: torch.device) -> None:
    """The producer is isonorm on one very wide row, which triggers a dependent launch long before it writes."""
    if not kernel.has_parameter(case.parameter):
        return
    arguments = kernel.make_arguments(case.make_random_input(device))
    dependent_input = arguments[case.parameter]
    source = make_random_tensor((2**20,), arguments[case.parameter].dtype, device).abs() + 1
    produced = torch.empty_like(source)

    def run_after_producer(synchronize: bool) -> list[Tensor]:
        cloned_arguments = {
            name: value.clone() if isinstance(value, Tensor) else value for name, value in arguments.items()
        }
        isonorm.rms_norm(source, out=produced.zero_())
        if synchronize:
            torch.cuda.synchronize()
        # A streamed row is written back to front, so its first elements are written last.
        results = kernel(
            **cloned_arguments | {case.parameter: produced[: dependent_input.numel()].view(dependent_input.shape)}
        )
        return [result.clone() for result in results]

    expected = run_after_producer(synchronize=True)
    graph, replayed_results = _capture_graph(lambda: [run_after_producer(synchronize=False) for _ in range(50)])
    graph.replay()
    for results in replayed_results:
        expect_bitwise_equal(results, expected, "from the result after a synchronization")
