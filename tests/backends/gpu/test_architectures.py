"""Architecture-specific behaviour of every operation's kernels."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

from isonorm import FP8, INT8
from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.bench.cases import Case
from isonorm.ops.rowwise.gpu import backward_config, signature
from support.attention_cases import make_attention_specs
from support.compilation import (
    TARGETS,
    assert_preserves_negative_zero,
    make_case_specs,
    make_linear_spec,
    make_row_spec,
)
from support.problems import build_backward_problem


def make_rms_norm_spec(target, dtype, **options):
    return make_row_spec(target, True, torch.ones(8, 3, 64, dtype=dtype), **options)


def make_backward_spec(target, dtype):
    x = torch.ones(64, 64, dtype=dtype)
    params, _, problem = build_backward_problem("rms", "x", x=x, dy=x, statistics=torch.ones(64, 4))
    return backward_config.make_launches(params, problem.split_rows(9), target)[0].spec


FLOAT16_KERNELS = {
    "rms_norm": lambda target: make_rms_norm_spec(target, torch.float16),
    "round_before_weight": lambda target: make_rms_norm_spec(target, torch.float16, round_before_weight=True),
    "quantizer": lambda target: make_rms_norm_spec(target, torch.float16, quant=FP8()),
    "silu_mul": lambda target: make_case_specs(Case("silu-mul", (8, 64), torch.float16), target, True)[0],
    "backward": lambda target: make_backward_spec(target, torch.float16),
    "linear": lambda target: make_linear_spec(target, torch.float16, FP8(), torch.float16),
    "attention": lambda target: make_attention_specs(target, torch.float16, 16)[0],
}


@pytest.mark.parametrize("name", FLOAT16_KERNELS)
def test_float16_results_preserve_negative_zero_on_gfx1151(name):
    assert_preserves_negative_zero(compile_kernel(FLOAT16_KERNELS[name](TARGETS[6]), TARGETS[6]))


TURING = GPUTarget("cuda", 75, 32)
AMPERE_KERNELS = {
    "rms_norm": lambda: make_rms_norm_spec(TURING, torch.bfloat16),
    "quantizer": lambda: make_rms_norm_spec(TURING, torch.bfloat16, quant=FP8()),
    "silu_mul": lambda: make_case_specs(Case("silu-mul", (8, 64)), TURING, True)[0],
    "qk": lambda: signature.make_qk_kernel_spec(
        *(make_rms_norm_spec(TURING, t) for t in (torch.float16, torch.bfloat16))
    ),
    "backward": lambda: make_backward_spec(TURING, torch.bfloat16),
    "linear": lambda: make_linear_spec(TURING, INT8(), INT8(), torch.float16),
}


@pytest.mark.parametrize("name", AMPERE_KERNELS)
def test_sm_75_gets_one_error_and_no_compiler_output(capfd, name):
    with pytest.raises(NotImplementedError, match="requires sm_80 or later, but this GPU is sm_75"):
        compile_kernel(AMPERE_KERNELS[name](), TURING)
    assert capfd.readouterr() == ("", "")


def test_sm_75_compiles_what_needs_no_later_instruction():
    bias = torch.ones(64, dtype=torch.bfloat16)
    for kernel_spec in (
        make_rms_norm_spec(TURING, torch.float16, bias=bias, quant=INT8()),
        make_backward_spec(TURING, torch.float16),
        make_linear_spec(TURING, torch.bfloat16, INT8(), torch.bfloat16),
    ):
        assert ".target sm_75" in compile_kernel(kernel_spec, TURING).asm["ptx"]
