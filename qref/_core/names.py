"""The register of formats' names."""

import re
from collections.abc import Callable
from functools import cache

from .checks import check_new_name
from .format import Format
from .redefinition import FORGETTERS

# Each name's format is made when it is first asked for.
_NAMED: dict[str, Callable[[], Format]] = {}
_PATTERNS: dict[re.Pattern[str], Callable[[re.Match[str]], Format]] = {}
_ADDED_BY_USERS: set[str] = set()


def add_name(name: str, make: Callable[[], Format], by_user: bool = False) -> None:
    name = check_new_name("format", name, _NAMED)
    if any(pattern.fullmatch(name) for pattern in _PATTERNS):
        raise ValueError(f"the format name {name!r} is taken. Choose another")
    _NAMED[name] = cache(make)
    if by_user:
        _ADDED_BY_USERS.add(name)
    _names_by_format.cache_clear()


def add_pattern(pattern: str, make: Callable[[re.Match[str]], Format]) -> None:
    """For names that spell out their parameters."""
    _PATTERNS[re.compile(pattern)] = make


def format_names() -> list[str]:
    """The names that `get_format` knows, with the 8-bit signed, extended ones of P3109's family."""
    return list(_NAMED)


def is_added_by_a_user(name: str) -> bool:
    return name in _ADDED_BY_USERS


def mentions_a_users_name(text: str) -> bool:
    return any(name in text.lower() for name in _ADDED_BY_USERS)


def named_format(name: str) -> Format | None:
    for pattern, make in _PATTERNS.items():
        if match := pattern.fullmatch(name):
            return make(match)
    return _NAMED[name]() if name in _NAMED else None


def name_of(fmt: Format, built_in: bool = False) -> str | None:
    """Its shortest built-in name or, unless only `built_in` will do, one that a user gave it."""
    name = _names_by_format().get(fmt)
    return None if built_in and name in _ADDED_BY_USERS else name


@cache
def _names_by_format() -> dict[Format | None, str]:
    names = sorted(_NAMED, key=lambda name: (name in _ADDED_BY_USERS, len(name)), reverse=True)
    return {named_format(name): name for name in names}


def _drop_outdated_names() -> None:
    for name in [name for name in _ADDED_BY_USERS if _NAMED[name]()._is_outdated]:
        _ADDED_BY_USERS.remove(name)
        del _NAMED[name]
    _names_by_format.cache_clear()


FORGETTERS.append(_drop_outdated_names)
