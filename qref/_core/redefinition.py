"""A module may define its family or rule again, as a notebook does when a cell is run twice."""

from collections.abc import Callable, Mapping

from .checks import check_new_name

# Each forgets what was worked out from format text, which then means something else.
FORGETTERS: list[Callable[[], None]] = []


def claim(kind: str, name: object, cls: type, register: Mapping[str, object]) -> str:
    """Returns the name in lower case, if it is free or was taken by the same module."""
    own = {
        key
        for key, holder in register.items()
        if holder.__module__ == cls.__module__ and not cls.__module__.startswith("qref")
    }
    return check_new_name(kind, name, register.keys() - own)


def forget() -> None:
    for forgetter in FORGETTERS:
        forgetter()
