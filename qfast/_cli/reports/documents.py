"""A report is a plain dict, stored as JSON. The terminal and the HTML page both render it."""

import json
import os
import platform
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from qfast._backends.choice import backends
from qfast._version import __version__

from ..files import replacing
from ..info import installed_version, processor
from ..terminal import UsageError, printable

Document = dict[str, Any]

# The newest version of each kind. A change to a kind needs a migration in `read`.
VERSIONS = {"conformance": 1, "bench": 1}


def new_document(kind: str, seed: int, packages: Iterable[str] = ()) -> Document:
    versions = {"qfast": __version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for package in ("numpy", *packages):
        if version := installed_version(package):
            versions.setdefault(package, version)
    return {
        "report": kind,
        "version": VERSIONS[kind],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": processor(),
            "cores": os.cpu_count(),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
            "backends": backends(),
        },
        "versions": versions,
        "seed": seed,
    }


def as_json(document: Document) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write(document: Document, flags: Namespace, page: Callable[[Document], str]) -> None:
    """Writes the files that --json and --html name, if any."""
    if flags.json is not None:
        with replacing(flags.json) as file:
            file.write(as_json(document))
    if flags.html is not None:
        text = page(escaped(document))
        with replacing(flags.html) as file:
            file.write(text)


def escaped(value: Any) -> Any:
    """A copy of a document, or of a part of one, with every string made `printable`."""
    if isinstance(value, dict):
        return {escaped(key): escaped(part) for key, part in value.items()}
    if isinstance(value, list):
        return [escaped(part) for part in value]
    return printable(value) if isinstance(value, str) else value


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """For code that uses what `read` gave. Any value may be of any type, so any error can arise."""
    try:
        yield
    except (UsageError, OSError):
        raise
    except Exception as error:
        raise UsageError(f"{path} is damaged: {type(error).__name__}: {error!s:.300}") from None


def read(path: str) -> Document:
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("report") not in list(VERSIONS):
        raise UsageError(f"{path} is not a report of `qfast conformance` or `qfast bench`")
    version, newest = document.get("version"), VERSIONS[document["report"]]
    if type(version) is not int or not 1 <= version <= newest:
        raise UsageError(
            f"{path} has version {version!r:.60}, and this qfast reads versions 1 to {newest}"
        )
    return document
