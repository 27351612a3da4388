"""Settings as text with no spaces, for a header and for the command line."""

from dataclasses import fields
from typing import Any

import qref
from qref import Accumulator, Format, TensorCore
from qref._core.checks import quote
from qref._core.text import parse_call
from qref._formats import name_of

_ACCUMULATORS: dict[str, Any] = {
    "accumulator": Accumulator,
    "tensorcore": TensorCore,
    "tensor_core": qref.tensor_core,
}


def accumulator_of(text: str) -> Any:
    """A call as in Python, such as "tensor_core(h100,e4m3)", or a bare format."""
    if text.partition("(")[0].strip().lower() not in _ACCUMULATORS:
        try:
            return Accumulator(text)
        except ValueError as error:
            raise ValueError(
                "an accumulator is a format, or text such as 'accumulator(float32,toward_zero)' "
                f"or 'tensor_core(h100,e4m3)': {error}"
            ) from None
    try:
        return parse_call(text, _ACCUMULATORS)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad accumulator {quote(text)}: {error}") from None


def text_of(setting: object) -> str:
    if isinstance(setting, Format):
        # A reader may lack the user's names.
        return name_of(setting, built_in=True) or str(setting)
    if isinstance(setting, tuple):
        return ",".join(map(text_of, setting))
    if isinstance(setting, Accumulator | TensorCore):
        given = {field.name: getattr(setting, field.name) for field in fields(setting)}
        arguments = [
            f"{name}=({text_of(value)})" if isinstance(value, tuple) else f"{name}={text_of(value)}"
            for name, value in given.items()
            if value not in (None, False, "standard")
        ]
        return f"{type(setting).__name__.lower()}({','.join(arguments).removeprefix('fmt=')})"
    return str(setting).lower()
