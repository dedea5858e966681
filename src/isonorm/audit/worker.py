"""Workers that run an implementation, in this process or in a subprocess that may crash or hang."""

import contextlib
import io
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from isonorm.audit import libraries, probe
from isonorm.audit.kernel import Kernel, UnsupportedInputError
from isonorm.audit.probes import PROBES

MIN_LOAD_TIMEOUT = 300.0


class WorkerError(Exception):
    """The subprocess crashed or hung. `input` is the last input that it reported."""

    def __init__(self, reason: str, input: str) -> None:
        super().__init__(reason)
        self.input = input


class InProcessWorker:
    """Runs the kernels in this process. `Worker` has the same methods."""

    def __init__(
        self, kernels: dict[str, Any], device: torch.device, report_input: Callable[[str], object] = len
    ) -> None:
        self.kernels, self.device, self.report_input = kernels, device, report_input

    def get_kernel_names(self) -> list[str]:
        return list(self.kernels)

    def run_probe(self, name: str, kernel: str) -> probe.Finding:
        return probe.run_probe(PROBES[name], Kernel(kernel, self.kernels[kernel]), self.device, self.report_input)

    @torch.no_grad()
    def compute_outputs(self, kernel: str, case: probe.Case) -> list[torch.Tensor] | str:
        """Return the outputs on the CPU, or the reason for a refusal."""
        try:
            return [
                result.cpu() for result in Kernel(kernel, self.kernels[kernel])(case.make_random_input(self.device))
            ]
        except UnsupportedInputError as error:
            return f"refused: {error}"

    def close(self) -> None:
        pass


class Worker:
    """Runs the kernels in a subprocess. It starts lazily, and restarts after each failure, which may corrupt it."""

    def __init__(self, name: str, convention: str | None, device: torch.device, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.load_arguments = (name, convention, device, sys.path)
        self.process: subprocess.Popen[bytes] | None = None

    def get_kernel_names(self) -> list[str]:
        return self._request("get_kernel_names")

    def run_probe(self, name: str, kernel: str) -> probe.Finding:
        try:
            finding = self._request("run_probe", name, kernel)
        except WorkerError as error:
            finding = probe.Finding(name, kernel, "fail", error.input, str(error))
        if finding.verdict == "fail":
            self.close()
        return finding

    def compute_outputs(self, kernel: str, case: probe.Case) -> list[torch.Tensor] | str:
        try:
            return self._request("compute_outputs", kernel, case)
        except WorkerError as error:
            return str(error)

    def close(self) -> None:
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # includes any compiler subprocess
            self.process.wait()
            self.connection.close()
            self.process = None

    def _request(self, *request: Any) -> Any:
        if self.process is None:
            self._start()
        _send(self.connection, request)
        return self._wait_for_response(self.timeout)

    def _start(self) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve({child_connection.fileno()})"]
            self.process = subprocess.Popen(  # stdout goes to stderr, to keep it out of the report
                command,
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        try:
            _send(self.connection, self.load_arguments)
            load_error = self._wait_for_response(max(self.timeout, MIN_LOAD_TIMEOUT))
        except WorkerError as error:
            load_error = f"cannot load {self.name}: the subprocess {error}"
        if load_error:
            self.close()
            raise libraries.ImplementationNotFoundError(load_error)

    def _wait_for_response(self, timeout: float) -> Any:
        assert self.process is not None
        last_input = ""
        try:
            while self.connection.poll(timeout):
                is_response, message = _receive(self.connection)
                if is_response:
                    return message
                last_input = message
            reason = f"hung for {timeout:g} s"
        except (EOFError, ConnectionError):
            status = self.process.wait()
            reason = f"crashed with {signal.Signals(-status).name if status < 0 else f'exit status {status}'}"
        self.close()
        raise WorkerError(reason, last_input)


def serve(descriptor: int) -> None:
    """Run the subprocess's request loop on the connection with file descriptor `descriptor`."""
    connection = Connection(descriptor)
    name, convention, device, sys.path[:] = _receive(connection)
    if device.index is not None:
        torch.get_device_module(device).set_device(device)
    try:
        worker = InProcessWorker(
            libraries.load_kernels(name, convention), device, lambda case: _send(connection, (False, case))
        )
    except libraries.ImplementationNotFoundError as error:
        _send(connection, (True, str(error)))
        return
    _send(connection, (True, None))
    while True:
        method, *arguments = _receive(connection)
        _send(connection, (True, getattr(worker, method)(*arguments)))


def _send(connection: Connection, message: Any) -> None:
    """Send tensors by value. The connection's own pickler would put them in shared memory."""
    torch.save(message, buffer := io.BytesIO())
    connection.send_bytes(buffer.getbuffer())


def _receive(connection: Connection) -> Any:
    return torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)
