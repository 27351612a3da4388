"""What has run in one module."""

import json
from functools import lru_cache
from typing import Any

from torch.compiler import is_dynamo_compiling

from qfast._torch import evaluated_while_tracing, with_side_effects

# The kinds of fact. RAN: the module was called. ALONE: it was called from outside the model's
# forward. OPERATOR: the fields of a `CoverageRecord`. USED and UNROUNDED: the name of one of its
# own parameters that an operator used, or that ran unrounded against its policy.
RAN, ALONE, OPERATOR, USED, UNROUNDED = "ran", "alone", "operator", "used", "unrounded"


class Record:
    """A set of facts, each kept as the name of an attribute.

    A compiled graph replays `setattr` on whichever object it is given, with no guard on what was
    there before. So identical modules share a graph, and each still keeps its own record.
    """

    def add(self, kind: str, *fields: Any) -> None:
        """`fields` are strings, numbers, and tuples of them."""
        if is_dynamo_compiling():
            with_side_effects(setattr, self, _name(kind, *fields), True)
        else:
            setattr(self, _identifier((kind, *fields)), True)

    def facts(self, kind: str) -> list[tuple[Any, ...]]:
        """The fields of each fact of this kind, in the order in which they were first added."""
        every = map(_fact, list(vars(self)))
        return [fact[1:] for fact in every if fact[0] == kind]


@lru_cache(maxsize=4096)
def _identifier(fact: tuple[Any, ...]) -> str:
    """Encodes a fact in hex, since the compiler sets only attributes that are identifiers."""
    return f"x{json.dumps(fact).encode().hex()}"


@evaluated_while_tracing
def _name(*fact: Any) -> str:
    return _identifier(fact)


@lru_cache(maxsize=4096)
def _fact(name: str) -> tuple[Any, ...]:
    return _tuples(json.loads(bytes.fromhex(name[1:])))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
