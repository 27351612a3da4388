"""Argument checks whose errors name the argument and what it may be."""

import operator
import reprlib
from collections.abc import Collection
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
