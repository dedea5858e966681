"""CPU kernels keep large buffers in a per-thread heap workspace, and so run on small thread stacks."""

import platform

import pytest

from support.subprocesses import run_python

# Every kind of kernel, with enough tasks for two threads. Later calls need larger workspaces than earlier ones.
CALLS = """
from support.assertions import assert_bitwise_equal
from support.tensors import FP32, randn

x, weight, matrix, heads = randn(256, 256), randn(256), randn(300, 256), randn(1, 2, 128, 256)
strided, rope = randn(256, 512)[:, ::2], isonorm.Rope(*randn(2, 256, 128, dtype=FP32))
stages = dict.fromkeys(("gate", "mod_scale", "mod_shift"), strided)

def compute_gradients():
    inputs = [x.T.requires_grad_(), weight.clone().requires_grad_()]
    return torch.autograd.grad(isonorm.layer_norm(*inputs), inputs, x.T)

calls = [
    lambda: isonorm.attention(heads, heads, heads, causal=True),
    lambda: isonorm.linear(x.T, matrix),
    lambda: isonorm.rms_norm(x.T),
    lambda: isonorm.rotary(x, rope),
    lambda: isonorm.rotary(randn(4, 16384), isonorm.Rope(*randn(2, 4, 8192, dtype=FP32))),
    lambda: isonorm.add_layer_norm(strided, strided, weight, weight, **stages, quant=isonorm.FP8()),
    compute_gradients,
]
"""


def test_kernels_run_on_128_kib_stacks():
    source = """
threading.stack_size(128 * 1024)
with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[2]) as pool:
    results = [pool.submit(call).result() for call in calls]
torch.set_num_threads(1)
for call, result in zip(calls, results, strict=True):
    assert_bitwise_equal(result, call())
print(len(results), threading.stack_size())
"""
    assert run_python(CALLS + source, OMP_STACKSIZE="128K") == f"7 {128 * 1024}\n"


MALLOC_STATISTICS = """
import ctypes
class MallocInfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]
mallinfo2 = ctypes.CDLL(None).mallinfo2
mallinfo2.restype = MallocInfo

def get_allocated_bytes():
    counters = mallinfo2().counters
    return counters[4] + counters[7]  # hblkhd + uordblks
"""
requires_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")


@requires_glibc
def test_workspace_is_freed_at_thread_exit():
    source = """
def run_calls():
    torch.set_num_threads(1)
    for call in calls[:3]:
        call()
    return get_allocated_bytes()

run_calls()
initial_bytes = get_allocated_bytes()
for _ in range(64):
    with ThreadPoolExecutor(1) as pool:
        bytes_in_thread = pool.submit(run_calls).result()
print(bytes_in_thread - initial_bytes, get_allocated_bytes() - initial_bytes)
"""
    bytes_in_thread, retained_bytes = map(int, run_python(CALLS + MALLOC_STATISTICS + source).split())
    assert bytes_in_thread > 2**19
    assert retained_bytes < 2**22  # `join` returns before the last threads have run their destructors


@requires_glibc
def test_failed_workspace_allocation_raises_memory_error():
    source = """
import ctypes, resource
torch.set_num_threads(1)
calls = [
    lambda: isonorm.attention(*[heads[:, :, :1]] * 3, causal=True),
    lambda: isonorm.linear(x.T[:8], matrix[:8]),
    lambda: isonorm.rms_norm(x.T[:8]),
]
expected = [call() for call in calls]
libc, limits = ctypes.CDLL(None), resource.getrlimit(resource.RLIMIT_AS)
libc.malloc.restype = ctypes.c_void_p

def count_memory_errors():
    error_count = 0
    resource.setrlimit(resource.RLIMIT_AS, (0, limits[1]))
    while libc.malloc(2**17):  # exhausts the free blocks that could hold a workspace
        pass
    for call in calls:
        try:
            call()
        except MemoryError as error:
            error_count += "workspace" in str(error)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_bitwise_equal(tuple(call() for call in calls), tuple(expected))
    return error_count

with ThreadPoolExecutor(1) as pool:
    pool.submit(torch.ones, 1).result()
    print(pool.submit(count_memory_errors).result())
"""
    assert run_python(CALLS + source) == "3\n"
