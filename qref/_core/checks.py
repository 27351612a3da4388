"""Argument checks whose errors name the argument and what it may be."""

import operator
import re
import reprlib
from collections.abc import Collection, Container
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


def quote(value: object) -> str:
    """Show a user's value in an error, on one short line."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return " ".join(_brief.repr(value).splitlines())


def check_int(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int from `low` to `high` inclusive."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {quote(value)}")
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {quote(number)}")
    return number


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {quote(value)}")


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {quote(value)}")
    if value not in choices:
        raise ValueError(f"unknown {name} {quote(value)}. Choose from: {', '.join(choices)}")
    return value


def check_new_name(kind: str, name: object, taken: Container[str]) -> str:
    """Return it in lower case, as format text is read."""
    if not isinstance(name, str):
        raise TypeError(f"a {kind}'s name must be a string, got {quote(name)}")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(
            f"a {kind}'s name is up to 64 letters, digits and underscores, with a letter first, "
            f"got {quote(name)}"
        )
    if name.lower() in taken or name.lower() in ("true", "false", "inf", "nan"):
        raise ValueError(f"the {kind} name {name.lower()!r} is taken. Choose another")
    return name.lower()
