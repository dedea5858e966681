"""The GPU kernels of the KV cache write: in Triton's interpreter, compiled, and launched on a mock."""

import re
from unittest import mock

import pytest
import torch

from isonorm.backends.gpu import driver, launcher
from isonorm.backends.gpu.compiler import compile_kernel
from support.compilation import (
    HOPPER,
    TARGETS,
    assert_preserves_negative_zero,
    assert_shared_memory_fits,
    get_arch_name,
    get_stack_bytes,
)
from support.interpreter import INTERPRETER_TARGET
from support.kv_cache_cases import LAYOUTS, CacheCall, CacheCase, assert_matches_separate_steps, run_on_gpu_backend
from support.launches import assert_matches_signature
from support.tensors import E4M3, E5M2, FNUZ, FP16, FP32

KERNEL_NAMES = {
    "qk_rms_norm": "qk_cache_write_kernel",
    "qk_rotary": "qk_cache_write_kernel",
    "write_kv_cache": "kv_cache_write_kernel",
}
# The interpreter is exact for float32 and float16, but not for bfloat16.
INTERPRETED_CASES = {
    **{layout: CacheCase(layout=layout, dtype=FP16, head_size=32) for layout in LAYOUTS},
    "in place": CacheCase(dtype=FP32, in_place=True, slots_dtype=torch.int32, cache_dtype=E4M3, scales="per head"),
    "rotary": CacheCase("qk_rotary", "hnd", FP16, E5M2, "number", rope={"interleaved": True}),
    "partial rotary": CacheCase(dtype=FP32, head_size=80, v_head_size=72, rope={"rotary_dim": 32}, in_place=True),
    "no rotary": CacheCase(dtype=FP32, cache_dtype=FNUZ, scales="tensor", rope=None, options={"out_dtype": FP16}),
    "one head": CacheCase(dtype=FP16, heads=1, kv_heads=1, head_size=32, cache_dtype=E4M3, scales="per head"),
    "norm across heads": CacheCase("qk_rms_norm", "hnd", FP32, E4M3, "per head", flat=True, kv_heads=3, head_size=48),
    "flat rotary": CacheCase("qk_rotary", "transposed", FP16, flat=True, in_place=True, head_size=32),
    "transposed inputs": CacheCase(dtype=FP16, head_size=32, rope=None, transposed=True),
    "64-bit offsets": CacheCase(dtype=FP16, head_size=32, cache_dtype=E4M3, page_stride=2**30),
    "write": CacheCase("write_kv_cache", "interleaved", FP16, head_size=192, v_head_size=128),
    "flat write": CacheCase("write_kv_cache", "slots", FP32, E4M3, "per head", flat=True, head_size=5, rope=None),
}


def replace_launcher(target, load_kernels, make_launcher):
    return mock.patch.multiple(
        launcher, get_target=lambda _: target, load_kernels=load_kernels, make_launcher=make_launcher
    )


def interpret_case(name, is_small_batch):
    from isonorm.ops.rowwise.gpu import launch as rowwise_launch

    def to_pointer(declared, tensor):
        return None if declared is None else tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor

    def make_launcher(spec, grid, arguments, _):
        return lambda *operands: spec.kernel[(grid,)](
            *(
                type(declared)(*map(to_pointer, declared, tensors))
                for declared, tensors in zip(spec.signature, operands, strict=False)
            ),
            *arguments,
        )

    with (
        replace_launcher(INTERPRETER_TARGET, lambda *_: None, make_launcher),
        mock.patch.object(rowwise_launch, "_find_bucket", lambda buckets, _: (min if is_small_batch else max)(buckets)),
        mock.patch.object(rowwise_launch, "_configure_qk_kernel", rowwise_launch._configure_qk_kernel.__wrapped__),
    ):
        assert_matches_separate_steps(CacheCall(INTERPRETED_CASES[name]), run_on_gpu_backend)


@pytest.mark.parametrize("name", INTERPRETED_CASES)
def test_interpreted_kernel_matches_cpu(pool, name):
    pool.submit(interpret_case, name, False).result()


@pytest.mark.parametrize("name", ["in place", "norm across heads"])
def test_interpreted_small_batch_kernel_matches_cpu(pool, name):
    pool.submit(interpret_case, name, True).result()


def record_specs(case, token_count, target=HOPPER):
    """Check the call's launches against their signatures. Return their specs, and all the specs that it loads."""
    launched_specs, loaded_specs = [], set()

    def make_launcher(spec, grid, arguments, _):
        def launch(*operands):
            addresses = [tuple(t.data_ptr() if torch.is_tensor(t) else t for t in tensors) for tensors in operands]
            assert_matches_signature(spec.signature, (*addresses, *arguments))
            assert grid > 0
            launched_specs.append(spec)

        return launch

    with replace_launcher(target, lambda required, other, _: loaded_specs.update(required, other), make_launcher):
        run_on_gpu_backend(CacheCall(case, token_count))
    return launched_specs, loaded_specs


@pytest.mark.parametrize("name", INTERPRETED_CASES)
def test_one_launch_of_a_precompiled_kernel_for_any_token_count(name):
    case = INTERPRETED_CASES[name]
    _, precompiled_specs = record_specs(case, 1)
    for token_count in (1, 2, 100, 3000):
        (spec,), _ = record_specs(case, token_count)
        assert spec.kernel.__name__ == KERNEL_NAMES[case.function]
        assert spec in precompiled_specs


def compile_case(case, token_count, target):
    (spec,), _ = record_specs(case, token_count, target)
    return compile_kernel(spec, target)


@pytest.mark.parametrize(
    ("case", "token_count"),
    [
        (CacheCase(in_place=True), 1),
        (CacheCase(layout="interleaved", cache_dtype=E4M3, scales="per head"), 1),
        (CacheCase(layout="hnd"), 3000),
        (CacheCase("qk_rotary", "slots", cache_dtype=E4M3, scales="number"), 3000),
        (CacheCase(layout="hnd", flat=True, heads=32, kv_heads=16), 3000),
        (CacheCase("write_kv_cache"), 1),
    ],
    ids=["small", "small fp8", "large", "large fp8", "flat", "write"],
)
def test_hopper_kernel_stores_full_vectors_without_spills(tmp_path, case, token_count):
    kernel = compile_case(case, token_count, HOPPER)
    ptx = kernel.asm["ptx"]
    # Eight columns are 128 bits, or 64 in FP8.
    expected_widths = {"v4.b32", "v2.b32"} if case.cache_dtype else {"v4.b32"}
    assert set(re.findall(r"st\.global\S*?\.((?:v\d\.)?b\d+)\s", ptx)) == expected_widths
    assert get_stack_bytes(kernel, tmp_path) == 0
    assert kernel.metadata.shared <= 64  # only statistics pass through shared memory, and no tile
    assert not re.search(
        r"\b(fma|div\.(full|approx))\.\S*f32", re.sub(r"(?s)begin inline asm.*?end inline asm", "", ptx)
    )


@pytest.mark.parametrize("name", ["transposed", "slots", "transposed inputs", "norm across heads", "flat write"])
def test_hopper_kernel_compiles_for_other_layouts(tmp_path, name):
    assert get_stack_bytes(compile_case(INTERPRETED_CASES[name], 3000, HOPPER), tmp_path) == 0


@pytest.mark.parametrize(("function", "tuple_count"), [("qk_rms_norm", 2), ("write_kv_cache", 1)])
def test_driver_launcher_accepts_the_kernel(function, tuple_count):
    """Otherwise every call would take Triton's slower launcher."""
    (spec,), _ = record_specs(CacheCase(function), 1)
    layout = driver._lay_out_parameters(spec.signature, tuple_count)
    assert driver._has_parameter_sizes(compile_kernel(spec, HOPPER), layout.sizes)


@pytest.mark.parametrize("target", [target for target in TARGETS if target != HOPPER], ids=get_arch_name)
def test_kernels_compile_for_other_architectures(target):
    for case in (
        CacheCase(dtype=FP16, cache_dtype=FNUZ, scales="per head"),
        CacheCase("write_kv_cache", "unaligned", slots_dtype=torch.int32),
    ):
        kernel = compile_case(case, 1, target)
        assert_shared_memory_fits(kernel, target)
        assert not re.search(r"cvt\S*(e4m3|e5m2|fp8|bf8)", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
        if target.backend == "hip":
            assert_preserves_negative_zero(kernel)
