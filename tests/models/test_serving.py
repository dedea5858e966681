"""A model runs on the CPU, and each call is also prepared for a GPU, to see which kernels that would compile."""

import importlib
from types import SimpleNamespace

import pytest
import test_warm_up as serving
import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import launcher


@pytest.mark.parametrize(("family", "options"), serving.OPTIONS, ids=str)
def test_a_warm_model_would_compile_nothing(monkeypatch, family, options):
    loaded = set()

    def load(required, related, _):
        if set(required) - loaded:
            loaded.update([*required, *related])

    def both(_, operation, module="launch"):
        gpu, cpu = (
            importlib.import_module(f"isonorm.ops.{operation}.{package}.{module}") for package in ("gpu", "cpu")
        )

        def prepare(name):
            return lambda *call: [getattr(back_end, name)(*call) for back_end in (gpu, cpu)][-1]

        return SimpleNamespace(prepare_launch=prepare("prepare_launch"), prepare_qk_launch=prepare("prepare_qk_launch"))

    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(launcher, "load_kernels", load)
    monkeypatch.setattr(launcher, "make_launcher", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr("isonorm.backends.loader.load_backend", both)
    monkeypatch.setattr("isonorm.runtime.plan_cache._plans", {})
    serving.assert_serves_without_compiling(family, torch.device("cpu"), options, loaded.__len__)
    assert len(loaded) > 10
