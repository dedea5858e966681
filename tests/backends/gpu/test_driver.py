"""The parameters that reach NVIDIA's driver, as a mock reads them."""

import ctypes
from types import SimpleNamespace

import pytest

from isonorm.backends.gpu import driver, libcuda
from isonorm.backends.gpu.compiler import KernelSpec, RuntimeArg

POINTER = RuntimeArg("*bf16", 16)
SCALARS = ((RuntimeArg("i64"), 1, RuntimeArg("u32")), RuntimeArg("fp32"), RuntimeArg("i32"), "CONFIG")
SIGNATURE = ((POINTER, None, POINTER), (None, POINTER), *SCALARS)
ARGUMENTS = ((2**40, 1, 2**32 - 1), 0.5, -3, "CONFIG")
TYPES = [ctypes.c_int64] * 4 + [ctypes.c_uint32, ctypes.c_float, ctypes.c_int32] + [ctypes.c_int64] * 2


@pytest.fixture
def make_launch(monkeypatch):
    """Returns a launch, and a list that records the driver's launches and the fallback's arguments."""

    def make(types=TYPES, status=0, concurrent=(), signature=SIGNATURE, arguments=ARGUMENTS, use_pdl=True, **metadata):
        records, pending = [], list(concurrent)

        def launch_kernel(config_pointer, _, parameters, __):
            if pending:
                launch(*pending.pop())
            config = config_pointer._obj
            values = [kind.from_address(address).value for kind, address in zip(types, parameters, strict=False)]
            records.append((config.grid[:], config.block[:], config.shared_bytes, config.stream, values))
            assert (config.attribute_count, config.attributes[0].id, config.attributes[0].value[0]) == (use_pdl, 6, 1)
            return status

        monkeypatch.setattr(libcuda, "load_library", lambda: SimpleNamespace(cuLaunchKernelEx=launch_kernel))
        monkeypatch.setattr(driver, "get_current_stream", lambda device_index: 2**33 + device_index)
        declarations = ", ".join(f".param .u{8 * ctypes.sizeof(kind)} p" for kind in types)
        kernel = SimpleNamespace(
            function=1,
            metadata=SimpleNamespace(**{"num_warps": 4, "shared": 64} | metadata),
            asm={"ptx": f".visible .entry kernel({declarations})"},
        )
        spec = KernelSpec(None, signature, 4, use_pdl)
        launch = driver.make_driver_launcher(kernel, spec, (9, 3, 2), arguments, 1, lambda *args: records.append(args))
        return launch, records

    return make


@pytest.mark.parametrize("use_pdl", [False, True])
def test_parameters_and_grid(make_launch, use_pdl):
    launch, records = make_launch(use_pdl=use_pdl)
    launch((16, 0, 2**45), (0, 32))
    assert records == [([9, 3, 2], [128, 1, 1], 64, 2**33 + 1, [16, 2**45, 32, 2**40, 2**32 - 1, 0.5, -3, 0, 0])]


def test_launches_of_one_kernel_keep_their_own_scalars(make_launch):
    (first, first_records), (second, second_records) = (
        make_launch(),
        make_launch(arguments=((7, 1, 8), 2.0, 9, "CONFIG")),
    )
    for launch in (second, first):
        launch((16, 0, 32), (0, 48))
    assert first_records[0][-1][3:7] == [2**40, 2**32 - 1, 0.5, -3]
    assert second_records[0][-1][3:7] == [7, 8, 2.0, 9]


def test_kernel_with_one_pointer(make_launch):
    launch, records = make_launch([ctypes.c_int64], signature=((None, POINTER),), arguments=())
    launch((0, 48))
    assert records[0][-1] == [48]


def test_block_includes_the_worker_warps_of_a_warp_specialized_kernel(make_launch):
    launch, records = make_launch(num_warps=12)
    launch((16, 0, 32), (0, 48))
    assert records[0][1] == [384, 1, 1]


def test_concurrent_launches_keep_their_addresses(make_launch):
    launch, records = make_launch(concurrent=[((48, 0, 64), (0, 80))])
    launch((16, 0, 32), (0, 96))
    assert [values[:4] for *_, values in records] == [[48, 64, 80, 2**40], [16, 32, 96, 2**40]]


@pytest.mark.parametrize(
    "options",
    [
        {"types": TYPES + TYPES[:1]},
        {"types": TYPES[:-3]},
        {"types": TYPES[::-1]},
        {"global_scratch_size": 8},
        {"instrumentation_mode": "consan"},
        {"arguments": ((0, 1, 2**32), 0.5, 0, "CONFIG")},
    ],
)
def test_unexpected_kernel_gets_no_driver_launch(make_launch, options):
    assert make_launch(**options) == (None, [])


def test_driver_error_falls_back(make_launch):
    launch, records = make_launch(status=201)
    launch((16, 0, 32), (0, 48))
    assert records[1:] == [((16, 0, 32), (0, 48))]
