"""The comment that says what a file of vectors holds."""

import re
from typing import Any

from qref import Scaled

from .operation import SETTINGS, Operation, checked_setting

# A file that version 1 can describe is written as that, so that older releases read it.
_VERSIONS = ("1", "2")
_NEW_IN_2 = {"addend", "accumulator", "flags", "tininess"}

_SIGNATURE = "qfast-vectors"
# The lookbehind tries a run of spaces only from its start, which keeps the search linear.
_CELL_BREAK = re.compile(r"(?:(?<!\s)\s+)?[,;\t]\s*")


def header(operation: Operation, count: int) -> str:
    settings = operation.settings()
    new = (
        _NEW_IN_2 & settings.keys()
        or isinstance(operation.format, Scaled)
        or isinstance(operation.input, tuple)
    )
    settings = {"version": _VERSIONS[bool(new)], **settings, "count": str(count)}
    return " ".join([_SIGNATURE, *(f"{name}={value}" for name, value in settings.items())])


def parse_header(comment: str) -> dict[str, Any] | None:
    """Checked settings and the count, or None for any other comment."""
    # A spreadsheet may have quoted the line, padded it, or split it at a format's commas.
    text = comment.lower().replace('"', "").strip()
    if not text.startswith(f"{_SIGNATURE} "):
        return None
    pieces = re.split(r"\s(?=[a-z_]+=)", _CELL_BREAK.sub(",", text))[1:]
    settings = dict(piece.strip(", ").partition("=")[::2] for piece in pieces)
    version = settings.pop("version", None)
    if version not in _VERSIONS:
        raise ValueError(
            f"the header has version {version!s:.40}, and this qfast reads versions 1 and 2"
        )
    for name in settings.keys() - {*SETTINGS, "count"}:
        raise ValueError(f"the header has an unknown setting, {name[:40]!r}")
    return {name: checked_setting(name, value) for name, value in settings.items()}
