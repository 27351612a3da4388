"""Tells whether source files have changed, so that old results are not taken for new code's."""

import hashlib
from pathlib import Path


def stamps(paths: list[Path]) -> str:
    """Changes when any of the files does."""
    found = [(path, path.stat()) for path in sorted(paths) if path.is_file()]
    listing = [(str(path), status.st_size, status.st_mtime_ns) for path, status in found]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
