"""`ISONORM_ONLY_NORMS=1`, against the released SGLang, where it is installed beside isonorm."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from isonorm import Quantized
from isonorm.compat import sglang as shim
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.engine_checks import EPS, TOKENS, WIDTH, assert_decoder_layer_matches, run_with_plugin_disabled
from support.operators import OperatorRecorder
from support.tensors import BF16, E4M3, FP32, get_stored_tensors, randn

pytest.importorskip("sglang")


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "isonorm")
    monkeypatch.setenv("ISONORM_ONLY_NORMS", "1")
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.quantization import fp8, fp8_utils

    with torch.inference_mode():
        yield SimpleNamespace(norms=layernorm, quantizers=fp8_kernel, linears=fp8_utils, methods=fp8)


def test_plugin_is_inactive_unless_enabled():
    program = (
        "from sglang.srt import plugins; plugins.load_plugins();"
        "assert 'isonorm' in plugins.load_plugins_by_group('sglang.srt.plugins');"
        "print(len(plugins.HookRegistry._hooks))"
    )
    assert run_with_plugin_disabled("SGLANG_PLUGINS", program) == "0"


def test_every_hook_finds_its_target(engine):
    """SGLang only logs a hook whose target is missing."""
    from sglang.srt.plugins import HookRegistry

    assert HookRegistry._patched == set(HookRegistry._hooks) != set()
    assert engine.linears.scaled_fp8_quant is engine.quantizers.scaled_fp8_quant


@pytest.mark.parametrize("token_count", TOKENS)
@pytest.mark.parametrize("platform", [None, "cuda", "hip", "aiter"])
def test_decoder_layer(engine, monkeypatch, device, platform, token_count):
    if platform:
        monkeypatch.setattr("sglang.kernels.fused_op._platform_key", lambda: platform)
    norms = [engine.norms.RMSNorm(WIDTH, EPS, weight_dtype=BF16).to(device) for _ in range(2)]

    def quantize(x):
        return engine.quantizers.scaled_fp8_quant(x, num_token_padding=17, use_per_token_if_dynamic=True)

    assert_decoder_layer_matches(norms[0], quantize, norms[1], token_count, device, {"pad_rows": 17})
    assert platform is None or norms[1]._forward_method.__name__ == f"forward_{platform}"


def test_rocm_without_aiter_no_longer_passes_six_arguments(engine, monkeypatch):
    """On that platform, SGLang binds vLLM's function, which takes four arguments."""
    monkeypatch.setattr(engine.norms, "_has_vllm_rms_norm", True)
    monkeypatch.setattr(engine.norms, "fused_add_rms_norm", lambda input, residual, weight, epsilon: None, False)
    norm, (x, residual) = engine.norms.RMSNorm(WIDTH, weight_dtype=BF16), randn(2, 17, WIDTH)
    with pytest.raises(TypeError, match="takes 4 positional arguments but 6 were given"):
        type(norm).forward_hip.__wrapped__(norm, x, residual)
    assert_bitwise_equal(
        norm.forward_hip(x, residual), spec.evaluate("add_rms_norm", x, residual=residual, round_sum=False)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"cast_x_before_out_mul": True}, {"fp32_residual": True}, {"override_orig_dtype": torch.float16}],
    ids=str,
)
def test_layer_has_the_native_rounding_points(engine, options):
    norm, (x, residual) = engine.norms.RMSNorm(WIDTH, weight_dtype=BF16, **options), randn(2, 64, WIDTH)
    norm.weight.data = randn(WIDTH, seed=1)
    for actual, native in zip(norm(x, residual), type(norm).forward_native.__wrapped__(norm, x, residual), strict=True):
        assert actual.dtype == native.dtype
        assert (actual != native).float().mean() < 1e-3


@pytest.mark.parametrize("name", ["GemmaRMSNorm", "Gemma3RMSNorm"])
def test_gemma_layers(engine, name):
    norm, (x, residual) = getattr(engine.norms, name)(WIDTH).to(BF16), randn(2, 17, WIDTH)
    norm.weight.data = weight = randn(WIDTH, seed=1)
    assert_bitwise_equal(norm(x), spec.evaluate("rms_norm", x, weight=weight, weight_offset=1))
    expected = spec.evaluate("add_rms_norm", x, residual=residual, weight=weight, weight_offset=1, round_sum=False)
    assert_bitwise_equal(norm(x, residual), expected)
    norm.forward_cuda(x, residual)
    assert_bitwise_equal((x, residual), expected)


@pytest.mark.parametrize("block_size", [None, [128, 128]])
def test_norms_quantize_for_the_same_linear_layers(engine, block_size):
    engine_config = engine.methods.Fp8Config(True, "dynamic" if block_size else "static", weight_block_size=block_size)
    linear = SimpleNamespace(quant_method=engine.methods.Fp8LinearMethod(engine_config), input_scale=torch.ones(1))
    y = engine.norms.RMSNorm(WIDTH, weight_dtype=BF16).forward_cuda(randn(3, WIDTH), quant_linear=linear)
    assert isinstance(y, tuple) == (engine.norms._fp8_static_input_scale(linear) is not None) == (block_size is None)


def test_the_engines_fp8_linear_layer_quantizes_with_isonorm(engine):
    x, weight = randn(3, WIDTH), randn(WIDTH, WIDTH).to(E4M3).t()
    options = {"cutlass_fp8_supported": False, "compressed_tensor_quant": True, "pad_output": True}
    with OperatorRecorder() as calls:
        y = engine.linears.apply_fp8_linear(x, weight, torch.ones(1), **options)
    assert len(calls.seen) == 1
    torch.testing.assert_close(shim.apply_fp8_linear(x, weight, torch.ones(1), **options), y, rtol=2**-7, atol=1e-4)


def test_group_quantizers(engine):
    x = randn(6, WIDTH)
    for name in ("per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8"):
        outputs = getattr(engine.quantizers, name)(x, 128, column_major_scales=True, scale_tma_aligned=True)
        assert_bitwise_equal(get_stored_tensors(Quantized(*outputs)), quant_spec.quantize(x, "FP8", per=128))
        assert outputs[1].stride() == (1, 8)


def test_var_hidden_size_falls_back_to_sglang(engine):
    x = randn(4, WIDTH, dtype=FP32)
    y = engine.norms.RMSNorm(WIDTH, EPS, var_hidden_size=128).forward_hip(x)
    torch.testing.assert_close(y[:, :128], spec.evaluate("rms_norm", x[:, :128]))


def test_signatures_are_those_of_the_released_package(engine):
    pairs = [(shim.RMSNorm, engine.norms.RMSNorm), (shim.RMSNorm.forward, engine.norms.RMSNorm.forward_cuda)]
    pairs.append((shim.apply_fp8_linear, engine.linears.apply_fp8_linear))
    for name in ("scaled_fp8_quant", "static_quant_fp8", "sglang_per_token_quant_fp8"):
        pairs.append((getattr(shim, name), getattr(engine.quantizers, name)))
    for actual, expected in pairs:
        assert list(inspect.signature(actual).parameters) == list(inspect.signature(expected).parameters)
