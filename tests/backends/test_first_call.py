"""A first call imports a backend and compiles a kernel. It survives Ctrl-C, `fork`, small stacks and process exit."""

import threading

import pytest

from isonorm.backends.compiler_thread import map_in_compiler_threads, run_in_compiler_thread
from support.subprocesses import run_python

# `call_at(event, action)` calls `action` once, in the thread that does the work: when the module named `event` is
# imported, or at the start of compilation number `event`.
HOOKS = """
import itertools

def call_at(event, action):
    if isinstance(event, str):
        class Finder:
            def find_spec(self, name, *_):
                if name == event and pending:
                    pending.pop()()
        pending = [action]
        sys.meta_path.insert(0, Finder())
    else:
        import numba.core.event
        class Listener(numba.core.event.Listener):
            def on_start(self, _):
                if next(counter) == event:
                    action()
            def on_end(self, _):
                pass
        counter = itertools.count()
        numba.core.event.register("numba:compile", Listener())

def interrupt_and_retry(event, call):
    interrupted = threading.Event()
    def send_interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(10)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call_at(event, send_interrupt)
    try:
        call()
    except KeyboardInterrupt:
        interrupted.set()
    assert interrupted.is_set()
    call()
    print(event)

def fork_during_call(event, call):
    reached, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)
    call_at(event, lambda: (reached.set(), forking.wait(10)))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        assert reached.wait(100)
        run_in_child(call)
        future.result()
    print(event)
"""
SCENARIOS = ["interrupt_and_retry", "fork_during_call"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_cpu_backend_survives(scenario, tmp_path):
    """The first two events need an empty disk cache: a helper's compilation, and Numba's lazy initialization."""
    events = [5, "numba.np.linalg", "numba.core.types", "numba.core.typing.templates", "isonorm.ops.rowwise.cpu.launch"]
    source = f"""
for index, event in enumerate({events}):
    os.environ["NUMBA_CACHE_DIR"] = os.path.join({str(tmp_path)!r}, str(min(index, 1)))
    run_in_child({scenario}, event, check_rms_norm)
"""
    assert run_python(HOOKS + source).split() == list(map(str, events))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_gpu_backend_import_survives(scenario):
    pytest.importorskip("triton")
    events = ["triton.runtime.jit", "triton.language.math", "isonorm.ops.rowwise.gpu.launch"]
    source = f"""
def load_backend():
    assert callable(isonorm.backends.loader.load_backend(torch.device("cuda"), "rowwise").prepare_launch)
    assert callable(sys.modules["triton"].language.core.load)
for event in {events}:
    run_in_child({scenario}, event, load_backend)
"""
    assert run_python(HOOKS + source).split() == events


def test_task_runs_in_another_thread_and_can_nest():
    outer, inner = run_in_compiler_thread(lambda: (threading.get_ident(), run_in_compiler_thread(threading.get_ident)))
    assert outer == inner != threading.get_ident()


def test_task_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_in_compiler_thread(divmod, 1, 0)


def test_mapped_calls_run_concurrently_and_can_nest():
    barrier = threading.Barrier(3)

    def negate(value):
        barrier.wait(60)
        return run_in_compiler_thread(int.__neg__, value)

    assert map_in_compiler_threads(negate, [1, 2, 3]) == [-1, -2, -3]
    with pytest.raises(ZeroDivisionError):
        map_in_compiler_threads(lambda value: 1 / value, [1, 0, 2])


def test_kernel_compilation_survives_ctrl_c_fork_and_small_stacks():
    pytest.importorskip("triton")
    source = """
import json
from isonorm.backends.gpu import launcher

def compile_deeply(spec, target):
    __import__(spec)
    json.loads("[" * 5000 + "]" * 5000)  # recurses in C, past a 128 KiB stack
    return {(1, 1, 1): None}

launcher.get_target, launcher.compile_kernel = lambda _: None, compile_deeply
sys.modules.pop("colorsys", None)
threading.stack_size(128 * 1024)
for scenario in (interrupt_and_retry, fork_during_call):
    run_in_child(scenario, "colorsys", lambda: launcher.load_kernels(["colorsys"], ["json"], 0))
"""
    assert run_python(HOOKS + source).split() == ["colorsys"] * 2


def test_task_runs_in_the_caller_if_no_thread_can_start(monkeypatch):
    def fail_to_start(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", fail_to_start)
    assert run_in_compiler_thread(threading.get_ident) == threading.get_ident()


def test_first_call_from_a_128_kib_stack_and_at_exit(tmp_path):
    source = """
import atexit
atexit.register(lambda: print(check_rms_norm(8)))
threading.stack_size(128 * 1024)
with ThreadPoolExecutor(1) as pool:
    print(pool.submit(check_rms_norm).result())
"""
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path)) == "None\nNone\n"


def test_exit_waits_for_an_interrupted_compilation(tmp_path):
    source = """
signal.signal(signal.SIGINT, lambda *_: sys.exit())
call_at(5, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
check_rms_norm()
print("not interrupted")
"""
    assert run_python(HOOKS + source, NUMBA_CACHE_DIR=str(tmp_path)) == ""
    assert len(list(tmp_path.rglob("*.kernel"))) == 1
