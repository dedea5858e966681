"""Streams, graphs, dependent launch and compilation, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import isonorm
from isonorm import FP8, INT8
from isonorm.audit.bits import to_canonical_bits
from isonorm.audit.inputs import make_edge_case_rows
from isonorm.ops.rowwise.gpu.heuristics import MAX_SPLIT_ROWS
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, get_stored_tensors, make_scheme, randn

pytestmark = pytest.mark.gpu

SLOW_PRODUCER = (MAX_SPLIT_ROWS + 1, 2**20)  # each row is processed by one program


@pytest.mark.parametrize("shape", [(300, 3584), (3000, 128), (16, 40000)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_thousand_calls_on_a_busy_gpu(in_place, shape):
    x, residual = make_edge_case_rows(shape, FP16, 0), make_edge_case_rows(shape, FP16, 1)
    expected = [to_canonical_bits(result.cuda()) for result in spec.evaluate("add_layer_norm", x, residual=residual)]
    x, residual, load = x.cuda(), residual.cuda(), randn(2048, 2048, device="cuda")
    side_stream, mismatch_count = torch.cuda.Stream(), 0
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(side_stream):
            torch.mm(load, load)
        a, b = x.clone(), residual.clone()
        results = isonorm.add_layer_norm(a, b, out=a, residual_out=b) if in_place else isonorm.add_layer_norm(a, b)
        mismatch_count += sum(
            (to_canonical_bits(result) != bits).sum() for result, bits in zip(results, expected, strict=True)
        )
    assert mismatch_count == 0


@pytest.mark.parametrize("round_sum", [False, True])
@pytest.mark.parametrize("function", ["add_rms_norm", "add_layer_norm"])
def test_split_rows_in_place_and_on_two_streams(function, round_sum):
    x, residual = make_edge_case_rows((48, 300001), BF16, 0), make_edge_case_rows((48, 300001), BF16, 1)
    expected = spec.evaluate(function, x, residual=residual, round_sum=round_sum)
    copies = [(x[:rows].cuda(), residual[:rows].cuda()) for rows in (1, 16, 32, 48) * 2]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for index, (a, b) in enumerate(copies):
        with torch.cuda.stream(streams[index % 2]):
            getattr(isonorm, function)(a, b, round_sum=round_sum, out=a, residual_out=b)
    torch.cuda.synchronize()
    for a, b in copies:
        assert_bitwise_equal((a, b), tuple(result[: len(a)] for result in expected))


def test_graph_replay_follows_its_input():
    x, weight = randn(32, 4096, device="cuda"), randn(4096, device="cuda")
    isonorm.rms_norm(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, new_size = isonorm.rms_norm(x, weight), isonorm.rms_norm(x[:5], weight)
    x.copy_(randn(32, 4096, seed=1))
    graph.replay()
    expected = spec.evaluate("rms_norm", x, weight=weight)
    assert_bitwise_equal((y, new_size), (expected, expected[:5]))


@pytest.mark.parametrize("name", ["x", "residual", "gate", "weight", "bias", "mod_scale", "mod_shift"])
def test_nothing_is_read_before_its_producer_ends(name):
    """The producer is isonorm too, on very wide rows: it lets the next kernel start long before it writes."""
    names = ["x", "residual", "gate", "weight", "bias", "mod_scale", "mod_shift"]
    arguments = {name: randn(4096, device="cuda", seed=seed) for seed, name in enumerate(names)}
    source = randn(*SLOW_PRODUCER, device="cuda")
    produced = isonorm.rms_norm(source)
    arguments[name] = produced[-1, -4096:]
    torch.cuda.synchronize()
    expected = isonorm.add_layer_norm(**arguments)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(50):
            produced.zero_()
            isonorm.rms_norm(source, out=produced)
            results.append(isonorm.add_layer_norm(**arguments))
    graph.replay()
    for result in results:
        assert_bitwise_equal(result, expected)


def test_threads_on_their_own_streams():
    def run_thread(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = randn(64, 1016, device="cuda", seed=seed)
            results = [isonorm.layer_norm(x) for _ in range(100)]
            assert_bitwise_equal(torch.stack(results), spec.evaluate("layer_norm", x).expand(100, -1, -1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_thread, range(8)))


def test_streams_and_graphs_on_several_threads_share_no_workspace():
    """Each of these calls passes sums or maxima between its launches."""

    def run_calls(x):
        tensor, blocks = (get_stored_tensors(isonorm.quantize(x[:, :4096], FP8(per))) for per in ("tensor", (128, 128)))
        return isonorm.layer_norm(x), *tensor, *blocks

    def run_thread(x, graph):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [graph.replay() or run_calls(x) for _ in range(50)]

    inputs = [randn(8, 65536, device="cuda", seed=seed) * 4.0**-seed for seed in range(4)]
    expected, graphs, replayed = [run_calls(x) for x in inputs], [torch.cuda.CUDAGraph() for _ in inputs], []
    for x, graph in zip(inputs, graphs, strict=True):
        with torch.cuda.graph(graph):
            replayed.append(run_calls(x))
    with ThreadPoolExecutor(len(inputs)) as pool:
        eager = list(pool.map(run_thread, inputs, graphs))
    torch.cuda.synchronize()
    for expected_results, from_graph, repeats in zip(expected, replayed, eager, strict=True):
        for results in (from_graph, *repeats):
            assert_bitwise_equal(results, expected_results)


def test_no_host_synchronization():
    x = randn(7, 4096, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = isonorm.rms_norm(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_bitwise_equal(y, spec.evaluate("rms_norm", x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_a_gpu_that_is_not_current():
    x = randn(4, 128, device="cuda:1")
    for _ in range(2):
        assert_bitwise_equal(isonorm.rms_norm(x), spec.evaluate("rms_norm", x))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("width", [128, 768, 5120])
def test_one_call_compiles_for_every_row_count(monkeypatch, width):
    x, weight = randn(40000, width, device="cuda"), randn(width, device="cuda")
    isonorm.layer_norm(x[:2], weight, weight)
    monkeypatch.setattr("triton.compile", None)
    expected = isonorm.layer_norm(x, weight, weight)
    for rows in (1, 3, 16, 17, 1000):
        assert_bitwise_equal(isonorm.layer_norm(x[:rows], weight, weight), expected[:rows])


def test_row_kernels_use_the_driver_path(monkeypatch):
    x = randn(3, 4096, device="cuda")
    monkeypatch.setattr("isonorm.backends.gpu.launcher._make_triton_launcher", lambda *_: None)
    monkeypatch.setattr(isonorm.runtime.plan_cache, "_plans", {})
    assert_bitwise_equal(isonorm.rms_norm(x), spec.evaluate("rms_norm", x))


@pytest.mark.parametrize(("row_count", "k_size"), [(1, 64), (200, 1024), (4000, 1024)])
@pytest.mark.parametrize("form", [BF16, FP16, FP8(), INT8()], ids=str)
def test_tma_linear_is_bitwise_identical_through_the_driver_and_tritons_launcher(monkeypatch, form, row_count, k_size):
    x, weight = (randn(rows, k_size, device="cuda", seed=rows) for rows in (row_count, 2048))
    x, weight = (t.to(form) if isinstance(form, torch.dtype) else isonorm.quantize(t, form) for t in (x, weight))

    def run_without(name, replacement):
        with monkeypatch.context() as context:
            context.setattr(name, replacement)
            context.setattr(isonorm.runtime.plan_cache, "_plans", {})
            return [isonorm.linear(x, weight, out_dtype=dtype) for dtype in (BF16, BF16, FP16, torch.float32)]

    expected = run_without("isonorm.backends.gpu.driver._has_parameter_sizes", lambda *_: False)
    assert_bitwise_equal(
        tuple(run_without("isonorm.backends.gpu.launcher._make_triton_launcher", lambda *_: None)), tuple(expected)
    )


def test_a_new_thread_can_launch_before_it_has_a_context():
    x = randn(3, 4096, device="cuda")
    y = isonorm.rms_norm(x, out=torch.empty_like(x)).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(isonorm.rms_norm, x, out=y).result()
    assert_bitwise_equal(y, spec.evaluate("rms_norm", x))


def test_a_kernel_with_unexpected_parameters_uses_tritons_launcher(monkeypatch):
    monkeypatch.setattr("isonorm.backends.gpu.driver._has_parameter_sizes", lambda *_: False)
    monkeypatch.setattr(isonorm.runtime.plan_cache, "_plans", {})
    x = make_edge_case_rows((16, 3, 128), BF16, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_bitwise_equal(isonorm.rms_norm(x.cuda()[:, :2]), spec.evaluate("rms_norm", x[:, :2]))


@pytest.mark.parametrize("rows", [1, 3, 40, 1000])
@pytest.mark.parametrize(
    ("name", "options"), [("FP8", {"scale": 0.25}), ("FP8", {"per": "tensor"}), ("NVFP4", {"global_scale": "tensor"})]
)
def test_graph_replay_of_a_quantizer_follows_a_smaller_input(name, options, rows):
    """An amax that was left over from the earlier replay would be too large."""
    x, quant = randn(rows, 4096, device="cuda") * 100, make_scheme(name, **options)
    isonorm.quantize(x, quant)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = isonorm.quantize(x, quant)
    graph.replay()
    x.copy_(randn(rows, 4096, seed=1))
    graph.replay()
    assert_bitwise_equal(get_stored_tensors(result), quant_spec.quantize(x, name, **options))


@pytest.mark.parametrize("name", ["scale", "smooth", "codes"])
def test_quantizers_and_gemm_wait_for_their_producer(name):
    x, source = randn(16, 4096, device="cuda"), randn(*SLOW_PRODUCER, dtype=torch.float32, device="cuda").abs() + 1
    produced, matrix = isonorm.rms_norm(source), isonorm.quantize(x, INT8())
    produced_arguments = {"scale": produced[-1, -1], "smooth": produced[-1, -4096:]}

    def consume():
        if name == "codes":
            return isonorm.linear(isonorm.Quantized(produced[-1, -1024:].view(torch.int8), produced[-1, -1]), matrix)
        return isonorm.quantize(x, INT8(**{name: produced_arguments[name]}))

    torch.cuda.synchronize()
    expected, graph, results = consume(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(50):
            produced.zero_()
            isonorm.rms_norm(source, out=produced)
            results.append(consume())
    graph.replay()
    for result in results:
        assert_bitwise_equal(result, expected)


@pytest.mark.parametrize("per", ["token", "tensor"])
def test_one_quantized_layer_compiles_for_every_row_count_and_never_synchronizes(monkeypatch, per):
    x, matrix = randn(3000, 1024, device="cuda"), isonorm.quantize(randn(256, 1024, device="cuda"), FP8())
    isonorm.linear(isonorm.quantize(x[:1], FP8(per)), matrix)
    monkeypatch.setattr("triton.compile", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [isonorm.linear(isonorm.quantize(x[:rows], FP8(per)), matrix) for rows in (2, 3, 17, 200, 3000)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(y.isfinite().all() for y in results)
