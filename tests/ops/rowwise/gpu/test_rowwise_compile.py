"""The row kernels compile for every supported architecture, with exact instructions and no spills."""

import re

import pytest
import torch

from isonorm import FP8, INT8, MXFP4, NVFP4, Rope
from isonorm.backends.gpu import ieee_math
from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.bench.cases import Case
from isonorm.ops.rowwise.gpu import backward_config, signature
from support.compilation import (
    HOPPER,
    TARGETS,
    assert_preserves_negative_zero,
    assert_shared_memory_fits,
    get_arch_name,
    get_stack_bytes,
    make_case_specs,
    make_row_spec,
)
from support.problems import build_backward_problem


def compile_case(case, target, is_small_batch):
    (kernel_spec,) = make_case_specs(case, target, is_small_batch)
    return compile_kernel(kernel_spec, target)


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize(
    ("case", "is_small_batch"),
    [
        (Case("rms-llama", (8, 4096)), True),
        (Case("gate-add-layer", (8, 1536), torch.float16), False),
        (Case("rms-gemma", (8, 100), torch.float32), False),
        (Case("add-layer", (8, 140000)), False),
    ],
    ids=str,
)
def test_norms_use_only_exact_instructions(target, case, is_small_batch):
    assert_exact_instructions(compile_case(case, target, is_small_batch), target)


@pytest.mark.parametrize("target", [HOPPER, TARGETS[4]], ids=get_arch_name)
def test_split_row_phases_use_only_exact_instructions(target):
    kernel_specs = make_case_specs(Case("add-layer", (8, 300000)), target, True)
    assert len(kernel_specs) == 3
    for kernel_spec in kernel_specs:
        assert_exact_instructions(compile_kernel(kernel_spec, target), target)


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize(
    ("case", "quant"),
    [
        (Case("add-rms", (8, 1000)), FP8(pad_rows=17, amax_bound=3.0)),
        (Case("layer-modulated", (8, 1040)), NVFP4("tensor")),
        (Case("fp8", (8, 33024)), FP8((128, 128), torch.float8_e4m3fnuz)),
        (Case("fp8", (8, 256)), INT8(0.5)),
        (Case("fp8", (8, 96), torch.float32), MXFP4()),
    ],
    ids=["padded", "nvfp4", "blocks", "int8", "mxfp4"],
)
def test_quantizers_use_only_exact_instructions(target, case, quant):
    for kernel_spec in make_case_specs(case, target, False, quant):
        kernel = compile_kernel(kernel_spec, target)
        assert_exact_instructions(kernel, target)
        if target != HOPPER:
            assert not re.search(r"cvt\S*(e4m3|e5m2|e2m1|fp8|bf8|fp4)", kernel.asm.get("ptx") or kernel.asm["amdgcn"])


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize("name", ["silu-mul+fp8", "gelu-mul", "gelu-tanh-mul"])
def test_activations_use_only_exact_instructions(target, name):
    assert_exact_instructions(compile_case(Case(name, (8, 1536)), target, False), target, allows_fma=True)


def make_rotary_spec(target, is_small_batch, width, table_width, **rope_options):
    x, table = torch.ones(8, 3, width, dtype=torch.bfloat16), torch.ones(9, table_width)
    return make_row_spec(
        target, is_small_batch, x, rope=Rope(table, table, torch.ones(8, 1, dtype=torch.int64), **rope_options)
    )


def make_backward_specs(target, function, width, parameters):
    x = torch.ones(64, width, dtype=torch.bfloat16)
    tensors = dict.fromkeys(parameters, x[0]) | ({} if function == "gelu" else {"statistics": torch.ones(64, 4)})
    params, _, problem = build_backward_problem(function, " ".join(["x", *parameters]), x=x, dy=x, **tensors)
    reduce_launches = [backward_config.make_reduce_launch(problem, 9, target)] if parameters else []
    return [
        kernel_launch.spec
        for kernel_launch in backward_config.make_launches(params, problem.split_rows(9), target) + reduce_launches
    ]


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
def test_rotary_gated_and_backward_kernels_use_only_exact_instructions(target):
    qk_options = (
        {"width": 80, "table_width": 8},
        {"width": 256, "table_width": 32, "interleaved": True, "head_size": 64},
    )
    qk_specs = [make_rotary_spec(target, True, **rope_options)._replace(num_warps=4) for rope_options in qk_options]
    for kernel_spec in (
        signature.make_qk_kernel_spec(*qk_specs),
        *make_backward_specs(target, "layer", 10000, ["weight"]),
    ):
        assert_exact_instructions(compile_kernel(kernel_spec, target), target, uses_pdl=kernel_spec.use_pdl)
    x = torch.ones(8, 3, 128, dtype=torch.bfloat16)
    for kernel_spec in (
        make_row_spec(target, False, x, gate=x, gating=(True, None)),
        *make_backward_specs(target, "gelu", 64, []),
    ):
        assert_exact_instructions(compile_kernel(kernel_spec, target), target, allows_fma=True)


@pytest.mark.parametrize("is_small_batch", [True, False])
@pytest.mark.parametrize(
    "rope_options",
    [
        {"width": 128, "table_width": 64},
        {"width": 128, "table_width": 16},
        {"width": 4096, "table_width": 64, "head_size": 128},
        {"width": 128, "table_width": 64, "interleaved": True},
        {"width": 5120, "table_width": 64, "interleaved": True, "head_size": 128},
        {"width": 5120, "table_width": 128, "interleaved": True, "head_size": 128, "per_column": True},
    ],
    ids=str,
)
def test_rotary_has_no_layout_conversion_or_spill(tmp_path, rope_options, is_small_batch):
    kernel = compile_kernel(make_rotary_spec(HOPPER, is_small_batch, **rope_options), HOPPER)
    assert get_stack_bytes(kernel, tmp_path) <= 64
    assert kernel.metadata.shared <= 512
    assert "ld.global.b16" not in kernel.asm["ptx"]


@pytest.mark.parametrize(("width", "is_small_batch"), [(128, False), (4096, True), (8192, False)])
def test_unrounded_sum_has_no_layout_conversion_or_spill(tmp_path, width, is_small_batch):
    x = torch.ones(8, 3, width, dtype=torch.bfloat16)
    quant = FP8(amax_bound=torch.ones(1), amax_floor=0.1)
    options = {"round_sum": False, "round_before_quant": False}
    kernel = compile_kernel(make_row_spec(HOPPER, is_small_batch, x, residual=x, quant=quant, **options), HOPPER)
    assert_exact_instructions(kernel, HOPPER)
    assert get_stack_bytes(kernel, tmp_path) <= 64
    assert kernel.metadata.shared <= 512


@pytest.mark.parametrize("target", [HOPPER, TARGETS[4]], ids=get_arch_name)
def test_transposed_loads_are_coalesced_across_rows(target):
    x, longer = (torch.ones(1536, rows, dtype=torch.bfloat16).T for rows in (9, 4096))
    kernel_spec = make_row_spec(target, False, x)
    assert kernel_spec == make_row_spec(target, False, longer)
    kernel = compile_kernel(kernel_spec, target)
    assert_exact_instructions(kernel, target)
    assert_shared_memory_fits(kernel, target)
    layout = re.search(r"(?:tt\.load|buffer_load) .*(#blocked\d*)>", kernel.asm["ttgir"])[1]
    assert re.search(rf"{layout} = .*threadsPerWarp = \[8, ", kernel.asm["ttgir"])


@pytest.mark.parametrize("width", [128, 4096, 8192])
def test_backward_is_pipelined_and_does_not_spill(tmp_path, width):
    kernel_spec, _ = make_backward_specs(HOPPER, "layer", width, ["weight", "bias"])
    kernel = compile_kernel(kernel_spec, HOPPER)
    assert get_stack_bytes(kernel, tmp_path) <= 64
    assert "cp.async" in kernel.asm["ptx"]
    assert_shared_memory_fits(kernel, HOPPER)


def assert_exact_instructions(kernel, target, allows_fma=False, uses_pdl=True):
    assert kernel.metadata.num_warps * target.warp_size <= 1024
    assert not re.search(r"\b(contract|fast|reassoc|afn|arcp) |fmuladd", kernel.asm["llir"])
    if target.backend == "cuda":
        ptx, ttir = kernel.asm["ptx"], kernel.asm["ttir"]
        if target == HOPPER:  # test_ieee_math.py checks these sequences exhaustively
            for sequence in (ieee_math.SQRT_PTX, ieee_math.RECIPROCAL_PTX, ieee_math.DIVIDE_PTX):
                ptx = re.sub(re.sub(r"\\\$\d", r"%\\w+", re.escape(sequence.value)), "", ptx)
        # Activations use explicit FMAs. So does the FP4 encoder, but with factors of 4 and 1/2, which are exact.
        for factor in set(re.findall(r"math\.fma %\w+, (%\w+),", ttir)):
            assert allows_fma or re.search(rf"{factor} = arith.constant dense<(4.000000e\+00|5.000000e-01)>", ttir)
            ptx = ptx.replace("fma.rn.f32", "")
        assert not re.search(r"fma\.|\.approx|div\.full|(add|sub|mul|cvt)[.\w]*\.ftz", ptx)
        assert (target.arch >= 90 and uses_pdl) == ("griddepcontrol.wait" in ptx)
        assert ptx.find("griddepcontrol.wait") < ptx.index("ld.global")
    else:
        assert re.search(r"float_denorm_mode_32 3", kernel.asm["amdgcn"])  # subnormals are kept
        assert_preserves_negative_zero(kernel)


@pytest.mark.parametrize("is_small_batch", [True, False])
@pytest.mark.parametrize("width", [64, 128, 576, 769, 2880, 5120, 16384])
def test_norms_have_no_layout_conversion_or_spill(tmp_path, width, is_small_batch):
    """A layout conflict makes Triton replicate rows in each thread, or convert them through shared memory."""
    kernel = compile_case(Case("add-layer", (8, width)), HOPPER, is_small_batch)
    assert get_stack_bytes(kernel, tmp_path) <= 64
    assert kernel.metadata.shared <= 512
    if width % 8 == 0 and not is_small_batch:  # small batches and these two widths have more threads, so narrower loads
        assert f"ld.global.v{2 if width in (2880, 5120) else 4}.b32" in kernel.asm["ptx"]
    sass = kernel.asm["sass"]  # the PDL wait is predicated, and ptxas must hoist no load above it
    assert sass.index("ACQBULK") < sass.index("LDG")


@pytest.mark.parametrize("is_small_batch", [True, False])
@pytest.mark.parametrize("name", ["add-layer", "add-rms+fp8", "rms+fp8-group", "mxfp4", "silu-mul+fp8"])
def test_row_count_is_not_compiled_in(name, is_small_batch):
    cases = [Case(name, (rows, 4096)) for rows in (1, 3, 16, 17, 1000, 2**31 - 1 if name != "mxfp4" else 2**30)]
    assert len({kernel_spec for case in cases for kernel_spec in make_case_specs(case, HOPPER, is_small_batch)}) == 1


@pytest.mark.parametrize("is_small_batch", [True, False])
@pytest.mark.parametrize("width", [128, 768, 5120])
@pytest.mark.parametrize("name", ["layer-modulated+fp8", "rms+fp8-group", "layer-modulated+nvfp4"])
def test_quantizers_have_no_layout_conversion_or_spill(tmp_path, name, width, is_small_batch):
    kernel = compile_case(Case(name, (8, width)), HOPPER, is_small_batch)
    assert get_stack_bytes(kernel, tmp_path) <= 64
    assert kernel.metadata.shared <= 512
