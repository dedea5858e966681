"""`isonorm prefill`, on a small random model in a directory."""

import importlib.metadata
import importlib.util
import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import isonorm
from support.cli import run_command

WORDS = ["[/bold]", "\x1b[31m", ":smile:", "café"]
PROMPT = " ".join(WORDS * 10)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*WORDS, "?"])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model_directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=5, max_position_embeddings=100, eos_token_id=None, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
    return model_directory


def test_it_compares_both_models_and_escapes_control_characters(device, model_directory, tmp_path):
    (file := tmp_path / "prompt.txt").write_text(PROMPT + "\r\n", encoding="utf-8-sig")
    options = ["--chunk", 1, "--tokens", 3, "--dtype", "float32", "--device", device, "--json", tmp_path / "out"]
    result = run_command("prefill", model_directory, "--prompt-file", file, *options)
    assert result.exit_code == 0
    assert r"[/bold] \x1b[31m :smile: café" in result.output
    (row,) = json.loads((tmp_path / "out").read_text())["results"]
    assert (row["prompt"], row["tokens"]) == (PROMPT, 40)
    assert row["stock"]["differing_logits"] > 0
    # On a GPU, even PyTorch's mean follows the number of rows.
    first = "self_attn" if device.type == "cpu" else "input_layernorm"
    assert f"model.layers.0.{first}" in row["stock"]["first_difference"]
    patched = row["patched"]
    assert (patched["logits"], patched["differing_logits"], patched["first_difference"]) == (40 * 5, 0, None)
    assert patched["whole"]["text"] == patched["chunked"]["text"]
    assert len(patched["whole"]["text"].split()) == 3


def test_it_fails_and_names_the_module_if_the_patched_model_differs(model_directory, tmp_path, monkeypatch):
    def patch_and_add_fault(model, patch=isonorm.patch, **options):
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, y: y + y.shape[1])
        return patch(model, **options)

    monkeypatch.setattr(isonorm, "patch", patch_and_add_fault)
    options = ["--dtype", "float32", "--tokens", 1, "--json", tmp_path / "out"]
    assert run_command("prefill", model_directory, "--prompt", PROMPT, *options).exit_code == 1
    (row,) = json.loads((tmp_path / "out").read_text())["results"]
    assert row["patched"]["first_difference"] == "the output of model.layers.1.mlp.up_proj"


def test_a_terminal_that_is_not_utf_8_gets_escapes(model_directory):
    result = run_command(
        "prefill", model_directory, "--prompt", "café", "--dtype", "float32", "--tokens", 1, charset="ascii"
    )
    assert result.exit_code == 0
    assert r"caf\xe9" in result.output


def assert_one_line(result, message):
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("--prompt-file", None, "No such file"),
        ("--prompt-file", b" \n", "is empty"),
        ("--prompt-file", "café".encode("utf-16"), "save it as UTF-8"),
        ("--prompt-file", "tea".encode("utf-16-le"), "save it as UTF-8"),
        ("--prompt-file", b"word " * 60, "come to 108 tokens"),
        ("--image", None, "No such file"),
        ("--image", b"words", "as an image"),
        ("--image", b"P1 1 1 0", "takes no images"),
    ],
)
def test_a_bad_file_gets_one_line(model_directory, tmp_path, option, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    assert_one_line(run_command("prefill", model_directory, option, tmp_path / "file"), message)


def test_a_missing_model_or_extra_gets_one_line(tmp_path, monkeypatch):
    assert_one_line(run_command("prefill", tmp_path), f"cannot load {tmp_path}")
    assert_one_line(run_command("prefill", tmp_path / "absent"), "is neither a directory nor a hub name")
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    assert_one_line(run_command("prefill", tmp_path), "it must be a decoder")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.17.0")
    assert_one_line(run_command("prefill"), "transformers 5.27 or later")
    monkeypatch.undo()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_one_line(run_command("prefill"), "pip install '.[models]'")
