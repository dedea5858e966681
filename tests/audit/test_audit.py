import json

import pytest
import torch

import isonorm
from isonorm.audit import audit, compare, libraries
from isonorm.audit.probe import Probe
from isonorm.audit.probes import PROBES, layouts, numerics, quantization, runtime
from support import broken_kernels as broken
from support.cli import run_command

REMARKS = {
    "Cast order": "rounds once",
    "Rounded sum": "reads the stored sum",
    "Fused or unfused": "quantizes the stored result",
    "Wrong maximum": "maximum 448",
    "Recompiling in service": "needs one warm-up call",
}
GPU_ONLY_PROBES = ("Wrong device", "Wrong stream", "Float scale in a graph", "Early read")
FAST_PROBES = [
    "Ordinary input",
    "Cancellation",
    "32-bit offset",
    "Misaligned",
    "Aliasing",
    "Scale precision",
    "Token padding",
]


def run_audit(implementation, convention, probes, device="cpu"):
    return audit(implementation, convention, device=device, probes=probes, isolate=False).findings


def test_every_probe_is_registered():
    modules = (numerics, layouts, quantization, runtime)
    defined = [value for module in modules for value in vars(module).values() if isinstance(value, Probe)]
    assert list(PROBES.values()) == defined


@pytest.mark.parametrize("name", PROBES)
def test_isonorm_passes(device, name):
    findings = run_audit("isonorm", None, [name], device)
    assert [finding.kernel for finding in findings] == list(PROBES[name].kernels)
    for finding in findings:
        if finding.verdict == "skipped" and name in GPU_ONLY_PROBES and finding.detail.startswith("needs"):
            pytest.skip(finding.detail)
        assert (finding.verdict, finding.detail) == ("pass", REMARKS.get(name, finding.detail)), finding


@pytest.mark.parametrize(
    ("kernel", "convention", "probe", "smallest_input", "detail"),
    [
        (broken.batch_dependent_reduction, "rms_norm", "Batch dependence", "bfloat16 (257, 4096)", "in chunks of 256"),
        (broken.int32_offset_overflow, "rms_norm", "32-bit offset", "bfloat16 (3, 4096)", "the last row is wrong"),
        (broken.mean_of_squares, "layer_norm", "Cancellation", "bfloat16 (1, 5120)", ", not "),
        (broken.bfloat16_scale, "fp8_token", "Scale precision", "bfloat16 (1, 4096)", "a scale is off"),
        (broken.unwritten_padding, "fp8_padded", "Token padding", "bfloat16 (1, 4096)", "padding is not written"),
        (broken.mutates_input, "rms_norm", "Aliasing", "bfloat16 (300, 4096)", "changed x"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_fault_fails_only_its_own_probe(kernel, convention, probe, smallest_input, detail):
    (failure,) = [
        finding for finding in run_audit(kernel, convention, {*FAST_PROBES, probe}) if finding.verdict != "pass"
    ]
    assert (failure.probe, failure.verdict) == (probe, "fail")
    assert failure.input.startswith(smallest_input)
    assert detail in failure.detail


def quantize_with_doubled_magnitude(*arguments):
    result = libraries.BUILT_IN["isonorm"]["layer_norm_nvfp4"](*arguments)
    result.global_scale /= 2
    return result


def make_fp4_quantizer(transform_scales):
    def quantize(x, global_scale):
        result = isonorm.quantize(x, isonorm.NVFP4(global_scale))
        result.scale = transform_scales(result.scale.view(torch.uint8)).view(result.scale.dtype)
        return result

    return quantize


@pytest.mark.parametrize(
    ("kernel", "convention", "probe", "detail"),
    [
        (broken.out_of_bounds_write, "rms_norm_into", "Odd width", "wrote outside"),
        (broken.batch_dependent_reduction, "rms_norm", "Overflow", "0, not 1"),
        (lambda x, w, eps: None, "rms_norm", "Ordinary input", "invalid result"),
        (lambda x, w, eps: x.new_zeros(1, 4096), "rms_norm", "Empty batch", "shape (1, 4096)"),
        (lambda x, w, eps: broken.rms_norm(x, w + 1, eps), "gemma_rms_norm", "Gemma offset", ", not "),
        (lambda x, scale: x.half().to(broken.E4M3), "fp8_static", "Double rounding", "1, not 1.125"),
        (libraries.BUILT_IN["formula"]["fp8_token"], "fp8_token", "Scale precision", "not rounded to nearest"),
        (quantize_with_doubled_magnitude, "layer_norm_nvfp4", "FP4 magnitude", "norm ratio 1.9"),
        (make_fp4_quantizer(lambda scale: scale.clamp(min=1)), "nvfp4", "Scale padding", "511 of 511"),
        (make_fp4_quantizer(lambda scale: scale.roll(1, 1)), "nvfp4", "Scale layout", ", not "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_probe_detects_the_fault(kernel, convention, probe, detail):
    (finding,) = run_audit(kernel, convention, [probe])
    assert finding.verdict == "fail"
    assert detail in finding.detail


@pytest.mark.parametrize("library", ["aiter", "flashinfer", "sglang", "trtllm", "vllm"])
def test_each_convention_calls_its_shim(device, library):
    findings = run_audit(
        f"isonorm.compat.{library}", library, ["Ordinary input", "Scale padding", "FP4 magnitude"], device
    )
    assert {finding.verdict for finding in findings} == {"pass"}


def test_refusal_fails_only_if_strict_or_nothing_passed():
    options = {"device": "cpu", "isolate": False}
    report = audit(broken.requires_alignment, "rms_norm", probes=["Ordinary input", "Misaligned"], **options)
    assert [finding.verdict for finding in report.findings] == ["pass", "refused"]
    report.assert_passed()
    with pytest.raises(AssertionError, match=r"Misaligned, rms_norm: refused on bfloat16 .* x at offset 1: ValueError"):
        report.assert_passed(strict=True)
    with pytest.raises(AssertionError, match="refused"):
        audit(broken.requires_alignment, "layer_norm", probes=["Ordinary input"], **options).assert_passed()
    with pytest.raises(AssertionError, match="no probe could run"):
        audit(broken.rms_norm, "rms_norm", probes=["Zero scale"], **options).assert_passed()


def test_crashes_and_hangs_are_findings(tmp_path):
    probes = [f"--probe={name}" for name in ("Odd width", "Empty batch", "Transposed", "Cast order")]
    target = ["support.broken_kernels:crashes_or_hangs", "--convention", "rms_norm", "--device", "cpu", "--timeout", 5]
    result = run_command("audit", *target, *probes, "--json", tmp_path / "found.json")
    report = json.loads((tmp_path / "found.json").read_text())
    assert (result.exit_code, report["passed"]) == (1, False)
    assert [(finding["verdict"], finding["input"], finding["detail"]) for finding in report["findings"]] == [
        ("fail", "bfloat16 (7, 1076)", "crashed with SIGSEGV"),
        ("fail", "bfloat16 (0, 4096)", "hung for 5 s"),
        ("fail", "bfloat16 (300, 4096), column-major", "crashed with exit status 3"),
        ("pass", "", "rounds once"),
    ]


def test_command_does_not_interpret_markup_in_kernel_errors(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    probes = ["--probe", "Ordinary input", "--probe", "Misaligned", "--device", "cpu"]
    result = run_command("audit", "support.broken_kernels:requires_alignment", "--convention", "rms_norm", *probes)
    assert result.exit_code == 0
    assert "[bold]x[/bold] is misaligned" in result.output


def test_command_compares_two_implementations(tmp_path):
    arguments = ["support.broken_kernels:batch_dependent_reduction", "--convention", "rms_norm", "--against", "pytorch"]
    result = run_command("audit", *arguments, "--device", "cpu", "--ulps", 0, "--json", tmp_path / "rows.json")
    one_row, many_rows, _ = json.loads((tmp_path / "rows.json").read_text())["differences"]
    assert result.exit_code == 1
    assert (one_row["input"], one_row["rows"], many_rows["ulps"]) == ("bfloat16 (1, 4096)", [], 1)
    assert 0 < len(many_rows["rows"]) < 2048


def test_compare_reports_differing_row_indices():
    def corrupt_row_5(out, x, weight, eps):
        out.copy_(broken.rms_norm(x, weight, eps))[5:6] *= 2

    differences = compare(broken.rms_norm, corrupt_row_5, ("rms_norm", "vllm.rms_norm"), device="cpu", isolate=False)
    assert [difference.rows for difference in differences] == [[], [5], [5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine"], "mine is not one of isonorm"),
        (["no_such_module:f", "--convention", "rms_norm"], "cannot load no_such_module:f: ModuleNotFoundError"),
        (["math:sqrt", "--convention", "rmsnorm"], "unknown convention rmsnorm"),
        (["isonorm", "--probe", "Speed"], "--probe"),
        (["isonorm", "--against-convention", "vllm"], "--against"),
    ],
)
def test_command_rejects_unknown_names(arguments, message):
    result = run_command("audit", *arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_unresolvable_implementation_raises():
    with pytest.raises(libraries.ImplementationNotFoundError, match="pass isolate=False"):
        audit(lambda x, weight, eps: x, "rms_norm")
    with pytest.raises(libraries.ImplementationNotFoundError, match="math has none of rmsnorm"):
        audit("math", "flashinfer", isolate=False)
