"""The disk cache of CPU kernels: its key, and recovery from damaged or unwritable entries."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from isonorm.backends.cpu import disk_cache, jit
from isonorm.backends.cpu.object_code import ObjectCode
from isonorm.backends.cpu.source_hash import collect_sources, compute_source_hash
from isonorm.ops.attention.cpu import forward as attention_forward
from isonorm.ops.linear.cpu import kernel as linear_kernel
from isonorm.ops.rowwise.cpu import backward as rowwise_backward
from isonorm.ops.rowwise.cpu import forward as rowwise_forward
from isonorm.ops.rowwise.cpu import packing
from support.subprocesses import run_python

PAYLOAD = bytes(range(1, 256)) * 16


@pytest.fixture
def cache_directories(tmp_path, monkeypatch):
    directories = [tmp_path / "installation", tmp_path / "user"]
    monkeypatch.setattr(disk_cache, "get_cache_directories", lambda: directories)
    return directories


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated checksum": lambda content: content[:10],
    "truncated payload": lambda content: content[:-1],
    "zeroed kilobyte": lambda content: content[:1024] + bytes(1024) + content[2048:],
    "flipped bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "appended bytes": lambda content: content + b"\0",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_entry_is_a_miss_until_rewritten(cache_directories, corruption):
    disk_cache.write_entry("key", PAYLOAD)
    (path,) = cache_directories[0].iterdir()
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert disk_cache.read_entry("key") is None
    disk_cache.write_entry("key", PAYLOAD)
    assert disk_cache.read_entry("key") == PAYLOAD


def test_entry_of_another_key_is_a_miss(cache_directories):
    disk_cache.write_entry("first", PAYLOAD)
    (path,) = cache_directories[0].iterdir()
    path.rename(path.with_stem("second"))
    assert disk_cache.read_entry("second") is None


def test_unwritable_directory_falls_back_to_the_next(cache_directories):
    cache_directories[0].touch()  # a file in its place stops root too, which permissions do not
    disk_cache.write_entry("key", PAYLOAD)
    assert disk_cache.read_entry("key") == PAYLOAD


def test_concurrent_writers_never_expose_a_partial_entry(cache_directories):
    def write_and_read(_):
        disk_cache.write_entry("key", PAYLOAD)
        return disk_cache.read_entry("key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) == {PAYLOAD}
    assert len(list(cache_directories[0].iterdir())) == 1


def test_object_code_with_an_unresolved_symbol_is_not_loadable():
    assert ObjectCode(["free"], b"").is_loadable()
    assert not ObjectCode(["free", "isonorm_undefined_symbol"], b"").is_loadable()


def test_processes_recover_from_a_full_or_corrupted_cache(tmp_path):
    source = f"""
import pathlib, resource, isonorm.ops.rowwise.cpu.launch
directory = pathlib.Path({str(tmp_path / "isonorm")!r})

def print_counts(max_file_bytes=None):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes or limits[0], limits[1]))
    check_rms_norm()
    compiled_count = len(isonorm.ops.rowwise.cpu.forward.process_rows.signatures)
    print("compiled", compiled_count, "files", len(list(directory.iterdir())))

run_in_child(print_counts, 100)
run_in_child(print_counts)
(path,) = directory.iterdir()
content = path.read_bytes()
path.write_bytes(content[:512] + bytes(1024) + content[1536:])
run_in_child(print_counts)
run_in_child(print_counts)
"""
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path)).splitlines() == [
        "compiled 1 files 0",
        "compiled 1 files 1",
        "compiled 1 files 1",
        "compiled 0 files 1",
    ]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def test_edit_of_a_transitive_import_invalidates_the_kernel(tmp_path):
    kernel_source = """
from isonorm.backends.cpu.simd import as_int64_pointer
from example.ops.problem import VALUE

def make_kernel():
    def kernel(begin, end, args_ptr):
        as_int64_pointer(args_ptr)[0] = VALUE
    return kernel
"""
    contents = {"ops/cpu/kernel.py": kernel_source, "ops/problem.py": "from example.core.numerics import VALUE"}
    write_files(tmp_path / "example", contents | {"__init__.py": "", "core/numerics.py": ""})
    source = f"""
import ctypes, pathlib
from isonorm.backends.cpu.jit import compile_kernel
sys.path.append({str(tmp_path)!r})
sys.dont_write_bytecode = True

def print_value():
    from example.ops.cpu.kernel import make_kernel
    value = ctypes.c_int64()
    ctypes.CFUNCTYPE(None)(compile_kernel(make_kernel).address)(0, 1, ctypes.byref(value))
    print(value.value)

for value in (1, 2, 1):
    pathlib.Path({str(tmp_path)!r}, "example/core/numerics.py").write_text(f"VALUE = {{value}}")
    run_in_child(print_value)
"""
    assert run_python(source, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split() == ["1", "2", "1"]
    assert len(list((tmp_path / "cache" / "isonorm").iterdir())) == 2


def test_every_form_of_import_is_followed(tmp_path, monkeypatch):
    kernel_source = '''import os, forms.plain as plain
"""A docstring.
import forms is not a statement here.
"""
from forms import (
    first,  # a comment (with parentheses)
    second as alias,
)
from forms import third, \\
    fourth
from . import sibling
from ..exports import NAME
def function():
    from forms.nested import NAME
'''
    imported = ["plain", "first", "second", "third", "fourth", "cpu.sibling", "exports.inner", "nested"]
    contents = {f"{name.replace('.', '/')}.py": "import forms.cpu.kernel" for name in [*imported, "gpu", "cpu.other"]}
    contents |= {"__init__.py": "", "cpu/__init__.py": "", "exports/__init__.py": "from .inner import NAME"}
    write_files(tmp_path / "forms", contents | {"cpu/kernel.py": kernel_source})
    monkeypatch.syspath_prepend(tmp_path)
    assert set(collect_sources("forms.cpu.kernel")) == {
        f"forms.{name}" for name in [*imported, "cpu.kernel", "exports"]
    }
    assert compute_source_hash("forms.missing") is None


KERNEL_FACTORIES = [
    rowwise_forward.make_forward_kernel,
    rowwise_backward.make_backward_kernel,
    packing.make_packing_kernel,
    linear_kernel.make_gemm_kernel,
    attention_forward.make_attention_kernel,
]


@pytest.mark.parametrize("factory", KERNEL_FACTORIES, ids=lambda factory: factory.__name__)
def test_key_covers_the_compiler_and_no_unrelated_package(factory):
    module_names = set(collect_sources(factory.__module__))
    assert {factory.__module__, jit.compile_kernel.__module__, ObjectCode.__module__} <= module_names
    assert "isonorm" not in module_names
    components = {component for name in module_names for component in name.split(".")}
    assert not components & {"gpu", "models", "compat", "cli", "audit", "bench"}
