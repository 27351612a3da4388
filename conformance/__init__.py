"""Proves that qref agrees with outside oracles, and that a kernel agrees with qref.

Run it with `qfast conformance`. The names below are public, and the modules of this package are
not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .products.verdicts import check_matmul, identify
    from .verdicts import Verdict, assert_conforms, check

__all__ = ["Verdict", "assert_conforms", "check", "check_matmul", "identify"]


def __getattr__(name: str) -> Any:
    # On demand, since a subject's process runs one of this package's modules as its main one.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".products.verdicts" if name in ("check_matmul", "identify") else ".verdicts"
    return getattr(importlib.import_module(module, __name__), name)
