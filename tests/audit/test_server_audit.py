"""`isonorm audit --url`, against mock servers on 127.0.0.1."""

import contextlib
import json
import math
import os
import signal
import socket

import pytest
from mock_server import FAULT_INDEX, is_background_request, run_server

from isonorm.audit.server.client import parse_base_url
from isonorm.audit.server.comparison import Token, find_difference
from support.cli import run_command

API_KEY = "sk-test-0123456789"
CONTROL_TEXT = "[red]\x1b]0;title\x07[/bold]:smile:\x9b"
CHECKS = ("repeat", "load", "cache", "rescore")


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(run_server(**options))


@pytest.fixture
def run_audit(tmp_path):
    def run(url, *arguments, prompt=("--prompt-tokens", 80), **options):
        path = tmp_path / "audit.json"
        limits = ("--max-tokens", 6, "--concurrency", 3)
        result = run_command("audit", "--url", url, "--json", path, *limits, *prompt, *arguments, **options)
        return result, json.loads(path.read_text()) if path.exists() else None

    return run


def get_checks(report, verdict, sampling="greedy"):
    return {row["check"] for row in report["results"] if (row["verdict"], row["sampling"]) == (verdict, sampling)}


def assert_error(result, *fragments):
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert line.isprintable()
    for fragment in fragments:
        assert fragment in line


def test_deterministic_server_passes_with_default_prompts_reduced_to_the_context(start_server, run_audit):
    server = start_server()
    result, report = run_audit(server.url, "--strict", prompt=())
    assert (result.exit_code, report["passed"], report["model"]) == (0, True, "mock")
    assert "16 passed, 0 failed, 0 not run" in result.output
    assert 190 < max(row["prompt_token_count"] for row in report["results"]) < 250
    assert server.authorizations == {None}


@pytest.mark.parametrize("fault", ["repeat", "load", "cache", "partial cache"])
def test_fault_fails_its_check_at_the_first_differing_token(start_server, run_audit, fault):
    result, report = run_audit(start_server(fault=fault).url)
    check = fault.split()[-1]
    assert (result.exit_code, report["passed"]) == (1, False)
    if fault == "repeat":
        assert get_checks(report, "not run") == {"load", "cache"}
    else:
        assert get_checks(report, "fail") == get_checks(report, "fail", "seeded") == {check}
    difference = next(row["difference"] for row in report["results"] if row["check"] == check)
    assert difference["first_mismatch"]["token_index"] == FAULT_INDEX
    assert difference["first_token_mismatch"]["token_index"] == FAULT_INDEX + 1
    assert f"first differing token at index {FAULT_INDEX + 1}" in result.output
    assert repr(difference["first_mismatch"]["actual"]["logprob"]) in result.output


def test_load_is_concurrent_and_bounded(start_server, run_audit):
    server = start_server(fault="load")
    run_audit(server.url)
    assert 2 <= server.max_active_count <= 3


@pytest.mark.parametrize("ignored", [(), ("return_token_ids",)])
def test_one_ulp_between_decode_and_prefill_fails_rescore(start_server, run_audit, ignored):
    result, report = run_audit(start_server(fault="rescore", ignored=ignored).url)
    assert (result.exit_code, get_checks(report, "fail")) == (1, {"rescore"})
    assert "first differing log-prob at index 5" in result.output


def test_ignored_seed_fails_only_the_seeded_repeat(start_server, run_audit):
    result, report = run_audit(start_server(ignored=["seed"]).url)
    assert (result.exit_code, get_checks(report, "fail", "seeded")) == (1, {"repeat"})
    assert get_checks(report, "pass") == set(CHECKS)


@pytest.mark.parametrize("options", [{"reports_cache": False}, {"reports_cache": False, "ignored": ["cache_salt"]}])
def test_cache_fault_is_found_without_cache_reports(start_server, run_audit, options):
    result, report = run_audit(start_server(fault="cache", **options).url)
    assert result.exit_code == 1
    assert "cache" in get_checks(report, "fail")
    assert get_checks(report, "pass") >= {"repeat", "load"}


def test_text_only_server_is_compared_by_character(start_server, run_audit):
    result, report = run_audit(start_server(fault="cache", ignored=["logprobs", "return_token_ids"]).url)
    assert (result.exit_code, get_checks(report, "fail")) == (1, {"cache"})
    assert get_checks(report, "not run", None) == {"log-probs"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ignored": ["echo"]}, {"rescore"}),
        ({"rejected": ["echo"]}, {"rescore"}),
        ({"ignored": ["logprobs"]}, {"rescore"}),
        ({"rejected": ["logprobs", "ignore_eos", "return_token_ids"]}, {"rescore"}),
        ({"ignored": ["cache_salt"]}, {"cache"}),
        ({"ignored": ["cache_salt"], "reports_cache": False}, {"cache"}),
        ({"rejected": ["cache_salt"], "reports_cache": False}, {"cache"}),
        ({"has_cache": False}, {"cache"}),
        ({"rejected": ["seed"]}, set(CHECKS)),
    ],
)
def test_unsupported_check_is_not_run(start_server, run_audit, options, expected):
    result, report = run_audit(start_server(**options).url)
    assert (result.exit_code, get_checks(report, "not run", "seeded")) == (0, expected)


def test_strict_requires_every_check(start_server, run_audit):
    result, report = run_audit(start_server(ignored=["echo"]).url, "--strict")
    assert (result.exit_code, report["passed"]) == (2, False)


def test_empty_output_is_not_a_pass(start_server, run_audit):
    server = start_server(respond=lambda path, body: body and (200, {"choices": [{"text": ""}]}))
    result, report = run_audit(server.url)
    assert (result.exit_code, report["passed"]) == (2, False)
    assert "no check could run" in result.output


def test_comparison_is_bitwise_and_includes_the_length():
    token = Token(1, "a", 0.0)
    assert find_difference([token], [token._replace(text="")]) is None
    for actual in (token._replace(logprob=-0.0), token._replace(id=2)):
        assert find_difference([token], [actual]).first_mismatch == (0, token, actual)
    assert find_difference([token, token], [token]).first_token_mismatch == (1, token, None)


@pytest.mark.parametrize("prefix", ["", "/proxy"])
@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_url_may_include_v1(prefix, suffix):
    assert parse_base_url(f"http://127.0.0.1:8000{prefix}{suffix}") == f"http://127.0.0.1:8000{prefix}/v1"


def test_model_selection(start_server, run_audit):
    server = start_server()
    server.models += [{"id": "adapter", "parent": "mock"}, {"id": "other"}]
    assert_error(run_audit(server.url)[0], "--model", "mock, other")
    result, report = run_audit(server.url, "--model", "adapter")
    assert (result.exit_code, report["context_length"], server.requests[-1]["model"]) == (0, 256, "adapter")


def test_model_option_needs_no_model_list(start_server, run_audit):
    server = start_server(respond=lambda path, body: body is None and (404, b""))
    assert run_audit(server.url, "--model", "mock", "--context-length", 256)[0].exit_code == 0


def test_user_prompts_are_sent_unchanged(start_server, run_audit, tmp_path):
    server, path = start_server(), tmp_path / "prompt.txt"
    path.write_bytes("naïve\r\n".encode())
    result, report = run_audit(server.url, prompt=("--prompt", CONTROL_TEXT, "--prompt-file", path))
    assert (result.exit_code, report["prompts"]) == (0, [CONTROL_TEXT, "naïve\r\n"])
    assert "naïve\r\n" in [request["prompt"] for request in server.requests if request]


def test_server_text_is_escaped_and_has_no_api_key(start_server, run_audit, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    server = start_server(fault="cache")
    server.models[0]["id"] = f"{CONTROL_TEXT}{API_KEY}中"
    server.format_token = lambda token_id: CONTROL_TEXT + API_KEY
    result, report = run_audit(server.url, charset="ascii")
    assert (result.exit_code, server.authorizations) == (1, {f"Bearer {API_KEY}"})
    assert API_KEY not in result.output + json.dumps(report)
    assert result.output.replace("\n", "").isprintable()
    assert result.output.count(repr(CONTROL_TEXT)[1:-1]) == 9  # the model, and four tokens for each sampling mode


def test_redirect_is_not_followed(start_server, run_audit):
    target = start_server()
    server = start_server(respond=lambda path, body: (307, b"", ("Location", target.url + path)))
    assert_error(run_audit(server.url, "--api-key", API_KEY)[0], "redirect", target.url)
    assert target.requests == []


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((401, {"error": {"message": f"bad key {API_KEY}"}}), "401 (check OPENAI_API_KEY or --api-key): bad key ***"),
        ((404, {"detail": "Not Found"}), "404 (check --url and --model): Not Found"),
        ((500, f"first\nsecond {CONTROL_TEXT}".encode()), r"500: first second [red]\x1b"),
        ((200, b"<html>"), "malformed response: body"),
        ((200, {"choices": []}), "malformed response: choices"),
        ((200, {"choices": [{"text": 1}]}), "choices.0.text"),
        ((200, {"choices": [{"text": "a", "logprobs": {"token_logprobs": [math.nan]}}]}), "finite"),
        ((200, {"choices": [{"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [0, 0]}}]}), "1 tokens"),
    ],
)
def test_bad_response_is_a_one_line_error(start_server, run_audit, response, expected):
    result, report = run_audit(start_server(respond=lambda path, body: body and response).url, "--api-key", API_KEY)
    assert_error(result, expected)
    assert report is None


def test_error_under_load_is_a_one_line_error(start_server, run_audit):
    server = start_server(respond=lambda path, body: is_background_request(body) and (429, b""))
    assert_error(run_audit(server.url)[0], "429", "--concurrency")


def test_unreachable_server(run_audit):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert_error(run_audit(f"http://127.0.0.1:{reserved.getsockname()[1]}")[0], "cannot connect")


def test_timeout(start_server, run_audit):
    server = start_server(respond=lambda path, body: server.stopped.wait() and (503, b""))
    assert_error(run_audit(server.url, "--timeout", 0.1)[0], "within 0.1 s")


def test_interrupt_cancels_the_load(start_server, run_audit):
    signals = [signal.SIGINT]

    def respond(path, body):
        if is_background_request(body):
            with contextlib.suppress(IndexError):
                os.kill(os.getpid(), signals.pop())
            server.stopped.wait()

    server = start_server(respond=respond)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        result, report = run_audit(server.url)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (result.exit_code, result.output, report) == (130, "Interrupted.\n", None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["isonorm"], "either"),
        (["--probe", "Overflow"], "--probe cannot be combined"),
        (["--api-key", "secret\nkey"], "printable ASCII"),
        (["--prompt", ""], "non-empty"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--prompt", "a" * 300], "maximum context length"),
        (["--prompt-file", "missing\x1b.txt"], "cannot read"),
        (["--max-tokens", 250], "context of 256"),
    ],
)
def test_invalid_arguments(start_server, run_audit, arguments, expected):
    assert_error(run_audit(start_server().url, *arguments)[0], expected)


@pytest.mark.parametrize(
    "template", ["{}", "ftp://{}", "http://user:secret@{}", "http://{}?key=secret", "http://{}x", ""]
)
def test_invalid_url_is_not_printed_or_requested(start_server, run_audit, template):
    server = start_server()
    result, _ = run_audit(template.format(server.url.removeprefix("http://")))
    assert_error(result, "--url must")
    assert "secret" not in result.output
    assert server.requests == []


def test_there_is_no_default_url():
    assert_error(run_command("audit"), "--url")
    assert_error(run_command("audit", "isonorm", "--seed", 1), "--seed requires --url")
