"""Grids, resource limits and Gluon kernels."""

import pytest
import triton
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import compiler, launcher
from isonorm.backends.gpu.compiler import KernelSpec, RuntimeArg
from isonorm.ops.linear.gpu import config as linear_config


@pytest.mark.parametrize(("backend", "programs"), [("cuda", 2**31), ("hip", 2**24)])
def test_a_grid_past_the_limit_is_refused(monkeypatch, backend, programs):
    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget(backend, 0, 64))
    with pytest.raises(ValueError, match=rf"at most \({programs - 1}, .* got \({programs}, 1, 1\)"):
        launcher.make_launcher(KernelSpec(None, (), 4, False), programs, (), 0)


def test_a_kernel_that_exceeds_shared_memory_names_the_architecture(monkeypatch):
    class OversizedKernel:
        def __getitem__(self, grid):
            raise triton.OutOfResources(98304, 65536, "shared memory")

    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget("cuda", 75, 32))
    monkeypatch.setattr(launcher, "compile_kernel", lambda *_, **__: OversizedKernel())
    with pytest.raises(
        NotImplementedError, match=r"kernel gemm_kernel exceeds a limit of sm_75.* shared memory is 98304"
    ):
        launcher.load_kernels([KernelSpec(linear_config.gemm_kernel, (), 4, False)], (), 0)


@pytest.mark.parametrize("grid", [(1, 65536), (1, 1, 65536), (1, 1, 1, 1)])
def test_outer_grid_axes_are_checked(monkeypatch, grid):
    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget("cuda", 90, 32))
    with pytest.raises(ValueError, match="the launch grid must be at most"):
        launcher.make_launcher(KernelSpec(None, (), 4, False), grid, (), 0)


@pytest.mark.parametrize(("grid", "expected"), [(5, (5, 1, 1)), ((5, 3), (5, 3, 1)), ((5, 3, 2), (5, 3, 2))])
def test_public_launcher_receives_three_axes(monkeypatch, grid, expected):
    launches, spec = [], KernelSpec(None, ((RuntimeArg("*fp32"),), RuntimeArg("i32")), 4, False)

    class MockKernel:
        def __getitem__(self, grid):
            return lambda *arguments, stream: launches.append((grid, arguments, stream))

    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget("hip", "gfx942", 64))
    monkeypatch.setattr(launcher, "get_current_stream", lambda _: 7)
    monkeypatch.setattr(launcher, "_kernels", {(0, spec): MockKernel()})
    launcher.make_launcher(spec, grid, (9,), 0)((16,))
    assert launches == [(expected, ((16,), 9), 7)]


@pytest.mark.skipif(not compiler.HAS_GLUON, reason="needs Gluon")
def test_gluon_kernel_compiles_with_a_register_limit(monkeypatch):
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def store_one(ptrs):
        gl.store(ptrs[0], 1.0)

    spec = KernelSpec(store_one, ((RuntimeArg("*fp32"),),), 4, False, max_registers=64)
    assert ".maxnreg 64" in compiler.compile_kernel(spec, GPUTarget("cuda", 90, 32)).asm["ptx"]
    monkeypatch.setattr(compiler, "HAS_GLUON", False)
    with pytest.raises(NotImplementedError, match="kernel store_one requires Gluon"):
        compiler.compile_kernel(spec, GPUTarget("cuda", 90, 32))
