"""The entry points of the engine plugins.

An engine whose plugin list is unset loads every installed plugin, so these do nothing unless the list names isonorm.
"""

import os

from isonorm.integrations.checks import check_engine_version, is_only_norms_enabled

SGLANG_VERSIONS = ("1.0.1",)


def load_vllm_plugin() -> None:
    if _is_plugin_enabled("VLLM_PLUGINS"):
        from isonorm.integrations.vllm.plugin import register_layers

        register_layers()


def load_sglang_plugin() -> None:
    """Register the hooks. Raises SystemExit on failure, because SGLang logs an Exception and starts without them."""
    if not _is_plugin_enabled("SGLANG_PLUGINS"):
        return
    try:
        if is_only_norms_enabled():
            from isonorm.integrations.sglang.norm_hooks import register_norm_hooks

            register_norm_hooks()
        else:
            check_engine_version("sglang", SGLANG_VERSIONS)
            from isonorm.integrations.sglang.plugin import register_hooks

            register_hooks()
    except Exception as error:
        raise SystemExit(f"The isonorm plugin failed to load. {type(error).__name__}: {error}") from error


def _is_plugin_enabled(environment_variable: str) -> bool:
    return "isonorm" in map(str.strip, os.environ.get(environment_variable, "").split(","))
