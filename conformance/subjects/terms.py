"""The terms on which a subject is judged: how it is called, and what it may get wrong."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Terms:
    input: str = "float32"
    returns: str = "values"
    array: str = "torch"
    ignore: tuple[str, ...] = ()
    ulp: int = 0
