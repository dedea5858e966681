"""Real SGLang servers with small random models of the other supported families. Each test starts its own servers."""

import base64
import io

import numpy as np
import pytest

from support import server_checks as checks
from support.server_checks import GREEDY
from support.sglang_server import ServerExitError, parse_completion, start_server, start_stock_server

pytest.importorskip("sglang")
pytestmark = pytest.mark.slow

from PIL import Image  # noqa: E402

from support import tiny_checkpoints  # noqa: E402
from support.tiny_checkpoints import IMAGE_SIZE, IMAGE_TOKEN_ID, VOCAB_SIZE  # noqa: E402

PROMPT = checks.make_prompt(300, VOCAB_SIZE)
OTHER_PROMPTS = [checks.make_prompt(seed, VOCAB_SIZE, seed) for seed in range(1, 64)]
FRAME_COUNTS = (2, 6, 8, 10)


def start_text_server(model_path, tmp_path, *arguments):
    """PROMPT is whole when it is alone, and chunked in a batch, where requests are also retracted."""
    arguments = "--chunked-prefill-size=320", "--skip-tokenizer-init", *arguments
    return start_server(model_path, tmp_path / "log", *arguments, SGLANG_TEST_RETRACT="1")


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "gemma3_text"])
def test_server_is_invariant_and_equals_patched_training_pass(tmp_path, model_type):
    model_path = tiny_checkpoints.write_text_model(tmp_path / "model", model_type)
    with start_text_server(model_path, tmp_path) as server:
        token_ids, logprobs = checks.assert_server_is_invariant(server, PROMPT, OTHER_PROMPTS)
    assert logprobs == checks.score_by_training_pass(model_path, token_ids)
    assert logprobs != checks.score_by_training_pass(model_path, token_ids, is_patched=False)


@pytest.mark.parametrize(
    ("quant_method", "granularities"), [("fp8", ["block"] * 3), ("compressed-tensors", ["tensor", "channel", "block"])]
)
def test_fp8_server_is_invariant_and_close_to_the_unquantized_model(tmp_path, quant_method, granularities):
    model_path = tiny_checkpoints.write_fp8_model(tmp_path / "fp8", quant_method, granularities)
    with start_text_server(model_path, tmp_path) as server:
        token_ids, logprobs = checks.assert_server_is_invariant(server, PROMPT, OTHER_PROMPTS)
    expected = checks.score_by_training_pass(tiny_checkpoints.write_text_model(tmp_path / "bf16", "qwen3"), token_ids)
    assert 0 < np.std(np.subtract(logprobs, expected)) < 0.25 * np.std(expected)


def test_online_quantization_stops_the_server(tmp_path):
    model_path = tiny_checkpoints.write_text_model(tmp_path / "model", "qwen2")
    with (
        pytest.raises(ServerExitError, match="Serve a 16-bit or FP8 checkpoint, without --quantization"),
        start_text_server(model_path, tmp_path, "--quantization=fp8"),
    ):
        pass


def encode_random_image(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(3 * IMAGE_SIZE, 3 * IMAGE_SIZE, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def generate_from_frames(server, frame_counts):
    """A single frame is tiled into about 2,000 tokens. Otherwise each frame has 196."""
    prompts = [PROMPT[:9] + [IMAGE_TOKEN_ID] * count + PROMPT[9:30] for count in frame_counts]
    images = [[encode_random_image(100 * count + index) for index in range(count)] for count in frame_counts]
    return [parse_completion(meta_info) for meta_info in server.generate(prompts, GREEDY, image_data=images)]


@pytest.mark.hub
def test_llava_onevision_chunked_prefill_equals_whole(tmp_path):
    model_path = tiny_checkpoints.write_llava_onevision(tmp_path / "model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = "--context-length=4096", "--max-total-tokens=16384"
    with start_server(model_path, tmp_path / "whole", *arguments, "--chunked-prefill-size=-1") as server:
        expected = [generate_from_frames(server, [count])[0] for count in (1, *FRAME_COUNTS)]
    with start_server(model_path, tmp_path / "chunked", *arguments, "--chunked-prefill-size=1024") as server:
        assert generate_from_frames(server, [1]) + generate_from_frames(server, FRAME_COUNTS) == expected
    with start_stock_server(model_path, tmp_path, *arguments, "--chunked-prefill-size=1024") as server:
        alone = [generate_from_frames(server, [count])[0] for count in FRAME_COUNTS]
        assert generate_from_frames(server, FRAME_COUNTS) != alone
