"""The row kernels in Triton's interpreter, which is exact for float32 and float16, but not for bfloat16."""

import pytest
import torch

from isonorm import FP8, Rope
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from isonorm.compat import aiter_scales
from isonorm.ops.rowwise.problem import RowOperands
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.interpreter import INTERPRETER_TARGET
from support.problems import build_backward_problem, build_row_problem
from support.tensors import FNUZ, FP16, FP32, make_scheme


def interpret_forward(function, arguments, is_small_batch):
    from isonorm.ops.rowwise.gpu import config as rowwise_config
    from isonorm.ops.rowwise.gpu import signature

    name = function.split("_")[-2] if function.endswith("norm") else function.replace("quantize", "none")
    params, operands, problem = build_row_problem(name, **arguments)
    batch_size = problem.row_count if is_small_batch else 2**30
    pointers = RowOperands._make(t.view(torch.uint8) if t is not None and t.itemsize == 1 else t for t in operands)
    for kernel_pass in rowwise_config.split_into_phases(
        params, rowwise_config.configure_passes(params, problem, batch_size, INTERPRETER_TARGET), batch_size
    ):
        pointers = (
            pointers if pointers.amax is not None else pointers._replace(amax=torch.zeros(4096, dtype=torch.int32))
        )
        pass_operands = RowOperands._make(
            view and tensor for view, tensor in zip(kernel_pass.problem.views, pointers, strict=True)
        )
        kernel = signature.make_kernel_spec(params, kernel_pass).kernel
        kernel[(signature.count_programs(kernel_pass),)](
            pass_operands, *signature.make_kernel_arguments(params, kernel_pass)
        )
    outputs = ("codes", "scale", "global_scale") if params.encoding else ("out",)
    return tuple(t for name in (*outputs, "residual_out") if (t := getattr(pointers, name)) is not None)


def interpret_backward(function, x, dy, weight):
    """The forward pass with its statistics, then the gradients of x and of the weight."""
    from isonorm.ops.rowwise.gpu import backward_config, signature
    from isonorm.ops.rowwise.gpu import config as rowwise_config

    params, forward_operands, problem = build_row_problem(
        function, x=x, weight=weight, keep_statistics=function in ("rms", "layer")
    )
    (kernel_pass,) = rowwise_config.configure_passes(params, problem, 1, INTERPRETER_TARGET)
    signature.make_kernel_spec(params, kernel_pass).kernel[(signature.count_programs(kernel_pass),)](
        forward_operands, *signature.make_kernel_arguments(params, kernel_pass)
    )
    params, operands, problem = build_backward_problem(
        function, "x weight", x=x, dy=dy, weight=weight, statistics=forward_operands.statistics
    )
    launches = backward_config.make_launches(params, problem.split_rows(2), INTERPRETER_TARGET)
    d_weight, partial_sums = operands.d_weight, torch.full((problem.outer_count, 2, problem.width), torch.nan)
    operands = operands._replace(d_weight=partial_sums if problem.reduced_indices else d_weight)
    operands = operands._replace(averages=torch.empty(*x.shape[:-1], 4) if len(launches) > 1 else None)
    for kernel_launch in launches:
        kernel_launch.spec.kernel[(kernel_launch.program_count,)](operands, *kernel_launch.arguments)
    if problem.reduced_indices:
        kernel_spec, program_count, arguments = backward_config.make_reduce_launch(problem, 2, INTERPRETER_TARGET)
        kernel_spec.kernel[(program_count,)]((partial_sums, d_weight), *arguments)
    return operands.d_x, d_weight.sum_to_size(weight.shape)


@pytest.fixture
def run_forward(pool):
    return lambda *arguments: pool.submit(interpret_forward, *arguments).result()


@pytest.mark.parametrize("is_small_batch", [True, False])
@pytest.mark.parametrize("width", [1, 7, 64, 100, 769, 2880])
@pytest.mark.parametrize("function", ["rms_norm", "layer_norm"])
def test_register_resident_rows(run_forward, function, width, is_small_batch):
    arguments = {
        "x": make_edge_case_rows((19, width), FP32, width),
        "weight": make_typical_rows((width,), FP16, 0),
        "eps": 0.0,
    }
    assert_bitwise_equal(run_forward(function, arguments, is_small_batch), spec.evaluate(function, **arguments))


@pytest.mark.parametrize("function", ["add_rms_norm", "add_layer_norm"])
def test_streamed_rows_of_several_segments(run_forward, function):
    rows = [0, 4, 9]  # ordinary, overflowing and nearly constant
    arguments = {
        "x": make_edge_case_rows((16, 140000), FP32, 0)[rows],
        "residual": make_edge_case_rows((16, 140000), FP32, 1)[rows],
        "eps": 1e-6,
    }
    assert_bitwise_equal(run_forward(function, arguments, False), spec.evaluate(function, **arguments))


def test_split_row_phases(run_forward):
    x, residual = make_typical_rows((2, 1, 33000), FP32, 0)
    arguments = {"x": x, "residual": residual, "eps": 1e-6}
    assert_bitwise_equal(run_forward("add_layer_norm", arguments, True), spec.evaluate("add_layer_norm", **arguments))


@pytest.mark.parametrize("is_small_batch", [True, False])
def test_every_stage_on_strided_tensors(run_forward, is_small_batch):
    shift, scale, gate = make_typical_rows((2, 1, 1, 3 * 96), FP32, 2).chunk(3, -1)
    arguments = {
        "x": make_edge_case_rows((2, 5, 4, 192), FP16, 0)[..., ::2].transpose(1, 2),
        "residual": make_edge_case_rows((2, 4, 5, 96), FP32, 1),
        "weight": make_typical_rows((5, 96), FP16, 3),
        "bias": make_typical_rows((4, 1, 1), FP32, 4),
        **{"gate": gate, "mod_scale": scale, "mod_shift": shift},
        **{"eps": 1e-5, "weight_offset": 1.0, "round_before_weight": True},
    }
    assert_bitwise_equal(
        run_forward("add_layer_norm", arguments, is_small_batch), spec.evaluate("add_layer_norm", **arguments)
    )


@pytest.mark.parametrize("width", [3, 100, 1100])
def test_transposed_rows(run_forward, width):
    x, residual = make_edge_case_rows((13, width), FP16, 0), make_edge_case_rows((13, width), FP32, 1)
    arguments = {
        "x": x.T.contiguous().T,
        "residual": residual,
        "weight": make_typical_rows((width,), FP16, 2),
        "eps": 1e-6,
    }
    assert_bitwise_equal(run_forward("add_layer_norm", arguments, False), spec.evaluate("add_layer_norm", **arguments))


@pytest.mark.parametrize(("row_count", "width"), [(1, 128), (5, 384), (70, 128)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FP8", {"pad_rows": 17, "amax_bound": 2.0}),
        ("FP8", {"per": "tensor", "dtype": FNUZ, "maximum": 224}),
        ("FP8", {"per": 128, "power_of_two": True, "column_major": True, "pad_rows": 17}),
        ("FP8", {"per": (128, 128), "dtype": torch.float8_e5m2}),
        ("INT8", {"scale": 0.01}),
        ("NVFP4", {"global_scale": "tensor", "swizzled": False}),
        ("MXFP4", {}),
    ],
    ids=["token", "tensor", "group", "block", "int8", "nvfp4", "mxfp4"],
)
def test_quantization(run_forward, name, options, row_count, width):
    x, quant, is_small_batch = (
        make_edge_case_rows((row_count + 4, width), FP32, 0)[4:],
        make_scheme(name, **options),
        row_count < 70,
    )
    assert_bitwise_equal(
        run_forward("quantize", {"x": x, "quant": quant}, is_small_batch), quant_spec.quantize(x, name, **options)
    )
    y, h = spec.evaluate("add_layer_norm", x, residual=x.flip(-1), eps=1e-6)
    fused = run_forward("add_layer_norm", {"x": x, "residual": x.flip(-1), "quant": quant}, is_small_batch)
    assert_bitwise_equal(fused, (*quant_spec.quantize(y, name, **options), h))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FP8", {"per": 16, "column_major": True, "pad_rows": 5}),
        ("FP8", {"per": 256}),
        ("FP8", {"scale": torch.tensor([[0.5], [3.0], [9.0]]), "pad_rows": 5}),
        ("NVFP4", {"global_scale": 7.0}),
        ("MXFP8", {"swizzled": False}),
        ("MXFP4", {"scale_rounding": "even"}),
    ],
    ids=["columns", "wide groups", "static", "nvfp4", "mxfp8", "mxfp4 even"],
)
def test_quantization_with_several_programs_per_row(run_forward, name, options):
    x = make_edge_case_rows((7, 1280), FP32, 0)[4:]
    quantized = run_forward("quantize", {"x": x, "quant": make_scheme(name, **options)}, True)
    assert_bitwise_equal(quantized, quant_spec.quantize(x, name, **options))


@pytest.mark.parametrize(("width", "group_size"), [(6, 0), (1280, 0), (128, 128), (1280, 64)])
def test_fp4_with_float32_scales_as_aiter_uses_it(run_forward, width, group_size):
    x, buffers = (
        make_edge_case_rows((7, width), FP32, 0)[4:],
        [torch.empty(3 * width, dtype=torch.uint8) for _ in range(2)],
    )
    quant, _, _ = aiter_scales.prepare_outputs(*buffers, x.shape, group_size, False, 0.0)
    quantized_data, scales = run_forward("quantize", {"x": x, "quant": quant}, True)
    expected = quant_spec.quantize(x, "MXFP4", swizzled=False, per=group_size or "token")
    assert_bitwise_equal((quantized_data, (scales.view(torch.int32) >> 23).to(torch.uint8)), expected)


@pytest.mark.parametrize(
    ("width", "options"),
    [(100, {"per": "tensor"}), (33000, {"amax_bound": torch.tensor(2.5), "amax_floor": 1.5})],
    ids=["resident", "streamed"],
)
def test_unrounded_sum_and_result_in_place(run_forward, width, options):
    x, residual = (make_edge_case_rows((16, width), FP16, seed)[[0, 4, 8, 11]] for seed in (0, 1))
    y, h = spec.evaluate("add_layer_norm", x, residual=residual, eps=1e-6, round_sum=False, out_dtype=FP32)
    arguments = {"x": x, "residual": residual, "out": x, "residual_out": residual, "quant": FP8(**options)}
    fused = run_forward("add_layer_norm", arguments | {"round_sum": False, "round_before_quant": False}, False)
    assert_bitwise_equal(fused, (*quant_spec.quantize(y, "FP8", **options), h.to(FP16)))


@pytest.mark.parametrize("static", [False, True])
def test_streamed_quantization_with_channel_parameters(run_forward, static):
    x, channels = make_edge_case_rows((5, 33000), FP32, 0)[3:], make_typical_rows((33000,), FP16, 1).abs()
    options = {"smooth": channels} | ({"scale": channels.flip(0) / 32} if static else {})
    fused = run_forward("rms_norm", {"x": x, "quant": make_scheme("INT8", **options)}, False)
    assert_bitwise_equal(fused, quant_spec.quantize(spec.evaluate("rms_norm", x), "INT8", **options))


@pytest.mark.parametrize("width", [100, 2816, 33000])
@pytest.mark.parametrize(
    ("name", "function", "options"),
    [("silu", "silu_mul", {}), ("gelu", "gelu_mul", {}), ("gelu_tanh", "gelu_mul", {"approximate": "tanh"})],
)
def test_activations(run_forward, name, function, options, width):
    x, up = make_edge_case_rows((16, width), FP32, 0)[[0, 7, 11, 13, 14]] * 8, make_typical_rows((5, width), FP16, 1)
    y = spec.apply_activation(function, x, up, **options)
    assert_bitwise_equal(run_forward(name, {"x": x, "weight": up}, False), y)
    for per in ("token", "tensor"):
        fused = run_forward(name, {"x": x, "weight": up, "quant": FP8(per)}, True)
        assert_bitwise_equal(fused, quant_spec.quantize(y, "FP8", per=per))


@pytest.mark.parametrize(
    ("width", "table_width", "rope_options"),
    [
        (128, 64, {}),
        (80, 20, {"per_column": True}),
        (1152, 48, {"head_size": 96}),
        (2048, 64, {"head_size": 128}),
        (1152, 9, {"head_size": 72, "interleaved": True}),
    ],
    ids=str,
)
def test_rotary(run_forward, width, table_width, rope_options):
    x, weight = make_edge_case_rows((16, width), FP16, 0), make_typical_rows((width,), FP32, 1)
    tables = *make_typical_rows((2, 9, table_width), FP32, 2) / 4, torch.arange(16) % 11 - 1
    expected = spec.apply_rotary(spec.evaluate("rms_norm", x, weight=weight), *tables, **rope_options)
    arguments = {"x": x, "weight": weight, "rope": Rope(*tables, **rope_options), "out": x}
    assert_bitwise_equal(run_forward("rms_norm", arguments, False), expected)


@pytest.mark.parametrize("width", [100, 33000])
def test_gates(run_forward, width):
    x, gate, bias = (
        make_edge_case_rows((6, width), FP32, 0)[3:],
        make_typical_rows((3, width), FP32, 1),
        make_typical_rows((width,), FP32, 2),
    )
    expected_by_order = {True: spec.evaluate("rms_norm", spec.evaluate("silu_mul", gate, up=x))}
    expected_by_order |= {False: spec.evaluate("silu_mul", gate, up=spec.evaluate("rms_norm", x))}
    for gate_first, expected in expected_by_order.items():
        assert_bitwise_equal(
            run_forward("rms_norm", {"x": x, "gate": gate, "gating": (gate_first, None)}, False), expected
        )
    (h,) = run_forward("none", {"x": x, "residual": x, "gate": gate, "gate_bias": bias}, False)
    assert_bitwise_equal(h, x + x * (gate + bias))


@pytest.mark.parametrize(
    ("name", "function", "shape", "weight_shape"),
    [
        ("rms", "rms_norm", (37, 3, 100), (3, 100)),
        ("layer", "layer_norm", (2, 18, 1500), (1500,)),
        ("layer", "layer_norm", (18, 9000), (18, 9000)),
        ("gelu", "gelu_mul", (18, 1100), (1100,)),
        ("silu", "silu_mul", (18, 7), (18, 7)),
    ],
)
def test_backward(pool, name, function, shape, weight_shape):
    dy, weight = make_typical_rows(shape, FP32, 1), make_typical_rows(weight_shape, FP32, 2)
    x = make_edge_case_rows(shape, FP32, 0).nan_to_num(1, 1, 1).clamp(-1e30, 1e30)
    dx, d_weight = pool.submit(interpret_backward, name, x, dy, weight).result()
    options = {"eps": 1e-6} if function.endswith("norm") else {}
    assert_bitwise_equal(dx, spec.compute_input_gradient(function, x, dy, weight=weight, **options))
    terms = dy.double() * spec.evaluate(function, x, **options)
    assert (
        (d_weight - terms.sum_to_size(weight_shape)).abs() <= 1e-5 * terms.abs().sum_to_size(weight_shape) + 1e-44
    ).all()
