"""Real SGLang servers with SmolLM2's weights. Every comparison is exact. `make test-engines` runs these."""

import json
import math

import pytest

from support import server_checks as checks
from support.server_checks import GREEDY, NEW_TOKEN_COUNT
from support.sglang_server import parse_completion, start_server, start_stock_server

pytest.importorskip("sglang")
pytestmark = pytest.mark.hub

PROMPT = checks.make_prompt(651, 4096)
OTHER_PROMPTS = [checks.make_prompt(1 + seed % 5, 4096, seed) for seed in range(1, 64)]
SEEDED = GREEDY | {"temperature": 0.9, "sampling_seed": 7}


@pytest.fixture(scope="module")
def model_path():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def whole_server(model_path, tmp_path_factory):
    with start_server(model_path, tmp_path_factory.mktemp("whole") / "log", "--chunked-prefill-size=-1") as server:
        yield server


@pytest.fixture(scope="module")
def chunked_server(model_path, tmp_path_factory):
    """It also mixes decode into prefill batches, and retracts a request from each batch at every third step."""
    log_path = tmp_path_factory.mktemp("chunked") / "log"
    arguments = "--chunked-prefill-size=37", "--enable-mixed-chunk"
    with start_server(model_path, log_path, *arguments, SGLANG_TEST_RETRACT="1") as server:
        yield server


@pytest.fixture(scope="module")
def expected(whole_server):
    return checks.generate_alone(whole_server, PROMPT)


@pytest.fixture(scope="module")
def prefill_logprobs(whole_server, expected):
    return checks.score_by_prefill(whole_server, PROMPT + expected.token_ids)


def test_batch_of_64_equals_alone(whole_server, expected):
    assert checks.generate_in_batch(whole_server, PROMPT, OTHER_PROMPTS) == expected


def test_cached_prefix_equals_uncached(whole_server, expected):
    assert checks.generate_from_cached_prefix(whole_server, PROMPT) == expected


def test_decode_equals_prefill(expected, prefill_logprobs):
    assert prefill_logprobs[-NEW_TOKEN_COUNT:] == expected.logprobs


def test_server_equals_patched_training_pass(model_path, expected, prefill_logprobs):
    assert prefill_logprobs == checks.score_by_training_pass(model_path, PROMPT + expected.token_ids)


@pytest.mark.parametrize("limits", [{}, {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}], ids=str)
def test_seeded_sampling_is_batch_invariant(whole_server, limits):
    prompt, params = PROMPT[:9], SEEDED | limits
    other_params = [GREEDY, GREEDY | {"temperature": 1.0, "top_p": 0.5}, params | {"sampling_seed": 8}]
    *others, in_batch = map(parse_completion, whole_server.generate([prompt] * 4, [*other_params, params]))
    assert in_batch == checks.generate_alone(whole_server, prompt, params)
    assert others[0] == checks.generate_alone(whole_server, prompt)
    assert others[2].token_ids != in_batch.token_ids


def test_top_logprobs_do_not_depend_on_the_largest_k_of_the_batch(whole_server):
    options = {"logprob_start_len": 0}
    (alone,) = whole_server.generate([PROMPT[:40]], GREEDY, top_logprobs_num=5, **options)
    _, in_batch = whole_server.generate([PROMPT[40:50], PROMPT[:40]], GREEDY, top_logprobs_num=[900, 5], **options)
    for field in ("input_top_logprobs", "output_top_logprobs"):
        assert in_batch[field] == alone[field]


def test_score_endpoint_equals_generate(whole_server):
    prompt = PROMPT[:9]
    completion = checks.generate_alone(whole_server, prompt)
    body = {"query": prompt[:4], "items": [prompt[4:]], "label_token_ids": completion.token_ids[:1], "model": "model"}
    ((probability,),) = json.loads(whole_server.send_request("/v1/score", body))["scores"]
    assert probability == math.exp(completion.logprobs[0])


def test_chunked_prefill_equals_whole(chunked_server, expected, prefill_logprobs):
    assert checks.generate_alone(chunked_server, PROMPT) == expected
    assert checks.score_by_prefill(chunked_server, PROMPT + expected.token_ids) == prefill_logprobs


def test_retraction_changes_nothing(whole_server, chunked_server):
    prompts = [checks.make_prompt(20, 4096, seed) for seed in range(4)]
    results = chunked_server.generate(prompts, SEEDED)
    assert any(meta_info["num_retractions"] for meta_info in results)
    assert list(map(parse_completion, results)) == list(map(parse_completion, whole_server.generate(prompts, SEEDED)))


def test_control_without_the_plugin_is_not_invariant(model_path, tmp_path):
    """PROMPT is whole when it is alone, and chunked when it follows another prompt."""
    with start_stock_server(model_path, tmp_path, "--chunked-prefill-size=700") as server:
        alone = checks.generate_alone(server, PROMPT)
        assert checks.generate_in_batch(server, PROMPT, [PROMPT[::-2]]) != alone
