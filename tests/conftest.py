import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# ISONORM_EXAMPLES=2000 makes a long run of the property tests.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ISONORM_EXAMPLES", "20")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # Workers that each spin on every core would starve one another.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        torch.cuda.empty_cache()  # workers share the GPU, and some tests take gigabytes


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable"))])
def encoding_device(request, monkeypatch):
    """Also the GPU with the code that other architectures get: integer encoders, and no inline assembly."""
    if request.param == "portable":
        from isonorm.ops.rowwise.gpu import config as rowwise_config
        from isonorm.ops.rowwise.gpu import launch as rowwise_launch

        make_arch_config = rowwise_config.make_arch_config
        monkeypatch.setattr(
            rowwise_config,
            "make_arch_config",
            lambda *args: make_arch_config(*args)._replace(is_hopper=False, is_nvidia=False),
        )
        for name in ("_configure_kernels", "_configure_qk_kernel"):  # bypass the caches of configurations
            monkeypatch.setattr(rowwise_launch, name, getattr(rowwise_launch, name).__wrapped__)
        monkeypatch.setattr("isonorm.backends.gpu.ieee_math.TESTED_DIVISORS", ())
        monkeypatch.setattr("isonorm.runtime.plan_cache._plans", {})
    return torch.device("cpu" if request.param == "cpu" else "cuda")
