"""The start-up checks that do not depend on the engine, and the switch that disables them."""

import importlib.metadata
import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple


class UnsupportedServerError(RuntimeError):
    """The server would not be invariant with this model, setting or engine version."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)

    def __str__(self) -> str:
        cause, remedy = self.args
        return (
            f"isonorm cannot make this server invariant: {cause}. {remedy}, or set ISONORM_ONLY_NORMS=1 to replace "
            "only the norms and FP8 quantizers, without invariance."
        )


class SettingRule(NamedTuple):
    """The setting `name` must be None or one of `allowed_values`. Any other value enables the unsupported `feature`."""

    name: str
    feature: str
    allowed_values: tuple[Any, ...] = (False,)


def is_only_norms_enabled() -> bool:
    """Return whether ISONORM_ONLY_NORMS is 1. Raises ValueError unless it is 0, 1, empty or unset."""
    value = os.environ.get("ISONORM_ONLY_NORMS", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"ISONORM_ONLY_NORMS must be 0 or 1, got {value!r}")
    return value == "1"


def check_engine_version(distribution: str, supported_versions: Collection[str]) -> None:
    """Raise UnsupportedServerError for another release, which may compute a layer outside the replaced methods."""
    version = importlib.metadata.version(distribution)
    if version.partition("+")[0] not in supported_versions:
        expected = " or ".join(supported_versions)
        raise UnsupportedServerError(f"{distribution} must be {expected}, got {version}", "Install that version")


def check_settings(settings: Any, rules: Iterable[SettingRule]) -> None:
    """Raise one UnsupportedServerError that names the flag of every attribute of `settings` that violates its rule."""
    causes = {
        flag: f"{flag} is {value!r}, and {rule.feature} is not supported"
        for rule in rules
        for flag, value in [("--" + rule.name.replace("_", "-"), getattr(settings, rule.name))]
        if value is not None and value not in rule.allowed_values
    }
    if causes:
        raise UnsupportedServerError("; ".join(causes.values()), f"Remove {' and '.join(causes)}")
