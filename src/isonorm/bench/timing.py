"""Timers, in microseconds per call. Implementations alternate within each round, so drift affects all equally."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

ROUNDS = 9
ROUND_SECONDS = 0.002
MAX_CALLS = 200

Calls = Sequence[Callable[[], Any]]  # the same call on different buffers, run round-robin
Timer = Callable[[], float]  # runs one round, and returns the seconds per call


def measure_eager_times(implementations: Mapping[str, Calls], device: torch.device) -> dict[str, float]:
    return measure_medians({name: make_eager_timer(calls, device) for name, calls in implementations.items()})


def measure_graph_times(implementations: Mapping[str, Calls], expected_seconds: float) -> dict[str, float]:
    stream = torch.cuda.Stream()
    return measure_medians(
        {name: make_graph_timer(calls, expected_seconds, stream) for name, calls in implementations.items()}
    )


def make_eager_timer(calls: Calls, device: torch.device) -> Timer:
    """Time back-to-back calls by the wall clock, which gives the larger of the host and device times."""
    _measure_wall_seconds(calls, len(calls), device)
    count = _count_calls_per_round(calls, _measure_wall_seconds(calls, len(calls), device))
    return lambda: _measure_wall_seconds(calls, count, device)


def make_graph_timer(calls: Calls, expected_seconds: float, stream: torch.cuda.Stream) -> Timer:
    """Capture back-to-back calls in a CUDA graph on `stream`, and time its replay on the device."""
    count = _count_calls_per_round(calls, expected_seconds)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            _run_calls(calls, count)
        finally:  # a stream that is left capturing would fail every later call
            graph.capture_end()

    def replay() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed replay is being queued
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / count

    return replay


def _count_calls_per_round(calls: Calls, seconds: float) -> int:
    return len(calls) * max(1, min(int(ROUND_SECONDS / seconds), MAX_CALLS) // len(calls))


def _run_calls(calls: Calls, count: int) -> None:
    # Holding the latest results makes the allocator rotate the outputs too.
    results: collections.deque[Any] = collections.deque(maxlen=len(calls) - 1)
    for call in itertools.islice(itertools.cycle(calls), count):
        results.append(call())


def _measure_wall_seconds(calls: Calls, count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    _run_calls(calls, count)
    synchronize()
    return (time.perf_counter() - start) / count


def measure_medians(timers: Mapping[str, Timer], round_count: int = ROUNDS) -> dict[str, float]:
    """Return each timer's median over `round_count` rounds, in microseconds."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(round_count)]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in timers}
