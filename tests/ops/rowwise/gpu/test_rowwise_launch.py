"""Launch arguments match their kernel's signature, and cached kernel specs match uncached ones."""

import math

import pytest
import torch

import isonorm
from isonorm.backends.gpu import launcher
from isonorm.ops.rowwise.gpu import backward_launch as rowwise_backward_launch
from isonorm.ops.rowwise.gpu import launch as rowwise_launch
from isonorm.ops.rowwise.gpu import signature
from isonorm.ops.rowwise.gpu.config import configure_passes, split_into_phases
from isonorm.ops.rowwise.gpu.heuristics import get_batch_buckets
from support.launches import CPU, get_addresses, run_launch
from support.problems import build_backward_problem, build_row_problem
from support.tensors import BF16


@pytest.mark.parametrize("row_count", [1, 3000])
@pytest.mark.parametrize("width", [100, 18944])
@pytest.mark.parametrize("quant", [None, isonorm.FP8()], ids=str)
def test_activation(launched, row_count, width, quant):
    x, up = torch.empty(row_count, 2 * width, dtype=BF16).chunk(2, -1)
    params, operands, problem = build_row_problem("silu", x=x, weight=up, quant=quant)
    run_launch(
        rowwise_launch.prepare_launch(params, problem._replace(alignment=math.gcd(16, up.data_ptr())), CPU), operands
    )
    assert launched == ["rowwise_forward_kernel"]


@pytest.mark.parametrize(("row_count", "launch_count"), [(1, 3), (32, 3), (33, 1)])
def test_very_wide_rows(launched, row_count, launch_count):
    params, operands, problem = build_row_problem("layer", x=torch.empty(row_count, 140000, dtype=BF16))
    run_launch(rowwise_launch.prepare_launch(params, problem, CPU), operands)
    assert launched == ["rowwise_forward_kernel"] * launch_count


@pytest.mark.parametrize("row_count", [2, 3000])
@pytest.mark.parametrize(
    ("width", "in_place", "launch_count"), [(5120, False, 1), (5121, False, 2), (20000, True, 1)], ids=str
)
def test_wide_transposed_rows_are_copied_first(launched, row_count, width, in_place, launch_count):
    x = torch.empty(width, row_count, dtype=BF16).T
    params, operands, problem = build_row_problem("rms", x=x, weight=x[0].clone(), out=x if in_place else None)
    run_launch(rowwise_launch.prepare_launch(params, problem, CPU), operands)
    assert launched == ["rowwise_forward_kernel"] * launch_count


@pytest.mark.parametrize("row_count", [1, 3000])
@pytest.mark.parametrize("k_width", [128, 4096])
def test_qk(launched, row_count, k_width):
    table = torch.empty(9, 72)[:, :64]
    rope = isonorm.Rope(table, table, torch.ones(row_count, dtype=torch.int32), head_size=128)
    calls = [
        build_row_problem("rms", x=torch.empty(row_count, width, dtype=BF16), rope=rope) for width in (4096, k_width)
    ]
    all_params, operands, problems = zip(*calls, strict=True)
    rowwise_launch.prepare_qk_launch(all_params[0], problems, CPU)(*map(get_addresses, operands))
    assert launched == ["qk_forward_kernel"]


@pytest.mark.parametrize("width", [100, 4096, 10000])
def test_backward(launched, width):
    x = torch.empty(3, 50, width, dtype=BF16)
    tensors = {"x": x, "dy": x[:1, :1, :1].expand_as(x), "statistics": torch.empty(3, 50, 4), "weight": x[0, 0]}
    params, operands, problem = build_backward_problem("rms", "x weight", **tensors)
    run_launch(rowwise_backward_launch.prepare_launch(params, problem, CPU), operands)
    assert launched == [
        *(["backward_means_kernel"] if width > 8192 else []),
        "rowwise_backward_kernel",
        "reduce_splits_kernel",
    ]


def record_launches(monkeypatch):
    records = []
    monkeypatch.setattr(launcher, "make_launcher", lambda *launch: records.append(launch[:-1]))
    return records


def list_bucket_edges(params, width):
    return sorted({2, 3, *(bucket + step for bucket in get_batch_buckets(params, width) for step in (-1, 0, 1))} - {0})


LAYOUTS = {
    "dense": lambda new, rows, width: new(rows, width),
    "padded": lambda new, rows, width: new(rows, width + 2 * (rows % 5))[:, :width],
    "transposed": lambda new, rows, width: new(width, rows).T,
    "two row dimensions": lambda new, rows, width: new(2, rows, width).transpose(0, 1),
}


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("function", "width", "quant"),
    [
        ("rms", 128, None),
        ("layer", 40000, None),
        ("silu", 1024, isonorm.FP8(128, column_major=True)),
        ("none", 256, isonorm.FP8("tensor")),
        ("rms", 4096, isonorm.NVFP4("tensor")),
    ],
    ids=str,
)
def test_cached_specs_equal_those_of_the_actual_problem(monkeypatch, layout, function, width, quant):
    monkeypatch.setattr(rowwise_launch, "needs_dense_copy", lambda *_: False)
    records, target = record_launches(monkeypatch), launcher.get_target(0)

    def build(row_count):
        x = LAYOUTS[layout](lambda *shape: torch.empty(shape, dtype=BF16, device="meta"), row_count, width)
        return build_row_problem(function, x=x, quant=quant)

    for row_count in [*list_bucket_edges(build(1)[0], width), 2**31]:
        params, _, problem = build(row_count)
        passes = configure_passes(params, problem, problem.row_count, target)
        records.clear()
        rowwise_launch.prepare_launch(params, problem, CPU)
        assert records == [
            (
                signature.make_kernel_spec(params, each),
                signature.count_programs(each),
                signature.make_kernel_arguments(params, each),
            )
            for each in split_into_phases(params, passes, problem.row_count)
        ]


@pytest.mark.usefixtures("launched")
def test_cached_qk_spec_equals_that_of_the_actual_problems(monkeypatch):
    records, widths = record_launches(monkeypatch), (4096, 1024)
    for row_count in (1, 2, 191, 192, 193, 767, 768, 769, 5000):
        calls = [build_row_problem("rms", x=torch.empty(row_count, width, device="meta")) for width in widths]
        (params, _), _, problems = zip(*calls, strict=True)
        rowwise_launch.prepare_qk_launch(params, problems, CPU)
        _, expected = rowwise_launch._configure_qk_kernel.__wrapped__(
            params, problems, 2 * row_count, launcher.get_target(0)
        )
        assert records[-1][0] == expected
