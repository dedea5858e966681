"""`patch` on small random diffusers models."""

import copy

import diffusers
import pytest
import torch

import isonorm
from support.assertions import assert_bitwise_equal
from support.operators import OperatorRecorder
from support.tensors import BF16, FP32, randn

WAN = {"num_attention_heads": 4, "attention_head_dim": 24, "in_channels": 4, "out_channels": 4, "text_dim": 16}
WAN |= {"freq_dim": 16, "ffn_dim": 200, "num_layers": 2, "rope_max_seq_len": 8}
VARIANTS = {
    "text to video": {},
    "image to video": {"image_dim": 8, "added_kv_proj_dim": 96},
    "per token": {},
    "fused projections": {"cross_attn_norm": False},
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def build_model(model_class, device, **config):
    torch.manual_seed(0)
    model = model_class(**config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) / 4)
    return model.to(device)


def build_wan(variant, device="cpu", dtype=FP32):
    """Return the model and its inputs."""
    model = build_model(diffusers.WanTransformer3DModel, device, **WAN | VARIANTS[variant])
    if variant == "fused projections":
        model.fuse_qkv_projections()
    for name, parameter in model.named_parameters():  # as `from_pretrained` does
        if not any(submodule in name.split(".") for submodule in model._keep_in_fp32_modules):
            parameter.data = parameter.data.to(dtype)
    timestep = torch.arange(2 * 36).view(2, 36) * 13 if variant == "per token" else torch.tensor([999, 20])
    video, text, image = (
        randn(*shape, dtype=dtype, device=device) for shape in [(2, 4, 3, 6, 8), (2, 512, 16), (2, 5, 8)]
    )
    return model, (video, timestep.to(device), text, image if variant == "image to video" else None)


def compute_relative_error(y, exact):
    return float(torch.dist(y.float(), exact) / exact.norm())


def list_operator_names(model, inputs):
    with OperatorRecorder() as calls:
        model(*inputs)
    return [str(operator).split(".")[1] for operator, _ in calls.seen]


@pytest.mark.parametrize("variant", VARIANTS)
def test_wan_is_reproduced_with_each_block_fused(device, variant):
    model, inputs = build_wan(variant, device)
    expected, report = model(*inputs).sample, isonorm.patch(model)
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-4, atol=1e-4)
    assert list(report.left) == [""]
    # Four passes over the residual stream, and the norms of two Qs and two Ks. An image brings a third K.
    images = variant == "image to video"
    assert list_operator_names(model, inputs) == ["rows"] * (2 * (8 + images) + 1 + 2 * images)
    report.undo()
    assert_bitwise_equal(model(*inputs).sample, expected)


@pytest.mark.parametrize("variant", ["text to video", "per token"])
def test_16_bit_wan_is_as_accurate_and_fp8_comes_straight_from_the_norms(device, variant):
    model, inputs = build_wan(variant, device, BF16)
    exact = copy.deepcopy(model).float()(*(t.float() if t is not None else t for t in inputs)).sample
    unpatched, report = compute_relative_error(model(*inputs).sample, exact), isonorm.patch(model)
    assert compute_relative_error(model(*inputs).sample, exact) < 1.1 * unpatched
    report.undo()

    isonorm.patch(model, fp8=True)
    fused, names = model(*inputs).sample, list_operator_names(model, inputs)
    assert unpatched < compute_relative_error(fused, exact) < 2**-4  # the rounding of one FP8 value
    assert (names.count("linear"), names.count("rows")) == (
        2 * 5,
        2 * (8 + 5) + 1,
    )  # only weights are quantized separately

    # A hook gets a tensor, which its linear layers then quantize.
    input_types = []
    for submodule in (model.blocks[0].attn1, model.blocks[1].ffn, model.blocks[1].attn2.to_q):
        submodule.register_forward_pre_hook(lambda _, arguments: input_types.append(type(arguments[0])))
    assert_bitwise_equal(model(*inputs).sample, fused)
    assert input_types == [torch.Tensor] * 3


def test_hooks_on_norms_and_other_processors_are_honoured():
    from diffusers.models.transformers.transformer_wan import WanAttnProcessor

    class Doubling(WanAttnProcessor):
        def __call__(self, attn, hidden_states, context, mask, rotary_emb):
            return super().__call__(attn, hidden_states, context, mask, tuple(2 * table for table in rotary_emb))

    model, inputs = build_wan("text to video")
    model.blocks[0].attn1.set_processor(Doubling())
    for norm in (model.blocks[0].norm3, model.blocks[1].attn1.norm_k):
        norm.register_forward_hook(lambda _, __, y: y + 1)
    expected = model(*inputs).sample
    isonorm.patch(model)
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["norm1", "norm2", "norm3", "attn1.norm_q", "attn1.norm_k"])
def test_any_norm_may_have_been_removed(name):
    model, inputs = build_wan("text to video")
    model.blocks[0].set_submodule(name, torch.nn.Identity())
    expected = model(*inputs).sample
    isonorm.patch(model)
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fp8", [False, True])
def test_diffusers_own_hooks_can_be_added_afterwards(fp8):
    model, inputs = build_wan("text to video")
    for parameter in model.parameters():  # so that storing them in 16 bits changes nothing
        parameter.copy_(parameter.bfloat16())
    isonorm.patch(model, fp8=fp8)
    expected = model(*inputs).sample
    model.enable_layerwise_casting(BF16, FP32)
    assert_bitwise_equal(model(*inputs).sample, expected)


def test_patched_wan_compiles_with_fullgraph_is_copied_and_trains(device):
    unpatched, inputs = build_wan("per token", device)
    isonorm.patch(model := copy.deepcopy(unpatched))
    expected = model(*inputs).sample
    assert_bitwise_equal(copy.deepcopy(model)(*inputs).sample, expected)
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(model(*inputs).sample, expected)

    with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        gradients = [
            torch.autograd.grad(each(*inputs).sample.square().sum(), each.parameters()) for each in (model, unpatched)
        ]
    for actual, expected_grad in zip(*gradients, strict=True):
        assert torch.dist(actual, expected_grad) <= 1e-3 * expected_grad.norm() + 1e-5


def test_fp8_is_refused_for_other_models_before_anything_changes():
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    with pytest.raises(ValueError, match="this model has none"):
        isonorm.patch(model, fp8=True)
    assert "forward" not in vars(model[0])


def build_flux(device):
    sizes = {"attention_head_dim": 24, "num_attention_heads": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    config = sizes | {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (8, 8, 8)}
    shapes = (2, 12, 4), (2, 5, 16), (2, 8), (2,), (12, 3), (5, 3)
    return build_model(diffusers.FluxTransformer2DModel, device, **config), [
        randn(*s, dtype=FP32, device=device) for s in shapes
    ]


def build_sd3(device):
    sizes = {"attention_head_dim": 24, "num_attention_heads": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    config = sizes | {"sample_size": 8, "in_channels": 4, "num_layers": 2, "caption_projection_dim": 96}
    model = build_model(
        diffusers.SD3Transformer2DModel, device, **config, qk_norm="rms_norm", dual_attention_layers=(0,)
    )
    return model, [randn(*shape, dtype=FP32, device=device) for shape in [(2, 4, 8, 8), (2, 5, 16), (2, 8), (2,)]]


@pytest.mark.parametrize("build_case", [build_flux, build_sd3])
def test_other_models_get_their_norms_replaced(device, build_case):
    model, inputs = build_case(device)
    expected, report = model(*inputs).sample, isonorm.patch(model)
    norms = {name for name, m in model.named_modules() if "Norm" in type(m).__name__ and not list(m.children())}
    assert set(report.replaced) == norms
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-4, atol=1e-4)
