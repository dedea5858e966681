"""Gradients match float64, input gradients match the spec bitwise, and unsupported derivatives raise."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import isonorm
from isonorm import FP8, INT8, Rope
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from support import oracle, spec
from support.assertions import assert_bitwise_equal, assert_thread_count_invariant
from support.tensors import BF16, FP16, FP32, as_tuple, randn


def compute_gradients(function, tensors, grad_outputs=None):
    """Return the gradient of each of `tensors`, by name. `grad_outputs` defaults to random values."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    results = as_tuple(function(**leaves))
    grad_outputs = grad_outputs or [randn(*y.shape, seed=90 + index) for index, y in enumerate(results)]
    pairs = [(y, dy.to(y.device, y.dtype)) for y, dy in zip(results, grad_outputs, strict=True) if dy is not None]
    outputs, grad_outputs = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), grad_outputs, materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))


def assert_gradients_close(device, function, reference, shapes, grad_outputs=None, dtypes=None, tolerance=2e-5):
    """Compare the gradients of `function` with those of `reference` in float64. Return the inputs and gradients."""
    dtypes = dtypes or {}
    tensors = {
        name: randn(*shape, dtype=dtypes.get(name, FP32), seed=seed).to(device)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    actual = compute_gradients(function, tensors, grad_outputs)
    expected = compute_gradients(
        reference, {name: tensor.cpu().double() for name, tensor in tensors.items()}, grad_outputs
    )
    for name, gradient in actual.items():
        assert (gradient.shape, gradient.dtype) == (tensors[name].shape, tensors[name].dtype)
        assert torch.dist(gradient.cpu(), expected[name]) <= tolerance * expected[name].norm(), name
    return tensors, actual


def compute_reference_add_norm(
    subtract_mean, x, residual, gate=1, gate_bias=0, mod_scale_bias=0, mod_shift_bias=0, **parameters
):
    h = residual + (gate + gate_bias) * x
    for name, bias in (("mod_scale", mod_scale_bias), ("mod_shift", mod_shift_bias)):
        if name in parameters:
            parameters[name] = parameters[name] + bias
    return oracle.norm(h, subtract_mean=subtract_mean, eps=1e-6, **parameters), h


NORM_SHAPES = {
    "1-D": {"x": (96,), "weight": (96,)},
    "no parameters": {"x": (5, 1000)},
    "many rows": {"x": (3001, 200), "weight": (200,), "mod_shift": ()},
    "heads": {"x": (2, 37, 5, 64), "weight": (5, 64)},
    "per token": {"x": (2, 300, 1536), "weight": (1536,), "mod_scale": (2, 300, 1536), "mod_shift": (300, 1)},
    "wide": {"x": (2, 3, 20000), "weight": (20000,), "mod_scale": (2, 1, 20000)},
}


@pytest.mark.parametrize("shapes", NORM_SHAPES.values(), ids=NORM_SHAPES)
@pytest.mark.parametrize("function", ["rms_norm", "layer_norm"])
def test_norms(device, function, shapes):
    shapes = shapes | ({"bias": shapes["weight"]} if function == "layer_norm" and "weight" in shapes else {})
    options = {"eps": 1e-6, "weight_offset": float("weight" in shapes)}
    operation = functools.partial(getattr(isonorm, function), **options)
    reference = functools.partial(oracle.norm, subtract_mean=function == "layer_norm", **options)
    tensors, actual = assert_gradients_close(device, operation, reference, shapes)
    assert_bitwise_equal(tuple(compute_gradients(operation, tensors).values()), tuple(actual.values()))


@pytest.mark.parametrize("used_outputs", ["both", "y", "h"])
@pytest.mark.parametrize("per_token", [False, True])
def test_gated_residual_and_modulation(device, per_token, used_outputs):
    shape, names = (2, 70, 256), ("gate", "mod_scale", "mod_shift")
    shapes = {"x": shape, "residual": shape} | dict.fromkeys(names, shape if per_token else (2, 1, 256))
    shapes |= {f"{name}_bias": (256,) for name in names if per_token}
    grad_outputs = [
        randn(*shape, seed=90 + index) if used_outputs in ("both", name) else None for index, name in enumerate("yh")
    ]
    operation = functools.partial(isonorm.add_layer_norm, eps=1e-6)
    assert_gradients_close(device, operation, functools.partial(compute_reference_add_norm, True), shapes, grad_outputs)


@pytest.mark.parametrize("residual_dtype", [BF16, FP32])
def test_16_bit_residual_norm(device, residual_dtype):
    shapes, dtypes = {"x": (70, 512), "residual": (70, 512), "weight": (512,)}, {"x": BF16, "weight": BF16}
    operation, reference = (
        functools.partial(isonorm.add_rms_norm, round_before_weight=True),
        functools.partial(compute_reference_add_norm, False),
    )
    assert_gradients_close(device, operation, reference, shapes, None, dtypes | {"residual": residual_dtype}, 2**-8)


def test_gated_add(device):
    shapes = {"x": (2, 9, 100), "residual": (2, 9, 100), "gate": (2, 1, 100)}
    assert_gradients_close(device, isonorm.gated_add, lambda x, residual, gate: residual + gate * x, shapes)


ACTIVATIONS = [("silu_mul", {}), ("gelu_mul", {}), ("gelu_mul", {"approximate": "tanh"})]


@pytest.mark.parametrize("up_shape", [(9, 1100), (1100,)])
@pytest.mark.parametrize(("function", "options"), ACTIVATIONS)
def test_activations(device, function, options, up_shape):
    def compute_reference(x, up):
        return oracle.activation(function, 3 * x, **options) * up

    operation = getattr(isonorm, function)
    assert_gradients_close(
        device, lambda x, up: operation(3 * x, up, **options), compute_reference, {"x": (9, 1100), "up": up_shape}
    )


@pytest.mark.parametrize(("function", "options"), ACTIVATIONS)
def test_activation_gradient_at_every_16_bit_value(device, function, options):
    x = torch.cat([torch.arange(-(2**15), 2**15).short().view(dtype).float() for dtype in (BF16, FP16)])
    operation, ones = functools.partial(getattr(isonorm, function), up=None, **options), torch.ones_like(x)
    gradient = compute_gradients(operation, {"x": x.to(device)}, [ones])["x"].cpu()
    assert_bitwise_equal(gradient, spec.compute_input_gradient(function, x, ones, **options))
    expected = compute_gradients(
        functools.partial(oracle.activation, function, **options), {"x": x.double().clamp(-1e3, 1e3)}, [ones]
    )
    torch.testing.assert_close(gradient.double(), expected["x"], rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("gate_first", [False, True])
def test_gated_norm(device, gate_first):
    def compute_reference(x, gate, weight):
        norm = functools.partial(oracle.norm, subtract_mean=False, eps=1e-6, weight=weight)
        return norm(F.silu(gate) * x) if gate_first else F.silu(gate) * norm(x)

    operation = functools.partial(isonorm.gated_rms_norm, gate_first=gate_first)
    assert_gradients_close(
        device, operation, compute_reference, {"x": (9, 4, 64), "gate": (9, 4, 64), "weight": (4, 64)}
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_qk_norm_and_rotary(device, interleaved):
    cos, sin = randn(2, 9, 1, 24, dtype=FP32, device=device)
    rope = Rope(cos, sin, interleaved=interleaved)

    def compute_reference(q, k, q_weight, k_weight):
        normed = (
            oracle.norm(x, subtract_mean=False, eps=1e-6, weight=weight) for x, weight in ((q, q_weight), (k, k_weight))
        )
        return tuple(oracle.rotary(y, cos, sin, interleaved) for y in normed)

    shapes = {"q": (9, 4, 64), "k": (9, 2, 64), "q_weight": (64,), "k_weight": (64,)}
    assert_gradients_close(device, functools.partial(isonorm.qk_rms_norm, rope=rope), compute_reference, shapes)

    # Rotation is linear for any tables, so its gradient at the identity matrix is its transpose.
    rope, identity = Rope(cos[0], sin[0], interleaved=interleaved, per_column=True), torch.eye(64, device=device)
    transpose = compute_gradients(functools.partial(isonorm.rotary, rope=rope), {"x": identity}, [identity])["x"]
    assert torch.equal(transpose, isonorm.rotary(identity, rope).T)


@pytest.mark.parametrize("width", [1, 50, 769, 5120, 140000])
@pytest.mark.parametrize(("function", "dtype"), [("rms_norm", FP32), ("layer_norm", BF16)])
def test_input_gradients_match_the_spec_and_are_batch_invariant(device, function, dtype, width):
    x, dy, weight = (
        make_edge_case_rows((16, width), dtype, 0),
        make_typical_rows((16, width), dtype, 1),
        make_typical_rows((width,), FP32, 2),
    )
    expected = spec.compute_input_gradient(function, x, dy, weight=weight)
    x, weight, repeat_count = x.to(device), weight.to(device), max(2**20 // x.numel(), 2)
    frozen_norm = functools.partial(getattr(isonorm, function), weight=weight)
    assert_bitwise_equal(compute_gradients(frozen_norm, {"x": x[9]}, [dy[9]])["x"], expected[9])
    batched = compute_gradients(
        getattr(isonorm, function), {"x": x.repeat(repeat_count, 1), "weight": weight}, [dy.repeat(repeat_count, 1)]
    )
    assert_bitwise_equal(batched["x"], expected.repeat(repeat_count, 1))


@pytest.mark.parametrize("exponent", [-120, 120])
def test_rescale_fallback(device, exponent):
    def scale_input(norm):
        return lambda x, weight: norm(x=(x + 50) * 2.0**exponent, weight=weight, eps=0.0)

    reference, shapes = (
        scale_input(functools.partial(oracle.norm, subtract_mean=True)),
        {"x": (5, 256), "weight": (256,)},
    )
    assert_gradients_close(device, scale_input(isonorm.layer_norm), reference, shapes)


def test_broadcast_strided_and_empty_grad_outputs(device):
    tensors = {"x": randn(40, 64, device=device), "weight": randn(64, device=device)}
    for dy in (randn(1, 1, device=device).expand(40, 64), randn(64, 40, device=device).T):
        strided, dense = (compute_gradients(isonorm.rms_norm, tensors, [view]) for view in (dy, dy.contiguous()))
        assert_bitwise_equal(strided["x"], dense["x"])
        torch.testing.assert_close(strided["weight"], dense["weight"])
    empty = compute_gradients(isonorm.rms_norm, tensors | {"x": tensors["x"][:0]})
    assert (empty["x"].shape, empty["weight"].tolist()) == ((0, 64), [0] * 64)


def test_gradients_are_thread_count_invariant():
    tensors = {"x": randn(3001, 200, dtype=FP32), "weight": randn(200, dtype=FP32)}
    assert_thread_count_invariant(lambda: tuple(compute_gradients(isonorm.rms_norm, tensors).values()))


def test_forward_with_grad_matches_inference_and_saves_only_h_and_statistics(device):
    x, residual, weight = randn(9, 512, device=device), randn(9, 512, device=device, seed=1), randn(512, device=device)
    expected, saved = isonorm.add_rms_norm(x, residual, weight), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y, h = isonorm.add_rms_norm(*(tensor.requires_grad_() for tensor in (x, residual, weight)))
    assert_bitwise_equal((y.detach(), h.detach()), expected)
    assert [tuple(tensor.shape) for tensor in saved] == [(512,), (9, 512), (9, 4)]
    assert saved[1].data_ptr() == h.data_ptr()


def test_linear(device):
    shapes = {"x": (2, 9, 96), "weight": (40, 96), "bias": (40,)}
    assert_gradients_close(device, isonorm.linear, lambda x, weight, bias: F.linear(x, weight, bias), shapes)
    frozen = isonorm.quantize(randn(40, 96, device=device), FP8())
    dequantized = frozen.dequantize().cpu().double()
    assert_gradients_close(device, lambda x: isonorm.linear(x, frozen), lambda x: x @ dequantized.T, {"x": (96,)})


def request_second_derivative(x, _):
    torch.autograd.grad(isonorm.rms_norm(x).sum(), x, create_graph=True)


def request_forward_derivative(x, _):
    with forward_ad.dual_level():
        isonorm.rms_norm(forward_ad.make_dual(x.detach(), x.detach()))


def differentiate_quantized_operand(x, weight):
    isonorm.linear(isonorm.rms_norm(x, quant=FP8()), weight).sum().backward()


UNSUPPORTED_CALLS = [
    (request_second_derivative, NotImplementedError, "cannot be differentiated again"),
    (request_forward_derivative, NotImplementedError, "no forward-mode derivatives"),
    (differentiate_quantized_operand, NotImplementedError, "a quantized operand of linear has no gradient"),
    (lambda x, _: isonorm.quantize(x, INT8()).dequantize().sum().backward(), NotImplementedError, "quantized results"),
    (lambda x, t: isonorm.rotary(t, Rope(x, t, per_column=True)).sum().backward(), NotImplementedError, "tables"),
    (lambda x, t: isonorm.rms_norm(x, out=t), RuntimeError, "require grad"),
    (lambda x, t: isonorm.rms_norm(t, out=x), RuntimeError, "outputs cannot be given"),
    (lambda x, t: torch.func.grad(lambda x: isonorm.rms_norm(x).sum())(t), RuntimeError, "functorch|again"),
]


@pytest.mark.parametrize(("call", "error", "message"), UNSUPPORTED_CALLS, ids=[row[2] for row in UNSUPPORTED_CALLS])
def test_unsupported_derivative_raises_with_a_cached_plan(device, call, error, message):
    x = randn(4, 64, device=device)
    isonorm.rms_norm(x)
    with pytest.raises(error, match=message):
        call(x.clone().requires_grad_(), x)
