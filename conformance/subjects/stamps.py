"""Tells whether source files have changed, so that old results are not taken for new code's."""

import hashlib
from pathlib import Path


def stamps(paths: list[Path]) -> str:
    """A digest of the files' names, sizes and times of change."""
    found = [(path, path.stat()) for path in sorted(paths) if path.is_file()]
    listing = [(str(path), status.st_size, status.st_mtime_ns) for path, status in found]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
