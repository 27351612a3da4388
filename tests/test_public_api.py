"""The public surface is pinned. A line of stored/api.txt may gain options, and nothing may go.

After adding to the surface on purpose: python -m tests.test_public_api > tests/stored/api.txt
"""

import dataclasses
import importlib
import inspect

from qfast._cli import _parser

from .support.helpers import ROOT

MODULES = ("qref", "qfast", "qfast.nn", "qfast.optim", "qfast.compat", "qfast.conformance")
ONLY_RETURNED = ("Format", "Observation", "Simulation", "Verdict")  # users do not build these


def signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith(("qfast", "qref"))]
    if cls.__name__ not in ONLY_RETURNED and any("__init__" in vars(base) for base in own):
        yield name + signature(cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in sorted({*fields, *(member for base in own for member in vars(base))}):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def surface():
    seen = {}
    for module in map(importlib.import_module, MODULES):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            if seen.setdefault(id(value), name) != name:
                yield f"{name} is {seen[id(value)]}"
            elif inspect.isclass(value):
                yield from (name, *members(name, value))
            elif isinstance(value, tuple):
                yield from (f"{name} has {item}" for item in value)
            else:
                yield name + (signature(value) if callable(value) else "")
    yield from (f"format {name}" for name in importlib.import_module("qref").format_names())
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            flags = " ".join(action.option_strings) or action.dest.upper()
            yield f"qfast {command} {flags}, default {action.default!r}"


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/stored/api.txt").read_text("utf-8").splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
