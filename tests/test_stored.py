"""Files saved with any release still load. Each directory of `stored/` is written once, by its release.

To write the current release's directory, run this file with the oldest PyTorch that isonorm supports.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4
from support.assertions import assert_bitwise_equal
from support.operators import CALLS, CallsModule, OperatorRecorder, make_inputs
from support.tensors import FP32, randn

STORED_DIRECTORY = Path(__file__).parent / "stored"
OPERATORS = ("rows", "rows_into", "rows_backward", "pairs", "pairs_into", "linear", "attention")
NOT_PORTABLE = ("linear", "attention")

RUN_PROGRAMS = """
import sys, torch, isonorm
*directories, result_path = sys.argv[1:]
programs = [(torch.export.load(f"{f}/program.pt2"), torch.load(f"{f}/tensors.pt")["inputs"]) for f in directories]
torch.save([program.module()(*inputs) for program, inputs in programs], result_path)
"""

each_release = pytest.mark.parametrize(
    "release", sorted(STORED_DIRECTORY.glob("*")), ids=lambda directory: directory.name
)


def get_schema(name):
    return str(getattr(torch.ops.isonorm, name).default._schema)


def make_schemes():
    return {
        "groups": FP8(16, torch.float8_e5m2, amax_bound=torch.tensor(2.0), power_of_two=True, column_major=True),
        "static": FP8(scale=0.5, maximum=224, pad_rows=17),
        "int8": INT8(smooth=torch.arange(64.0), amax_floor=0.25),
        "nvfp4": NVFP4(torch.tensor(3.0)),
        "mxfp8": MXFP8(swizzled=False),
        "mxfp4": MXFP4(),
    }


def make_rope():
    return isonorm.Rope(*torch.arange(64.0).view(2, 1, 32), torch.zeros(1, dtype=torch.int32), interleaved=True)


def make_modules():
    nn = torch.nn
    patched = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(64), nn.Linear(64, 2), nn.GELU("tanh"), nn.RMSNorm(2, 0.5))
    isonorm.patch(patched)
    return {"rms": isonorm.nn.RMSNorm(64, 0.25), "layer": isonorm.nn.LayerNorm((2, 64)), "patched": patched}


def record_operator_calls(module):
    with OperatorRecorder() as calls:
        module.to("meta")(torch.empty(3, 2, 64, device="meta"))
    return repr(calls.seen)


@each_release
def test_schemas_only_append_arguments_with_defaults(release):
    for old in (release / "operators.txt").read_text().splitlines():
        name, arguments, returns = re.fullmatch(r"isonorm::(\w+)(.*)(\) -> .*)", old).groups()
        assert re.fullmatch(
            rf"isonorm::{name}{re.escape(arguments)}(, [^,]+=[^,]+)*{re.escape(returns)}", get_schema(name)
        )


def test_exported_programs_run_in_a_new_process(tmp_path):
    directories = sorted(STORED_DIRECTORY.iterdir())
    subprocess.run([sys.executable, "-c", RUN_PROGRAMS, *directories, tmp_path / "results.pt"], check=True)
    for directory, results in zip(directories, torch.load(tmp_path / "results.pt"), strict=True):
        for result, (name, expected) in zip(
            results, torch.load(directory / "tensors.pt")["results"].items(), strict=True
        ):
            assert type(result) is type(expected)
            (torch.testing.assert_close if name in NOT_PORTABLE else assert_bitwise_equal)(result, expected)


@each_release
def test_quantized_tensors_load_with_weights_only(release):
    for quantized, values in torch.load(release / "tensors.pt", weights_only=True)["quantized"]:
        assert_bitwise_equal(quantized.dequantize(), values)
        assert quantized.source_dtype == FP32


@each_release
def test_pickled_objects_equal_new_ones(release):
    stored = torch.load(release / "objects.pt", weights_only=False)
    for name, old in stored["schemes"].items():
        new = make_schemes()[name]
        assert (type(old), old.encoding) == (type(new), new.encoding)
        torch.testing.assert_close(*([scheme.given_scale, scheme.smooth, scheme.amax_bound] for scheme in (old, new)))
    assert stored["rope"].rotation == make_rope().rotation
    assert_bitwise_equal(stored["rope"].tables, make_rope().tables)
    for name, old in stored["modules"].items():
        assert record_operator_calls(old) == record_operator_calls(make_modules()[name])


@torch.no_grad()
def write_release_files(directory):
    directory.mkdir(parents=True)
    schemas = map(get_schema, OPERATORS)
    (directory / "operators.txt").write_text("\n".join(schemas) + "\n")

    dynamic_rows = {0: torch.export.Dim("rows", max=2**20)}
    program = torch.export.export(CallsModule(CALLS), make_inputs("cpu"), dynamic_shapes=(dynamic_rows, None))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # contains local paths
    torch.export.save(program, directory / "program.pt2")

    inputs, x = make_inputs("cpu", 2), randn(2, 64, dtype=FP32)
    quantized = [isonorm.quantize(x, scheme) for scheme in make_schemes().values()]
    results = dict(zip(CALLS, CallsModule(CALLS)(*inputs), strict=True))
    pairs = [(tensor, tensor.dequantize()) for tensor in quantized]
    torch.save({"inputs": inputs, "results": results, "quantized": pairs}, directory / "tensors.pt")
    torch.save({"schemes": make_schemes(), "rope": make_rope(), "modules": make_modules()}, directory / "objects.pt")


if __name__ == "__main__":
    write_release_files(STORED_DIRECTORY / isonorm.__version__)
