"""The private paths under which pickles of version 0.1.0 name the public functions."""

import sys
from types import ModuleType

_MOVED = {
    "_arithmetic": ("add", "div", "dot", "fma", "mul", "sub"),
    "_decode": ("decode",),
    "_encode": ("encode",),
    "_formats.text": ("get_format",),
    "_irrational": ("exp", "log", "sqrt", "tanh"),
    "_matmul": ("matmul",),
    "_quantize": ("quantize",),
}


def alias_modules() -> None:
    """Puts them in `sys.modules`, where `pickle` finds them once it has imported qref."""
    for path, names in _MOVED.items():
        module = sys.modules[f"qref.{path}"] = ModuleType(f"qref.{path}")
        vars(module).update({name: getattr(sys.modules["qref"], name) for name in names})
