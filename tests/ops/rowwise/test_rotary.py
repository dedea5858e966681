"""Rotary embedding: unfused, fused after a norm, and on queries and keys together."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isonorm
from isonorm import FP8, Rope, qk_rms_norm, qk_rotary, rotary
from isonorm.audit.inputs import make_edge_case_rows
from support import oracle, spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, FP32, draw_strided_view, move_arguments, randn

# (row width, head size, table width, options). Each takes a different code path to a column's partner.
STYLES = {
    "halves in two tiles": (128, None, 64, {}),
    "halves, per column": (64, None, 64, {"per_column": True}),
    "partial halves": (80, None, 10, {}),
    "halves across heads": (1024, 128, 64, {}),
    "halves across tiles": (1152, 96, 48, {}),
    "interleaved": (128, None, 64, {"interleaved": True}),
    "partial interleaved across tiles": (1152, 72, 18, {"interleaved": True, "per_column": True}),
    "interleaved across heads": (5120, 128, 128, {"interleaved": True, "per_column": True}),
    "one pair": (2, None, 1, {"interleaved": True}),
}


def make_tables(*shape, dtype=FP32, device="cpu"):
    angles = 3 * randn(*shape, dtype=FP32, device=device, seed=7)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def make_rope_options(name, *leading_shape, **table_options):
    width, head_size, table_width, options = STYLES[name]
    return width, make_tables(*leading_shape, table_width, **table_options) | options | {"head_size": head_size}


@pytest.mark.parametrize("interleaved", [False, True])
def test_matches_complex_multiplication(device, interleaved):
    x, tables = randn(5, 3, 80, dtype=FP32, device=device), make_tables(5, 1, 24, device=device)
    y = rotary(x, Rope(**tables, interleaved=interleaved))
    torch.testing.assert_close(y.cpu().double(), oracle.rotary(x, **tables, interleaved=interleaved), rtol=0, atol=1e-6)


@pytest.mark.parametrize("style", STYLES)
def test_matches_the_spec_unfused_fused_in_place_and_batched(device, style):
    width, options = make_rope_options(style, 1, 16)
    x, weight, rope = (
        make_edge_case_rows((1, 16, width), BF16, 0),
        randn(width),
        Rope(**move_arguments(device, options)),
    )
    normed = spec.evaluate("rms_norm", x, weight=weight)
    expected, x, weight = spec.apply_rotary(normed, **options), x.to(device), weight.to(device)
    assert_bitwise_equal(rotary(normed.to(device), rope), expected)
    assert_bitwise_equal(isonorm.rms_norm(x, weight, rope=rope), expected)
    batched = x.repeat(2**22 // x.numel() if width > 2 else 2, 1, 1)
    isonorm.rms_norm(batched, weight, rope=rope, out=batched)
    assert_bitwise_equal(batched.cpu(), expected.expand_as(batched))


@pytest.mark.parametrize("style", ["partial halves", "interleaved"])
def test_fused_between_a_modulated_layer_norm_and_quantization(device, style):
    width, options = make_rope_options(style, 16, dtype=FP16)
    x, rope = make_edge_case_rows((16, width), FP16, 0).to(device), Rope(**move_arguments(device, options))
    parameters = {name: randn(width, device=device, seed=len(name)) for name in ("weight", "bias", "mod_scale")}
    y, unquantized = rotary(isonorm.layer_norm(x, **parameters), rope), torch.empty_like(x)
    fused = isonorm.layer_norm(x, **parameters, rope=rope, quant=FP8(), unquantized_out=unquantized)
    assert_bitwise_equal((fused, unquantized), (isonorm.quantize(y, FP8()), y))
    assert_bitwise_equal(rotary(x, rope, quant=FP8("tensor")), isonorm.quantize(rotary(x, rope), FP8("tensor")))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_index_the_tables_and_out_of_range_gives_nan(device, dtype):
    x, cache = (
        randn(6, 4, 64, device=device),
        torch.cat(list(make_tables(50, 16, dtype=BF16, device=device).values()), -1),
    )
    cos, sin = cache.chunk(2, -1)
    positions = torch.tensor([[49], [0], [7], [7], [50], [-1]], dtype=dtype, device=device)
    y = rotary(x, Rope(cos, sin, positions))
    assert_bitwise_equal(y[:4], rotary(x[:4], Rope(cos[positions[:4]], sin[positions[:4]])))
    assert y[4:, :, :32].isnan().all()
    assert_bitwise_equal(y[..., 32:], x[..., 32:])


@given(data=st.data())
def test_stride_and_alignment_invariance(device, data):
    _, options = make_rope_options(data.draw(st.sampled_from(["halves in two tiles", "interleaved"])), 3, 1)
    x, style = randn(3, 2, 128), data.draw(st.sampled_from(["padded", "any"]))
    views = {name: draw_strided_view(data.draw, options[name], device, style) for name in ("cos", "sin")}
    assert_bitwise_equal(
        rotary(draw_strided_view(data.draw, x, device, style), Rope(**options | views)),
        spec.apply_rotary(x, **options),
    )


@pytest.mark.parametrize("token_count", [0, 1, 3000])
@pytest.mark.parametrize("across_heads", [False, True])
def test_q_and_k_in_place_on_a_packed_buffer(device, across_heads, token_count):
    qkv = randn(token_count, 12, 128, device=device)
    positions, original = torch.arange(token_count, device=device).flip(0)[:, None] % 99, qkv.clone()
    q, k, v = qkv.split([8, 2, 2], 1)
    if across_heads:
        q, k, positions = q.flatten(1), k.flatten(1), positions[:, 0]
    rope = Rope(**make_tables(99, 64, device=device), positions=positions, head_size=128)
    weights = [randn(tensor.shape[-1], device=device, seed=seed) for seed, tensor in enumerate((q, k))]
    expected = tuple(rotary(isonorm.rms_norm(*pair, 1e-5), rope) for pair in zip((q, k), weights, strict=True))
    assert_bitwise_equal(qk_rotary(*qk_rms_norm(q, k, *weights, 1e-5), rope), expected)
    qk_rms_norm(q, k, *weights, 1e-5, rope=rope, q_out=q, k_out=k)
    assert_bitwise_equal((q, k, v), (*expected, original[:, 10:]))


def test_batch_stride_past_2_to_the_31(device):
    width, options = make_rope_options("interleaved across heads", 1, 3, device=device)
    x, weight, rope = randn(2, 3, width, device=device), randn(width, device=device), Rope(**options)
    buffer = torch.empty(2**31 + 16 * width, dtype=BF16, device=device)
    q, k = (buffer.as_strided(x.shape, (2**31 + 64, 3 * width, 1), start).copy_(x) for start in (0, width))
    qk_rms_norm(q, k, weight, weight, rope=rope, q_out=q, k_out=k)
    assert_bitwise_equal((q, k), (isonorm.rms_norm(x, weight, rope=rope),) * 2)


INVALID_CALLS = [
    (lambda x, table: rotary(x, None), TypeError, "rope must be a Rope.*, got NoneType"),
    (lambda x, table: isonorm.rms_norm(x, rope=(table, table)), TypeError, "rope must be a Rope.*, got tuple"),
    (lambda x, table: Rope(table, table, interleaved="yes"), TypeError, "interleaved must be .*, got 'yes'"),
    (lambda x, table: Rope(table, table, head_size=0), ValueError, "head_size must be .*, got 0"),
    (lambda x, table: rotary(x, Rope(table, table, head_size=24)), ValueError, "must have whole heads of an even size"),
    (lambda x, table: rotary(x.repeat(1, 1, 257), Rope(table, table)), ValueError, "at most 16384 columns"),
    (lambda x, table: rotary(x, Rope(table.double(), table)), TypeError, "cos must have dtype .*, got torch.float64"),
    (
        lambda x, table: rotary(x, Rope(table, table[:2])),
        ValueError,
        r"sin must have the shape of cos, .*, got \(2, 1, 32\)",
    ),
    (lambda x, table: rotary(x, Rope(table[:, 0], table[:, 0])), ValueError, "with the same rank"),
    (lambda x, table: rotary(x, Rope(x, x)), ValueError, "pass per_column=True"),
    (
        lambda x, table: rotary(x, Rope(table[..., :3], table[..., :3], per_column=True)),
        ValueError,
        "must cover an even number",
    ),
    (lambda x, table: rotary(x, Rope(table[:, 0], table[:, 0], table[..., 0])), TypeError, "positions must have dtype"),
    (
        lambda x, table: rotary(x, Rope(table[:, 0], table[:, 0], table[:, 0, 0].int())),
        ValueError,
        r"positions must broadcast .*, got shape \(4,\)",
    ),
    (
        lambda x, table: rotary(x, Rope(table[:0, 0], table[:0, 0], table[..., 0].int())),
        ValueError,
        "with a row per position",
    ),
    (lambda x, table: qk_rotary(x, x[:3], Rope(table, table)), ValueError, r"k\.shape\[:-1\], \(3, 4\)"),
    (lambda x, table: qk_rms_norm(x, x.half()), TypeError, "k must have q's dtype .* got torch.float16"),
    (lambda x, table: qk_rms_norm(x, x, None, table), ValueError, "k_weight must broadcast to the shape of k"),
    (lambda x, table: qk_rms_norm(x[:, :2], x[:, 1:], q_out=x[:, :2]), ValueError, "q_out overlaps k"),
]


@pytest.mark.parametrize(("call", "error", "message"), INVALID_CALLS, ids=[row[2] for row in INVALID_CALLS])
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 4, 64), randn(4, 1, 32))
