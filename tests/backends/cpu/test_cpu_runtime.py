"""Threads, forks, floating-point modes and Numba's compiler pipelines."""

from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

import isonorm
from isonorm.audit.inputs import make_edge_case_rows
from isonorm.backends.cpu import jit
from support import spec
from support.assertions import assert_bitwise_equal
from support.subprocesses import run_python
from support.tensors import FP32


@pytest.fixture
def _restore_threads():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def test_import_loads_no_back_end():
    assert run_python("print({'triton', 'numba', 'transformers', 'typer'} & set(sys.modules))") == "set()\n"


@pytest.mark.usefixtures("_restore_threads")
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_result_is_independent_of_the_thread_count(thread_count):
    x = make_edge_case_rows((333, 1000), FP32, 0)
    torch.set_num_threads(thread_count)
    assert_bitwise_equal(isonorm.layer_norm(x), spec.evaluate("layer_norm", x))


@pytest.mark.usefixtures("_restore_threads")
def test_concurrent_calls_from_python_threads():
    inputs = [make_edge_case_rows((100, 1016), FP32, seed) for seed in range(8)]
    expected = [spec.evaluate("rms_norm", x) for x in inputs]
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        for y, expected_y in zip(pool.map(isonorm.rms_norm, inputs * 10), expected * 10, strict=True):
            assert_bitwise_equal(y, expected_y)


def test_forked_child_of_a_threaded_parent():
    source = """
torch.set_num_threads(2)
x = torch.randn(333, 1000)
expected = isonorm.layer_norm(x).numpy()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((isonorm.layer_norm(x).numpy() != expected).any()))
print(os.wait()[1])
"""
    assert run_python(source) == "0\n"


def test_flush_to_zero_mode_is_ignored_and_restored():
    x = make_edge_case_rows((16, 1000), FP32, 0)
    expected = spec.evaluate("layer_norm", x)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        y = isonorm.layer_norm(x)
        still_flushing = float(torch.tensor(2e-38) / 4) == 0
    finally:
        torch.set_flush_denormal(False)
    assert_bitwise_equal(y, expected)
    assert still_flushing


PUBLIC_PIPELINE_CAUSES = {
    "untested release": "numba.version_info = numba.version_info._replace(short=(9, 9))",
    "missing class": "del numba.core.cpu.CPUTargetOptions",
    "missing method": "del numba.core.codegen.CPUCodeLibrary._verify_declare_only_symbols",
}


def test_numba_pipeline_is_public_unless_private_names_are_known():
    source = f"""
import numba
def print_pipeline(cause):
    exec(cause)
    from isonorm.backends.cpu import jit
    print("private" if jit.HELPER_OPTIONS or jit.KERNEL_OPTIONS else "public")
for cause in {["", *PUBLIC_PIPELINE_CAUSES.values()]}:
    run_in_child(print_pipeline, cause)
"""
    default, *fallbacks = run_python(source).split()
    assert default == ("private" if numba.version_info.short == jit.TESTED_NUMBA_RELEASE else "public")
    assert fallbacks == ["public"] * len(PUBLIC_PIPELINE_CAUSES)


def test_public_numba_pipeline_is_bitwise_identical_and_cached(tmp_path):
    source = f"""
import numba
from support.spec import evaluate
from support.assertions import assert_bitwise_equal
from isonorm.audit.inputs import make_edge_case_rows
{PUBLIC_PIPELINE_CAUSES["untested release"]}
def check_layer_norm():
    x = make_edge_case_rows((16, 100), torch.float32, 0)
    threading.stack_size(128 * 1024)
    with ThreadPoolExecutor(1) as pool:
        assert_bitwise_equal(pool.submit(isonorm.layer_norm, x).result(), evaluate("layer_norm", x))
    compiled_count = len(isonorm.ops.rowwise.cpu.forward.process_rows.signatures)
    print("isonorm.backends.cpu.numba_private" in sys.modules, compiled_count)
run_in_child(check_layer_norm)
run_in_child(check_layer_norm)
"""
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path)) == "False 1\nFalse 0\n"
