"""Starts a real SGLang HTTP server on loopback, on the CPU."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

START_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS = 600, 300
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_ENABLE_COLOCATED_BATCH_GEN": "1",  # the scheduler waits for all prompts of a request
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the Rust core needs the PyTorch that it was built for
}
ARGUMENTS = (
    "--host=127.0.0.1",
    "--device=cpu",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--grammar-backend=none",
    "--mem-fraction-static=0.3",
    "--max-total-tokens=4096",
    "--max-running-requests=64",
    "--context-length=2048",
    "--skip-server-warmup",
)
MODEL_MODULES = {"gemma3_causal", "llama", "llava", "qwen2", "qwen3"}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerExitError(RuntimeError):
    """The server exited before it was ready. The message is its log."""


class Completion(NamedTuple):
    token_ids: list
    logprobs: list


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with _opener.open(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
            return response.read()

    def generate(self, prompts, sampling_params, *, flush_cache=True, **options):
        """Send `prompts`, lists of token ids, as one batch, and return the `meta_info` of each."""
        if flush_cache:
            self.send_request("/flush_cache?timeout=60", {})
        body = {"input_ids": prompts, "sampling_params": sampling_params, "return_logprob": True} | options
        return [result["meta_info"] for result in json.loads(self.send_request("/generate", body))]


def parse_completion(meta_info, field="output_token_logprobs"):
    entries = [entry for entry in meta_info[field] if entry[0] is not None]
    return Completion([entry[1] for entry in entries], [entry[0] for entry in entries])


@contextlib.contextmanager
def start_server(model_path, log_path, *arguments, **environment):
    """Yield a ready `Server`, and kill its process group afterwards. Raises ServerExitError if it does not start."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model_path}", f"--port={port}"]
    inherited = {name: value for name, value in os.environ.items() if name != "ISONORM_ONLY_NORMS"}
    inherited["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_list_unused_model_modules())
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, *ARGUMENTS, *arguments],
            env=inherited | ENVIRONMENT | {"SGLANG_PLUGINS": "isonorm"} | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        _wait_until_ready(process, log_path)
        yield Server(port)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def start_stock_server(model_path, work_directory, *arguments):
    """Start a server without the plugin. On a CPU, its rotary layer imports a vLLM kernel that it never calls."""
    (work_directory / "vllm").mkdir()
    (work_directory / "vllm" / "_custom_ops.py").write_text("rotary_embedding = None\n")
    log_path, backend = work_directory / "log", "--attention-backend=torch_native"
    return start_server(model_path, log_path, backend, *arguments, SGLANG_PLUGINS="", PYTHONPATH=str(work_directory))


def _list_unused_model_modules():
    """Importing SGLang's several hundred model modules would take most of the start-up time."""
    (package_directory,) = importlib.util.find_spec("sglang").submodule_search_locations
    return {path.stem for path in Path(package_directory, "srt", "models").glob("*.py")} - MODEL_MODULES


def _wait_until_ready(process, log_path):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while "ready to roll" not in (log := log_path.read_text()) or "Uvicorn running" not in log:
        if process.poll() is not None:
            raise ServerExitError(log_path.read_text())
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server was not ready after {START_TIMEOUT_SECONDS} s:\n{log}")
        time.sleep(0.2)
