"""Each sequence of a packed row has the logits that it has alone."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from generation import SMALL, WINDOWED, build_model, load_small_model, make_token_ids

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32

LENGTHS = (70, 1, 1, 300, 9)


def make_sequences(lengths=LENGTHS, device="cpu"):
    return [make_token_ids(length, device) for length in lengths]


def collate(sequences, **options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": x} for x in sequences])
    return {name: x.to(sequences[0].device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


def compute_logits_alone(model, sequences):
    return torch.cat([model(sequence[None]).logits[0] for sequence in sequences])


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma4_text", "gpt2", "opt"])
def test_each_form_of_packing_gives_the_logits_alone(tmp_path, device, family):
    model, sequences = load_small_model(tmp_path, family).to(device), make_sequences(device=device)
    batch = collate(sequences)
    assert not torch.equal(model(**batch, use_cache=False).logits[0], compute_logits_alone(model, sequences))
    isonorm.patch(model)
    expected = compute_logits_alone(model, sequences)
    for request in (
        batch,
        collate(sequences, return_flash_attn_kwargs=True),
        collate(sequences, return_flash_attn_kwargs=True, return_position_ids=False),
    ):
        for mask in (None, torch.ones_like(batch["input_ids"])):
            output = model(**request, attention_mask=mask)
            assert_bitwise_equal(output.logits[0], expected)
            assert output.cache is None


@torch.no_grad()
@pytest.mark.parametrize("side", ["left", "right"])
def test_several_packed_rows_with_padding(tmp_path, device, side):
    model = load_small_model(tmp_path, "gemma3_text").to(device)
    rows = [make_sequences(lengths, device) for lengths in ((50, 3, 47), (20, 61), (77,))]

    def pad_rows(tensors):
        return torch.nn.utils.rnn.pad_sequence([x[0] for x in tensors], batch_first=True, padding_side=side)

    input_ids, positions = (pad_rows([collate(row)[name] for row in rows]) for name in ("input_ids", "position_ids"))
    is_real, sequences = input_ids != 0, [sequence for row in rows for sequence in row]
    logits = model(input_ids, position_ids=positions, use_cache=False).logits
    assert not torch.equal(logits[is_real], compute_logits_alone(model, sequences))
    isonorm.patch(model)
    expected = compute_logits_alone(model, sequences)
    cu_seq_lens = F.pad((positions.flatten() == 0).nonzero()[:, 0], (0, 1), value=300)
    for mask in (None, is_real):
        assert_bitwise_equal(model(input_ids, mask, positions).logits[is_real], expected)
        assert_bitwise_equal(model(input_ids, mask, cu_seq_lens_q=cu_seq_lens).logits[is_real], expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_training_with_checkpointing_has_the_logits_and_gradients_alone(tmp_path, device, use_reentrant):
    model, sequences = load_small_model(tmp_path, "gemma2").to(device).train(), make_sequences((50, 2, 90), device)
    batch = collate(sequences)

    def compute_gradients(logits):
        model.zero_grad()
        F.cross_entropy(logits, batch["input_ids"][0].roll(-1)).backward()
        return tuple(parameter.grad for parameter in model.parameters())

    model.set_attn_implementation("eager")
    unpatched_logits = compute_logits_alone(model, sequences)
    unpatched_gradients = compute_gradients(unpatched_logits)
    assert not torch.equal(model(**batch, use_cache=False).logits[0], unpatched_logits)
    isonorm.patch(model)
    with torch.no_grad():
        expected = compute_logits_alone(model, sequences)
    gradients = compute_gradients(model(**batch).logits[0])
    torch.testing.assert_close(gradients, unpatched_gradients, rtol=1e-3, atol=1e-4)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    logits = model(**batch).logits[0]
    assert_bitwise_equal(logits.detach(), expected)
    assert_bitwise_equal(compute_gradients(logits), gradients)


@torch.no_grad()
def test_a_multimodal_model_packs_text():
    vision = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=SMALL | WINDOWED, vision_config=vision)
    model, sequences = build_model(config, "cpu", FP32, transformers.AutoModelForImageTextToText), make_sequences()
    assert not torch.equal(model(**collate(sequences)).logits[0], compute_logits_alone(model, sequences))
    isonorm.patch(model)
    assert_bitwise_equal(model(**collate(sequences)).logits[0], compute_logits_alone(model, sequences))


@torch.no_grad()
def test_packed_rows_compile_into_one_graph(tmp_path, device):
    torch.compiler.reset()
    model = load_small_model(tmp_path, "mistral", BF16, num_hidden_layers=1).to(device)
    isonorm.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for options in ({}, {"return_flash_attn_kwargs": True}):
        for lengths in ((60, 9), (3, 66)):
            sequences = make_sequences(lengths, device)
            batch = collate(sequences, **options)
            batch = {name: x for name, x in batch.items() if name != "labels" and isinstance(x, torch.Tensor)}
            assert_bitwise_equal(compiled(**batch, use_cache=False).logits[0], compute_logits_alone(model, sequences))
    if device.type == "cpu":  # on a GPU this would end the process
        with pytest.raises(RuntimeError, match="use_cache=False"):
            compiled(batch["input_ids"], position_ids=batch["position_ids"])


@pytest.mark.slow
def test_compiled_training_has_the_eager_logits(tmp_path, device):
    torch.compiler.reset()
    model = load_small_model(tmp_path, "mistral", num_hidden_layers=1).to(device).train()
    isonorm.patch(model)
    batch = collate(make_sequences((60, 1, 9), device))
    compiled, eager = (each(**batch, use_cache=False) for each in (torch.compile(model, fullgraph=True), model))
    assert_bitwise_equal(compiled.logits.detach(), eager.logits.detach())
    actual, expected = (torch.autograd.grad(output.loss, model.parameters()) for output in (compiled, eager))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def test_positions_with_a_gap_or_a_repetition_are_one_sequence(tmp_path):
    model, token_ids = load_small_model(tmp_path), make_token_ids(6)[None]
    request = {"position_ids": torch.tensor([[0, 1, 1, 7, 8, 9]]), "attention_mask": torch.ones_like(token_ids)}
    expected = model(token_ids, **request).logits
    isonorm.patch(model)
    torch.testing.assert_close(model(token_ids, **request).logits, expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_invalid_packing_raises(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path))
    token_ids, positions = make_token_ids(6)[None], torch.tensor([[0, 1, 2, 3, 0, 1]])
    for boundaries in ([1, 6], [0, 4, 2, 6], [0, 3, 7], [0, 3, 5]):
        with pytest.raises(ValueError, match="must increase from 0"):
            model(token_ids, cu_seq_lens_q=torch.tensor(boundaries))
    for boundaries in ([0, 3, 6], [0, 4, 12]):
        with pytest.raises(ValueError, match="start of each row"):
            model(token_ids.repeat(2, 1), cu_seq_lens_q=torch.tensor(boundaries))
    with pytest.raises(ValueError, match="must be equal"):
        model(token_ids, cu_seq_lens_q=torch.tensor([0, 3, 6]), cu_seq_lens_k=torch.tensor([0, 2, 6]))
    with pytest.raises(TypeError, match="cu_seq_lens_q must be an int32 or int64 tensor, got list"):
        model(token_ids, cu_seq_lens_q=[0, 3, 6])
    with pytest.raises(NotImplementedError, match="cache must be None"):
        model(token_ids, position_ids=positions, cache=transformers.DynamicCache())
    with pytest.raises(NotImplementedError, match="no padding before or between"):
        model(token_ids, position_ids=positions, attention_mask=torch.tensor([[1, 0, 1, 1, 1, 1]]))


@torch.no_grad()
def test_a_model_that_does_not_pass_keywords_to_its_attention_refuses_packing(tmp_path):
    model = load_small_model(tmp_path)

    class LayerWithoutKeywords(type(model.model.layers[0])):
        def forward(self, x, attention_mask, position_embeddings, cache, **_):
            return super().forward(
                x, attention_mask=attention_mask, position_embeddings=position_embeddings, cache=cache
            )

    model.model.layers[1].__class__ = LayerWithoutKeywords
    isonorm.patch(model)
    with pytest.raises(NotImplementedError, match="several sequences in one row"):
        model(**collate(make_sequences((3, 4))))
    with pytest.raises(NotImplementedError, match="continuous batching"):
        model.generate_batch([[3, 4]])


@torch.no_grad()
def test_a_window_that_only_the_mask_has_raises(tmp_path):
    model = load_small_model(tmp_path, "gemma3_text")
    model.model.layers[0].self_attn.sliding_window = None
    isonorm.patch(model)
    with pytest.raises(NotImplementedError, match="only with a causal or sliding-window mask"):
        model(**collate(make_sequences((3, 50))))
