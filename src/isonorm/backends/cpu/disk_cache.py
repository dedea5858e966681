"""A checksummed file cache for compiled kernels. Any entry that cannot be read, verified or written is a cache miss.

A file is the SHA-256 digest of its key and payload, then the payload. It is written under a unique name and renamed, so
concurrent processes need no lock.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import numba

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_entry(key: str) -> bytes | None:
    """Return the payload of the first valid entry for `key`, or None."""
    for path in _get_entry_paths(key):
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(key, payload):
                return payload
    return None


def write_entry(key: str, payload: bytes) -> None:
    """Store `payload` in the first cache directory that accepts it, if any does."""
    for path in _get_entry_paths(key):
        temporary_path = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(key, payload) + payload)
            temporary_path.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                temporary_path.unlink()
        else:
            return


def get_cache_directories() -> list[Path]:
    """Return `NUMBA_CACHE_DIR` if it is set; otherwise a directory in the installation, then one of the user's."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "isonorm")]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    directories = [Path(__file__).parent / "__pycache__"]
    return [*directories, user_cache / "numba" / "isonorm"] if user_cache.is_absolute() else directories


def _get_entry_paths(key: str) -> list[Path]:
    return [directory / f"{key}.kernel" for directory in get_cache_directories()]


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + payload).digest()
