"""`patch` on single modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, FP32, randn

pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


def randomize_parameters(module):
    for seed, parameter in enumerate(module.parameters()):
        parameter.copy_(randn(*parameter.shape, dtype=FP32, seed=seed + 1))
    return module


class Misnamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.gamma, self.eps = nn.Parameter(torch.zeros(64)), nn.Parameter(torch.ones(64)), 1e-3

    def forward(self, values):
        return nn.functional.layer_norm(values.float(), (64,), self.gamma.float(), self.beta.float(), self.eps).type_as(
            values
        )


@pytest.mark.parametrize(
    ("build_module", "description"),
    [
        (lambda: LlamaRMSNorm(64), "RMSNorm, eps 1e-06, rounded to the input's dtype before the weight"),
        (lambda: T5LayerNorm(64), "RMSNorm, eps 1e-06, rounded to the weight's dtype before the weight"),
        (lambda: Olmo2RMSNorm(64, 1e-5), "RMSNorm, eps 1e-05"),
        (lambda: Gemma3RMSNorm(64), "RMSNorm, eps 1e-06, 1 + weight"),
        (lambda: CohereLayerNorm((4, 64)), "LayerNorm, eps 1e-05"),
        (lambda: OlmoLayerNorm(64), "LayerNorm, eps 1e-05, no weight"),
        (Misnamed, "LayerNorm, eps 0.001"),
    ],
)
def test_patch_reproduces_each_family(device, build_module, description):
    for x_dtype, weight_dtype in [(FP16, FP16), (BF16, FP32), (FP32, FP16)]:
        module = randomize_parameters(build_module()).to(device, weight_dtype)
        x = randn(50, 4, 64, dtype=x_dtype, device=device) + 1
        expected = module(x)
        assert isonorm.patch(module).replaced == {"": f"{type(module).__name__}: {description}"}
        y = module(x)
        assert y.dtype == expected.dtype
        assert torch.isclose(y, expected, rtol=1e-5, atol=1e-5).float().mean() > 0.995


@pytest.mark.parametrize(
    "build_module", [lambda: nn.LayerNorm((4, 64)), lambda: nn.RMSNorm(64), lambda: nn.LayerNorm(64, bias=False)]
)
def test_patch_takes_torch_nn_norms(build_module):
    module, x = randomize_parameters(build_module()), 1e-3 * randn(5, 4, 64, dtype=FP32)
    expected = module(x)
    assert list(isonorm.patch(module).replaced) == [""]
    torch.testing.assert_close(module(x), expected)


class ClippedNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class DroppingNorm(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class EpsOutsideNorm(nn.RMSNorm):
    def forward(self, x):
        return (x / (x.float().square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight).type_as(x)


@pytest.mark.parametrize(
    ("build_module", "reason"),
    [
        (lambda: Qwen3NextRMSNormGated(64), "not one tensor"),
        (lambda: ConvNextLayerNorm(64, data_format="channels_first"), "it raised"),
        (lambda: nn.BatchNorm1d(64), "it has buffers"),
        (lambda: nn.GroupNorm(2, 30), "no isonorm call reproduces it|it raised"),
        (lambda: nn.LayerNorm(64, dtype=torch.float64), "not float32, bfloat16 or float16"),
        (lambda: ClippedNorm(64), "no isonorm call reproduces it"),
        (lambda: DroppingNorm(64).eval(), "no isonorm call reproduces it"),
        (lambda: EpsOutsideNorm(64, 1e-6), "no isonorm call reproduces it"),
        (lambda: isonorm.nn.RMSNorm(64), "already runs through isonorm"),
    ],
)
def test_patch_leaves_what_it_cannot_reproduce_and_reports_the_reason(build_module, reason):
    module = build_module()
    report = isonorm.patch(module)
    assert not report.replaced
    assert any(part in report.left[""] for part in reason.split("|"))
    assert "forward" not in vars(module)


@pytest.fixture
def model():
    return randomize_parameters(
        nn.Sequential(LlamaRMSNorm(64), nn.Identity(), LlamaRMSNorm(64), nn.BatchNorm1d(64).eval())
    )


def test_patch_has_no_side_effects_and_can_be_undone(model):
    x, calls = torch.full((2, 64), 1e20), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = isonorm.patch(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert str(report).splitlines() == [
        "Replaced 2",
        "  0 and 1 more: LlamaRMSNorm: RMSNorm, eps 1e-06, rounded to the input's dtype before the weight",
        "Left 1",
        "  3: BatchNorm1d: it has buffers",
    ]
    assert not isonorm.patch(model).replaced

    torch.testing.assert_close(model[0](hidden_states=x)[0], model[0].weight)  # the unpatched module overflows to zero
    assert calls
    report.undo()
    assert not model[0](x).any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_patched_model_uses_its_own_weights(model, duplicate):
    isonorm.patch(model)
    clone = duplicate(model)
    clone[0].weight.fill_(2)
    torch.testing.assert_close(clone[0](torch.full((64,), 1e20)), torch.full((64,), 2.0))


def test_patch_before_the_weights_are_loaded(model):
    with torch.device("meta"):
        empty = LlamaRMSNorm(64)
        assert isonorm.patch(empty).replaced
    empty.load_state_dict(model[0].state_dict(), assign=True)
    x = randn(3, 64, dtype=FP32)
    assert_bitwise_equal(empty(x), isonorm.rms_norm(x, model[0].weight))


def test_patched_and_native_modules_compile_with_fullgraph(device, model):
    model = nn.Sequential(model[0], isonorm.nn.LayerNorm(64), isonorm.nn.RMSNorm(64)).to(device, BF16)
    isonorm.patch(model)
    x = randn(5, 64, device=device)
    assert_bitwise_equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("build_module", "shape", "note"),
    [
        (lambda: nn.Linear(96, 7), (2, 5, 96), "linear"),
        (lambda: Conv1D(7, 96), (2, 5, 96), "linear"),
        (lambda: nn.Conv1d(24, 7, 4, 4), (24, 9), "linear, over patches"),
        (lambda: nn.Conv2d(4, 7, (4, 6), (4, 6), bias=False), (2, 4, 9, 19), "linear, over patches"),
        (lambda: nn.Conv3d(12, 7, 2, 2, padding="valid"), (2, 12, 2, 4, 6), "linear, over patches"),
        (nn.SiLU, (3, 200), "SiLU"),
        (lambda: nn.SiLU(inplace=True), (3, 200), "SiLU"),
        (nn.GELU, (3, 200), "GELU"),
        (lambda: nn.GELU("tanh"), (3, 200), "tanh GELU"),
    ],
)
def test_patch_reproduces_matmuls_and_activations(device, build_module, shape, note):
    module = randomize_parameters(build_module())
    x, device_x = randn(*shape, dtype=FP32), randn(*shape, dtype=FP32).to(device)
    expected = module(x)
    assert isonorm.patch(module.to(device)).replaced == {"": f"{type(module).__name__}: {note}"}
    torch.testing.assert_close((module(device_x).cpu(), device_x.cpu()), (expected, x), rtol=1e-4, atol=1e-4)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("build_module", "reason"),
    [
        (lambda: DoubledLinear(4, 4), "a forward of its own"),
        (lambda: nn.Linear(4, 4, dtype=torch.float64), "not an ordinary tensor"),
        (lambda: nn.LazyLinear(4), "not an ordinary tensor"),
        (lambda: nn.Conv2d(4, 4, 3), "side by side"),
        (lambda: nn.Conv2d(4, 4, 2, 2, padding=1), "side by side"),
        (lambda: nn.Conv2d(4, 4, 2, 2, groups=2), "side by side"),
        (lambda: nn.MultiheadAttention(8, 2), "attention interface"),
        (nn.Hardswish, "neither SiLU nor GELU"),
        (nn.Tanh, "no operation for it"),
    ],
)
def test_patch_leaves_other_layers_and_reports_the_reason(build_module, reason):
    report = isonorm.patch(build_module())
    assert not report.replaced
    assert reason in report.left[""]


class GatedMLP(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.out, self.value, self.switch = (nn.Linear(96, 96) for _ in range(3))
        self.act, self.limit = nn.SiLU(), limit

    def forward(self, x):
        value = self.value(x) if x.dtype == FP32 else self.value(x).clamp(max=self.limit)
        return self.out(value * self.act(self.switch(x)))


@pytest.mark.parametrize(
    "limit", [torch.inf, 7.0, nn.Parameter(torch.tensor(torch.inf))], ids=["none", "fixed", "learnt"]
)
def test_only_a_plain_gated_mlp_is_fused_and_its_hooks_still_run(device, limit):
    mlp, x, calls = GatedMLP(limit).to(device, BF16), randn(5, 96, device=device), []
    assert ("" in isonorm.patch(mlp).replaced) == (limit is torch.inf)
    assert_bitwise_equal(mlp(x), GatedMLP.forward(mlp, x))
    with mlp.act.register_forward_hook(lambda *_: calls.append("forward")):
        mlp(x)
    with mlp.act.register_full_backward_pre_hook(lambda *_: calls.append("backward")), torch.enable_grad():
        mlp.to("meta")(x.to("meta")).sum().backward()
    assert calls == ["forward", "backward"]
