"""Tests against the released vLLM, where it is installed beside isonorm."""

import inspect

import pytest
import torch

from isonorm import Quantized
from isonorm.compat import flashinfer as flashinfer_shim
from isonorm.compat import vllm as vllm_shim
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.engine_checks import EPS, TOKENS, WIDTH, assert_decoder_layer_matches, run_with_plugin_disabled
from support.operators import OperatorRecorder
from support.tensors import BF16, FP32, get_stored_tensors, randn

pytest.importorskip("vllm")


@pytest.fixture(params=["all", "none"])
def engine(request, monkeypatch):
    """vLLM's layers, with its custom operators on, and off as under Inductor."""
    monkeypatch.setenv("VLLM_PLUGINS", "isonorm")
    from vllm import config, plugins
    from vllm.model_executor.layers import layernorm
    from vllm.model_executor.layers.quantization import input_quant_fp8

    plugins.load_general_plugins()
    engine_config = config.VllmConfig(
        device_config=config.DeviceConfig("cpu"),
        compilation_config=config.CompilationConfig(custom_ops=[request.param]),
    )
    with config.set_current_vllm_config(engine_config), torch.inference_mode():
        yield type("Engine", (), vars(layernorm) | vars(input_quant_fp8))


def test_plugin_is_inactive_unless_enabled():
    program = (
        "from vllm import plugins; from vllm.model_executor import custom_op; plugins.load_general_plugins();"
        "assert 'isonorm' in plugins.load_plugins_by_group('vllm.general_plugins');"
        "print(len(custom_op.op_registry_oot))"
    )
    assert run_with_plugin_disabled("VLLM_PLUGINS", program) == "0"


@pytest.mark.parametrize("token_count", TOKENS)
def test_decoder_layer(engine, device, token_count):
    norms = [engine.RMSNorm(WIDTH, EPS, dtype=BF16).to(device) for _ in range(2)]
    quantize = engine.QuantFP8(False, engine.GroupShape.PER_TOKEN, num_token_padding=17)
    assert [layer.name for layer in (norms[0], quantize)] == ["rms_norm", "quant_fp8"]
    scheme = {"pad_rows": 17, "amax_floor": 1 / 512}
    assert_decoder_layer_matches(norms[0], quantize, norms[1], token_count, device, scheme, round_before_weight=True)


@pytest.mark.parametrize("name", ["RMSNorm", "GemmaRMSNorm"])
def test_norms_have_the_native_rounding_points(engine, name):
    norm, (x, residual) = getattr(engine, name)(WIDTH).to(BF16), randn(2, 64, WIDTH)
    norm.weight.data = randn(WIDTH, seed=1)
    with OperatorRecorder() as calls:
        outputs = norm(x, residual)
    assert len(calls.seen) == 1
    for actual, native in zip(outputs, norm.forward_native(x, residual), strict=True):
        assert (actual != native).float().mean() < 1e-3


def test_static_and_group_quantizers(engine):
    x, scale, shapes = randn(6, WIDTH), torch.tensor([0.3]), engine.GroupShape
    static = engine.QuantFP8(True, shapes.PER_TENSOR)(x, scale)
    assert_bitwise_equal(get_stored_tensors(Quantized(*static)), quant_spec.quantize(x, "FP8", scale=scale))
    groups = engine.QuantFP8(False, shapes(1, 128), column_major_scales=True)(x)
    assert_bitwise_equal(get_stored_tensors(Quantized(*groups)), quant_spec.quantize(x, "FP8", per=128))
    assert groups[1].stride() == (1, 6)


def test_var_hidden_size_falls_back_to_vllm(engine):
    x = randn(4, WIDTH, dtype=FP32)
    y = engine.RMSNorm(WIDTH, EPS, var_hidden_size=128)(x)
    torch.testing.assert_close(y[:, :128], spec.evaluate("rms_norm", x[:, :128]))


def test_layers_compile_without_a_graph_break(engine):
    norm, quantize = engine.RMSNorm(WIDTH, dtype=BF16), engine.QuantFP8(False, engine.GroupShape.PER_TOKEN)

    def layer(x, residual):
        y, h = norm(x, residual)
        return *quantize(y), h

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for token_count in (16, 17):
        assert_bitwise_equal(compiled(*randn(2, token_count, WIDTH)), layer(*randn(2, token_count, WIDTH)))


def get_parameters(function):
    all_parameters = inspect.signature(function).parameters.values()
    return [
        (p.name, p.kind, p.default) for p in all_parameters if p.kind != p.VAR_POSITIONAL and p.name != "nvfp4_4over6"
    ]


def test_signatures_are_those_of_the_released_packages():
    import flashinfer
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    compared_count = 0
    for shim, modules in ((vllm_shim, (_custom_ops, fp8_utils)), (flashinfer_shim, (flashinfer.norm, flashinfer))):
        for name, actual in inspect.getmembers(shim, inspect.isfunction):
            expected = next((vars(module)[name] for module in modules if name in vars(module)), None)
            if expected and actual.__module__.startswith(shim.__name__):
                assert get_parameters(actual)[: len(get_parameters(expected))] == get_parameters(expected), name
                compared_count += 1
    assert compared_count >= 24
