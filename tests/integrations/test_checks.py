import sys
from types import SimpleNamespace

import pytest

from isonorm.integrations import load_sglang_plugin
from isonorm.integrations.checks import SettingRule, UnsupportedServerError, check_engine_version, check_settings


def test_one_error_names_every_unsupported_setting():
    rules = [SettingRule("tp_size", "tensor parallelism", (1,)), SettingRule("enable_lora", "LoRA")]
    check_settings(SimpleNamespace(tp_size=1, enable_lora=None), rules)
    with pytest.raises(UnsupportedServerError, match=r"--tp-size is 2.*Remove --tp-size and --enable-lora.*ONLY_NORMS"):
        check_settings(SimpleNamespace(tp_size=2, enable_lora=True), rules)


def test_local_version_label_is_ignored(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0.1+cu130")
    check_engine_version("sglang", ["1.0.1"])
    with pytest.raises(UnsupportedServerError, match=r"must be 1\.0\.0, got 1\.0\.1\+cu130"):
        check_engine_version("sglang", ["1.0.0"])


@pytest.mark.parametrize(
    ("version", "only_norms", "message"),
    [("1.0.2", "0", "got 1.0.2"), ("1.0.1", "yes", "must be 0 or 1, got 'yes'"), ("1.0.1", "", "ModuleNotFoundError")],
)
def test_load_failure_exits_because_sglang_ignores_exceptions(monkeypatch, version, only_norms, message):
    monkeypatch.setenv("SGLANG_PLUGINS", "isonorm")
    monkeypatch.setenv("ISONORM_ONLY_NORMS", only_norms)
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    monkeypatch.setitem(sys.modules, "isonorm.integrations.sglang.plugin", None)
    with pytest.raises(SystemExit, match=message):
        load_sglang_plugin()
