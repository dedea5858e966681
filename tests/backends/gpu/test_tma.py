"""TMA launches of compiled `linear` kernels on a mock driver, against the PTX and Triton's own argument conversion."""

import ctypes
import inspect
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as triton_driver

import isonorm
from isonorm.backends.gpu import driver, launcher, libcuda, tma
from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.ops.linear.gpu import config as linear_config
from isonorm.ops.linear.gpu import launch as linear_launch
from support.problems import build_gemm_problem

HOPPER = GPUTarget("cuda", 90, 32)
STREAM = 2**33


class MockDriver:
    """Its tensor map is an index into `encoded`, followed by set bits."""

    def __init__(self):
        self.version, self.encode_status, self.encoded, self.launches = 13020, 0, [], []

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuTensorMapEncodeTiled(self, target, data_type, rank, base, shape, strides, box, element_strides, *modes):
        interleave, swizzle, promotion, fill = modes
        assert (target.value % 64, element_strides[:], interleave, promotion) == (0, [1] * rank, 0, 2)
        assert [array._type_ for array in (shape, strides, box)] == [ctypes.c_uint64] * 2 + [ctypes.c_uint32]
        (ctypes.c_int64 * 16).from_address(target.value)[:] = [len(self.encoded)] + [-1] * 15
        self.encoded.append((base.value, swizzle, data_type, box[:], shape[:], strides[: rank - 1], fill))
        return self.encode_status

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        self.launches.append(parameters[:])
        return 0


class MockKernel(SimpleNamespace):
    """A loaded kernel, whose public launcher records its arguments."""

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.public_launches.append(arguments)


@pytest.fixture
def mock_driver(monkeypatch):
    mock = MockDriver()
    monkeypatch.setattr(libcuda, "load_library", lambda: mock)
    monkeypatch.setattr(launcher, "get_target", lambda _: HOPPER)
    monkeypatch.setattr(launcher, "load_kernels", lambda *_: None)
    monkeypatch.setattr(launcher, "_kernels", {})
    monkeypatch.setattr(launcher, "get_sm_count", lambda _: 2)
    for module in (driver, launcher):
        monkeypatch.setattr(module, "get_current_stream", lambda _: STREAM)
    yield mock
    tma._intern_layout.cache_clear()


def make_linear(form=torch.bfloat16, out_dtype=torch.bfloat16, row_count=1):
    """Returns the mock kernel, a function that prepares its launch, and the operands' addresses."""
    x, weight = torch.ones(row_count, 640), torch.ones(512, 640)
    x, weight = (t.to(form) if isinstance(form, torch.dtype) else isonorm.quantize(t, form) for t in (x, weight))
    operands, problem = build_gemm_problem(x, weight, None, torch.empty(row_count, 512, dtype=out_dtype))
    spec = linear_config.make_kernel_spec(
        problem, linear_config.choose_tile_config(problem, linear_config.get_tile_configs(problem, HOPPER), 2), HOPPER
    )
    compiled = compile_kernel(spec, HOPPER)
    metadata = SimpleNamespace(**compiled.metadata._asdict())
    kernel = MockKernel(function=1, metadata=metadata, asm={"ptx": compiled.asm["ptx"]}, public_launches=[])
    launcher._kernels[None, spec] = kernel
    addresses = tuple(0 if tensor is None else 2**40 + 2**24 * index for index, tensor in enumerate(operands))
    return kernel, lambda: linear_launch.prepare_launch(problem, torch.device("cpu")), addresses


def convert_with_triton(monkeypatch, descriptor, metadata):
    """The parameters that Triton's launcher passes for a descriptor, with the tensor map as `MockDriver` records it."""

    def encode(address, swizzle, itemsize, data_type, box, shape, strides, fill):
        byte_strides = [itemsize * stride for stride in strides[-2::-1]]
        return address, swizzle, data_type, box[::-1], shape[::-1], byte_strides, fill

    utils = SimpleNamespace(fill_tma_descriptor=encode, fill_tma_descriptor_tiled=encode)
    convert = triton_driver.make_tensordesc_arg
    with monkeypatch.context() as context:
        context.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
        return convert(*(descriptor, metadata, None)[: len(inspect.signature(convert).parameters)])


@pytest.mark.parametrize(
    ("form", "out_dtype", "row_count", "descriptor_count"),
    [
        (torch.bfloat16, torch.bfloat16, 1, 2),
        (torch.float16, torch.float32, 256, 3),
        (isonorm.FP8(), torch.bfloat16, 64, 2),
    ],
    ids=["decode", "persistent", "fp8"],
)
def test_parameters_match_tritons_launcher(monkeypatch, mock_driver, form, out_dtype, row_count, descriptor_count):
    kernel, prepare, addresses = make_linear(form, out_dtype, row_count)
    launch = prepare()
    launch(addresses)
    assert not kernel.public_launches
    del kernel.function
    prepare()(addresses)
    ((_, *descriptors, x_extent, _, _, _),), (parameters,) = kernel.public_launches, mock_driver.launches
    assert len(kernel.metadata.tensordesc_meta) == descriptor_count

    parameter_iterator = iter(parameters)

    def read_parameters(*types):
        return [kind.from_address(next(parameter_iterator)).value for kind in types]

    pointers = [address for address in addresses if address]
    assert read_parameters(*[ctypes.c_uint64] * len(pointers)) == pointers
    for descriptor, metadata in zip(descriptors, kernel.metadata.tensordesc_meta, strict=False):
        index, *sizes = read_parameters(ctypes.c_int64, *[ctypes.c_int32] * 2, *[ctypes.c_int64] * 2)
        assert [mock_driver.encoded[index], *sizes] == convert_with_triton(monkeypatch, descriptor, metadata)
    assert read_parameters(ctypes.c_int32, ctypes.c_int64) == [x_extent[0], 640]


def test_tensor_maps_are_cached_by_address_and_shared_between_plans(mock_driver):
    _, prepare, addresses = make_linear()
    launch = prepare()
    launch(addresses)
    prepare()(addresses)
    launch((addresses[0] + 16, *addresses[1:]))
    launch(addresses)
    assert [base for base, *_ in mock_driver.encoded] == [addresses[0], addresses[3], addresses[0] + 16]
    assert [ctypes.c_int64.from_address(parameters[3]).value for parameters in mock_driver.launches] == [0, 0, 2, 0]


@pytest.mark.parametrize(("version", "expected"), [(13010, [~(1 << 21), -1]), (13020, [-1, -1])])
def test_old_drivers_flag_is_cleared_for_small_tensors(mock_driver, version, expected):
    mock_driver.version = version
    _, prepare, addresses = make_linear()
    prepare()(addresses)
    (parameters,) = mock_driver.launches
    assert [ctypes.c_int64.from_address(parameters[index] + 8).value for index in (3, 8)] == expected


FALLBACK_CAUSES = {
    "no function": lambda kernel, _: delattr(kernel, "function"),
    "no metadata": lambda kernel, _: delattr(kernel, "metadata"),
    "no asm": lambda kernel, _: delattr(kernel, "asm"),
    "no ptx": lambda kernel, _: kernel.asm.clear(),
    "no shared": lambda kernel, _: delattr(kernel.metadata, "shared"),
    "no tensordesc_meta": lambda kernel, _: delattr(kernel.metadata, "tensordesc_meta"),
    "no swizzle": lambda kernel, _: kernel.metadata.tensordesc_meta[0].pop("swizzle"),
    "unknown mode": lambda kernel, _: kernel.metadata.tensordesc_meta[1].update(new_mode=True),
    "other tensor map size": lambda kernel, _: kernel.asm.update(ptx=kernel.asm["ptx"].replace("[128]", "[256]")),
    "encoding fails": lambda _, mock: setattr(mock, "encode_status", 201),
}


@pytest.mark.parametrize("cause", FALLBACK_CAUSES)
def test_fallback_to_the_public_launcher(mock_driver, cause):
    kernel, prepare, addresses = make_linear()
    FALLBACK_CAUSES[cause](kernel, mock_driver)
    prepare()(addresses)
    assert not mock_driver.launches
    ((pointers, x, weight, out, *_),) = kernel.public_launches
    assert (pointers, x.base.data_ptr(), weight.base.data_ptr(), out) == (addresses, addresses[0], addresses[3], None)
    assert (x.shape, weight.shape, weight.strides) == ([1, 640], [512, 640], [640, 1])
