import pytest
import torch


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "hopper"))])
def device(request, monkeypatch):
    """The CPU, and the GPU with each of attention's forward kernels."""
    if request.param == "cpu":
        return torch.device("cpu")
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("isonorm.ops.attention.gpu.config.supports_gluon", lambda: request.param == "hopper")
    monkeypatch.setattr("isonorm.runtime.plan_cache._plans", {})
    return torch.device("cuda")
