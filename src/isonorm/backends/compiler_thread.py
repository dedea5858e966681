"""Runs backend imports and kernel compilation in a separate thread, one task at a time.

- Python raises `KeyboardInterrupt` in the main thread only. Ctrl-C ends the wait, and the task still completes, so
  no module or compiler registry is left partially initialized.
- The thread has a large stack, whatever the caller's is. Numba and LLVM recurse deeply.
- `fork` waits for the running task. The child would otherwise inherit import and compiler locks with no owner.

The caller uses only primitives that are implemented in C. `threading.Thread` and `Future` acquire their locks in Python
code, where a `KeyboardInterrupt` can leave one locked.
"""

import _thread
import atexit
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

STACK_BYTES = 16 * 2**20

Outcome = tuple[Any, BaseException | None]  # a result, or an exception

_thread_state = threading.local()
_task_lock = threading.RLock()
_stack_size_lock = threading.RLock()  # `threading.stack_size` is process-wide
for _lock in (_stack_size_lock, _task_lock):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def run_in_compiler_thread[*Args, Result](function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Return `function(*args)`, or raise its exception."""
    if getattr(_thread_state, "in_task", False):
        return function(*args)
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def run_task() -> None:
        with _task_lock:
            try:
                _thread_state.in_task = True
                outcomes.put((function(*args), None))
            except BaseException as error:
                outcomes.put((None, error))
            finally:
                _thread_state.in_task = False

    if not _start_thread(run_task):
        run_task()
    result, error = outcomes.get()
    if error is not None:
        raise error
    return result


def map_in_compiler_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each item, or raise the first exception. The calls run concurrently, as one task."""
    return run_in_compiler_thread(_map_concurrently, function, items)


def _map_concurrently(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    def call_in_task(item: Any) -> Outcome:
        _thread_state.in_task = True
        try:
            return function(item), None
        except BaseException as error:
            return None, error

    def start_call(item: Any) -> queue.SimpleQueue[Outcome]:
        outcome: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        if not _start_thread(lambda: outcome.put(call_in_task(item))):
            outcome.put(call_in_task(item))
        return outcome

    pending = [start_call(item) for item in items]
    outcomes = [outcome.get() for outcome in pending]
    for _, error in outcomes:
        if error is not None:
            raise error
    return [result for result, _ in outcomes]


def _start_thread(target: Callable[[], None]) -> bool:
    """Return False if no thread can be started: at interpreter shutdown, or at the process's thread limit."""
    with _stack_size_lock:
        previous_bytes = threading.stack_size(STACK_BYTES)
        try:
            _thread.start_new_thread(target, ())
        except RuntimeError:
            return False
        finally:
            threading.stack_size(previous_bytes)
    return True


@atexit.register
def _wait_for_task() -> None:
    """A task outlives an interrupted caller, and process exit would destroy LLVM's static objects while it runs."""
    with _task_lock:
        pass
