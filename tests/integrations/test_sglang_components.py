"""The SGLang plugin's refusals and CUDA graph metadata, without a server."""

from types import SimpleNamespace

import pytest
import torch

from isonorm.integrations.checks import UnsupportedServerError
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, randn

pytest.importorskip("sglang")

from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.server_args import ServerArgs

from isonorm.integrations.rotary_tables import compute_rotary_tables
from isonorm.integrations.sglang import settings
from isonorm.integrations.sglang.attention_backend import IsonormAttentionBackend
from isonorm.integrations.sglang.routing import check_architecture, route_model


def test_default_settings_are_accepted():
    steps = []
    settings.check_requested_settings(ServerArgs(model_path="dummy"), steps.append)
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tp_size", 2),
        ("lora_paths", ["adapter"]),
        ("speculative_algorithm", "NGRAM"),
        ("attention_backend", "triton"),
        ("kv_cache_dtype", "fp8_e4m3"),
        ("enable_deterministic_inference", True),
    ],
)
def test_unsupported_setting_is_refused(name, value):
    with pytest.raises(UnsupportedServerError, match=f"Remove --{name.replace('_', '-')},"):
        settings.check_requested_settings(ServerArgs(model_path="dummy", **{name: value}), None)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "DeepseekV3ForCausalLM", "Gemma3ForConditionalGeneration"])
def test_unsupported_architecture_is_refused(name):
    with pytest.raises(UnsupportedServerError, match=name):
        check_architecture(SimpleNamespace(architectures=[name]))


def test_unknown_module_is_refused():
    model = torch.nn.ModuleList([torch.nn.ModuleList([torch.nn.Linear(2, 2)])])
    with pytest.raises(UnsupportedServerError, match=r"model\.0\.0 is a torch\.nn\.modules\.linear\.Linear"):
        route_model(model, None, None)


def test_module_with_a_hook_is_refused():
    model = torch.nn.ModuleList()
    model.register_forward_hook(print)
    with pytest.raises(UnsupportedServerError, match="model has a hook"):
        route_model(model, None, None)


@pytest.mark.parametrize(
    "options", [{"rope_type": "dynamic"}, {"rope_type": "longrope"}, {"partial_rotary_factor": 0.5}], ids=str
)
def test_unsupported_rotary_embedding_is_refused(options):
    with pytest.raises(UnsupportedServerError, match="rope_parameters must"):
        compute_rotary_tables({"rope_type": "default"} | options, 64, 128, 128, BF16, torch.device("cpu"))


def test_graph_metadata_is_updated_in_place_and_equals_eager(monkeypatch, device):
    """A replay uses the tensors of the capture, with the values that were written before that replay."""
    monkeypatch.setattr(IsonormAttentionBackend, "_check_pool", lambda *args: None)
    caches = randn(2, 2400, 1, 64, device=device).unbind()
    monkeypatch.setattr(IsonormAttentionBackend, "get_kv_caches", lambda *args: caches)
    req_to_token = torch.randperm(2400, generator=torch.Generator().manual_seed(0)).view(4, 600).int().to(device)
    pool, model_config = SimpleNamespace(req_to_token=req_to_token), SimpleNamespace(dtype=BF16)
    backend = IsonormAttentionBackend(
        SimpleNamespace(token_to_kv_pool=None, req_to_token_pool=pool, runner_ids=None, model_config=model_config)
    )
    layer = SimpleNamespace(tp_q_head_num=3, qk_head_dim=64, scaling=0.125, sliding_window_size=-1)

    def make_batch(request_indices, lengths):
        return SimpleNamespace(
            forward_mode=ForwardMode.DECODE,
            batch_size=len(lengths),
            req_pool_indices=torch.tensor(request_indices, device=device),
            seq_lens=torch.tensor(lengths, device=device),
            seq_lens_cpu=torch.tensor(lengths),
        )

    backend.init_cuda_graph_state(4, 4)
    backend.init_forward_metadata_out_graph(make_batch([0, 0, 0], [1, 1, 1]), in_capture=True)
    captured_metadata, q = backend.forward_metadata, randn(3, 192, device=device)
    for batch in (make_batch([3, 1, 2], [600, 7, 257]), make_batch([2, 3, 0], [256, 40, 1])):
        backend.init_forward_metadata(batch)
        expected = backend.forward_decode(q, None, None, layer, batch, save_kv_cache=False)
        backend.init_forward_metadata_out_graph(batch)
        backend.forward_metadata = captured_metadata
        assert_bitwise_equal(backend.forward_decode(q, None, None, layer, batch, save_kv_cache=False), expected)
