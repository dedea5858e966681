import pytest


@pytest.fixture(autouse=True)
def _reset_buffer_views(monkeypatch):
    """Start each test on the shims' fast path, which one oversized buffer disables for the whole process."""
    monkeypatch.setattr("isonorm.compat.buffers._always_view", False)
