"""The FlashInfer signatures against FlashInfer itself, where it is installed."""

import pytest
import torch

from isonorm.audit.bits import compute_ulp_distance
from isonorm.compat import flashinfer as shim
from support.tensors import BF16, E4M3, FP16, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 4096), BF16), ((999, 2880), BF16), ((7311, 3584), FP16), ((33, 8, 128), BF16)], ids=str
)
def test_results_are_within_one_ulp(shape, dtype):
    flashinfer_norm = pytest.importorskip("flashinfer.norm")
    x, residual = randn(2, *shape, dtype=dtype, device="cuda")
    weight, bias = randn(2, shape[-1], dtype=dtype, device="cuda", seed=1)
    tensors = {"input": x, "residual": residual, "weight": weight, "gemma": weight.float(), "beta": bias.float()}
    tensors |= {"out": torch.zeros_like(x, dtype=E4M3), "scale": torch.tensor([0.03], device="cuda")}
    parameter_names = {"rmsnorm": "input weight", "gemma_rmsnorm": "input weight"}
    if len(shape) == 2:
        parameter_names |= dict.fromkeys(("fused_add_rmsnorm", "gemma_fused_add_rmsnorm"), "input residual weight")
        parameter_names |= {
            "rmsnorm_quant": "out input weight scale",
            "fused_add_rmsnorm_quant": "out input residual weight scale",
        }
    if len(shape) == 2 and dtype == BF16:
        parameter_names |= {"layernorm": "input gemma beta", "layernorm_quant": "out input gemma beta scale"}

    def get_arguments_and_result(library, name):
        arguments = {key: tensors[key].clone() for key in parameter_names[name].split()}
        result = getattr(library, name)(**arguments)
        return list(arguments.values()) if result is None else [*arguments.values(), result]

    for name in parameter_names:
        for actual, expected in zip(
            get_arguments_and_result(shim, name), get_arguments_and_result(flashinfer_norm, name), strict=True
        ):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
            assert compute_ulp_distance(actual, expected).max() <= 1, name
            # A different rounding point would change a quarter of the values.
            assert (actual.float() != expected.float()).float().mean() < 0.002, name
