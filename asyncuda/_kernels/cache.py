"""Compiled kernels on disk. A cache that is damaged or cannot be written is only slower."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from .._util import MiB

_MOST_BYTES = 256 * MiB
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def _folder() -> Path:
    if chosen := os.environ.get("ASYNCUDA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "asyncuda"


def _path(key: object) -> Path:
    return _folder() / (hashlib.sha256(repr(key).encode()).hexdigest() + _SUFFIX)


def read(key: object) -> tuple[list[str], bytes] | None:
    """The symbols and the image stored for `key`, which is identified by its repr."""
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, body = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    with suppress(OSError):
        path.touch()  # Eviction goes by age.
    symbols, _, image = body.partition(b"\n")
    return json.loads(symbols), image


def write(key: object, symbols: list[str], image: bytes) -> None:
    path = _path(key)
    body = json.dumps(symbols).encode() + b"\n" + image
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Renamed into place, since other processes may be reading.
        descriptor, partial = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(body).digest() + body)
        os.replace(partial, path)
        _evict(path.parent)


def _evict(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink()
