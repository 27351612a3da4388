"""Reading and writing JSON, and the checks that every document gets."""

import importlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from ..text_table import printable

PathLike = str | os.PathLike[str]

MAX_BYTES = 1 << 26


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts `place` before the message of an error about bad input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(printable(f"{place}: {error}")) from None


def optional(package: str) -> Any:
    """Imports a package that the extra of the same name installs."""
    extra = package.partition(".")[0]
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"this needs {extra}, from the `{extra}` extra: pip install '.[{extra}]'"
        ) from error


def as_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise ValueError("the path is empty. For the working directory, give '.'")
    return Path(path)


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    with naming(path):
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        if not data:
            raise ValueError("it is empty")
        try:
            return mapping(json.loads(data, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
            cause = "cut short" if is_cut else "not strict JSON, with no comment or trailing comma"
            raise ValueError(f"it is {cause}: {error}") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {brief(key)} is given twice in one object. Keep one")
    return found


def json_bytes(document: Any) -> bytes:
    return encoded(json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def encoded(text: str) -> bytes:
    """A lone surrogate, which UTF-8 lacks, becomes the escape that JSON has for it."""
    return text.encode("utf-8", "backslashreplace")


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected an object in braces, got {brief(value)}")
    return value


def sequence(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"expected a list in brackets, got {brief(value)}")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, got {brief(value)}")
    return value


def with_keys(
    value: Any, required: Collection[str], others: Collection[str] = ()
) -> dict[str, Any]:
    """`value`, if it is an object with the required keys and no unknown one."""
    known = [*required, *others]
    for key in mapping(value):
        if key not in known:
            near = get_close_matches(key[:100].lower(), known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(known)}"
            raise ValueError(f"unknown key {brief(key)}. {hint}")
    if missing := [key for key in required if key not in value]:
        raise ValueError(f"the key {missing[0]!r} is missing")
    return value


def check_header(document: dict[str, Any], kind: str, newest: int) -> None:
    if document.get("kind") != kind:
        found = f", and has {brief(document['kind'])} there" if "kind" in document else ""
        raise ValueError(f'it lacks "kind": "{kind}"{found}')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f'"version" must be a whole number from 1, got {brief(version)}')
    if version > newest:
        raise ValueError(
            f"it has version {brief(version)}, and this qfast reads up to version {newest}. "
            "Upgrade qfast"
        )
