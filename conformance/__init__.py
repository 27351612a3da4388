"""Proves that qref agrees with outside oracles, and that a quantizer agrees with qref.

Run it with `qfast conformance`. The names below are public, and the modules of this package are
not.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .verdicts import Verdict, assert_conforms, check

__all__ = ["Verdict", "assert_conforms", "check"]


def __getattr__(name: str) -> Any:
    # On demand, since a subject's process runs one of this package's modules as its main one.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import verdicts

    return getattr(verdicts, name)
