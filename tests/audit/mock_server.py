"""An OpenAI-compatible server on 127.0.0.1, with the request semantics of vLLM and SGLang and selectable faults.

A token is one character. Each token and log-prob is a hash of the tokens before it.
"""

import contextlib
import itertools
import json
import math
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULT_INDEX = 2  # the output index of the first wrong log-prob; the first wrong token follows it


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, fault=None, ignored=(), rejected=(), reports_cache=True, has_cache=True, respond=None):
        """`ignored` and `rejected` name request fields. `respond(path, body)` may return (status, body, *headers)."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.ignored, self.rejected, self.respond = fault, ignored, rejected, respond
        self.reports_cache, self.has_cache = reports_cache, has_cache
        self.models = [{"id": "mock", "max_model_len": 256}]
        self.format_token = chr
        self.requests, self.authorizations, self.cache = [], set(), {}
        self.counter = itertools.count()
        self.condition = threading.Condition()
        self.active_count = self.max_active_count = 0
        self.was_background = False
        self.stopped = threading.Event()

    def handle_error(self, request, client_address):
        """Ignore the connections that a cancelled client closes."""

    def complete(self, request):
        for name in self.rejected:
            if name in request:
                return 400, {"error": {"message": f"{name} is not supported"}}
        request = {name: value for name, value in request.items() if name not in self.ignored}
        prompt = request["prompt"] if isinstance(request["prompt"], list) else list(map(ord, request["prompt"]))
        if not isinstance(request.get("cache_salt", ""), str) or request["max_tokens"] < 1:
            return 400, {"message": "invalid request"}
        if len(prompt) + request["max_tokens"] > 256:
            return 400, {"message": "the maximum context length is 256 tokens"}
        entries = self.cache.setdefault(request.get("cache_salt"), [])
        cached_count = max((get_common_prefix_length(entry, prompt) for entry in entries), default=0) // 16 * 16
        if self.has_cache:
            entries.append(prompt)
        is_faulty = {
            "repeat": next(self.counter) % 3 == 0,
            "load": self.fault == "load" and self.is_batched(request),
            "cache": cached_count > 0,
            "partial cache": 0 < cached_count < len(prompt) - 16,
        }.get(self.fault, False)
        seed = request.get("seed", next(self.counter)) if request["temperature"] else "greedy"

        token_ids = list(prompt)
        for index in range(request["max_tokens"]):
            offset = is_faulty and index > FAULT_INDEX
            token_ids.append(ord("a") + (hash_values(token_ids, seed) + offset) % 26)
        start = 0 if request.get("echo") and not request.get("return_token_ids") else len(prompt)
        logprobs = [-hash_values(token_ids[: end + 1]) / 2**30 if end else None for end in range(start, len(token_ids))]
        if is_faulty and len(token_ids) > len(prompt) + FAULT_INDEX:
            index = len(prompt) + FAULT_INDEX - start
            logprobs[index] = math.nextafter(logprobs[index], 0)
        if self.fault == "rescore" and start == 0:
            logprobs[-2] = math.nextafter(logprobs[-2], 0)

        choice = {"text": "".join(map(chr, token_ids[start:]))}
        if request.get("logprobs"):
            choice["logprobs"] = {"tokens": list(map(self.format_token, token_ids[start:])), "token_logprobs": logprobs}
        if request.get("return_token_ids"):
            choice |= {"prompt_token_ids": prompt, "token_ids": token_ids[len(prompt) :]}
        details = {"cached_tokens": cached_count} if self.reports_cache else None
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "prompt_tokens_details": details}}

    def is_batched(self, request):
        """Count a request as batched if it overlaps another or follows a background request, to avoid a race."""
        with self.condition:
            follows_background = self.was_background
            self.was_background = is_background_request(request)
            if self.was_background:
                self.condition.wait_for(lambda: self.max_active_count > 1, timeout=5)
            return follows_background or self.active_count > 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(None)

    def do_POST(self):
        self.send_json(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def send_json(self, request):
        server = self.server
        with server.condition:
            server.requests.append(request)
            server.authorizations.add(self.headers["Authorization"])
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
            server.condition.notify_all()
        response = server.respond and server.respond(self.path, request)
        if not response:
            if self.path == "/v1/models":
                response = 200, {"data": server.models}
            else:
                response = (
                    server.complete(request) if self.path == "/v1/completions" else (404, {"detail": "Not Found"})
                )
        with server.condition:
            server.active_count -= 1
        status, body, *headers = response
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def get_common_prefix_length(first, second):
    return sum(itertools.takewhile(bool, map(int.__eq__, first, second)))


def is_background_request(request):
    return bool(request) and "ignore_eos" in request and "cache_salt" in request and "logprobs" not in request


def hash_values(*values):
    return zlib.crc32(repr(values).encode())


@contextlib.contextmanager
def run_server(**options):
    with MockServer(**options) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
