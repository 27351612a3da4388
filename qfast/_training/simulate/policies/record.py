"""What has run in one module."""

import json
from functools import lru_cache
from typing import Any

from torch.compiler import is_dynamo_compiling

from qfast._torch import evaluated_while_tracing, with_side_effects

# The kinds of fact. ALONE is a call from outside the model's forward. The last two are about the
# module's own parameters.
RAN, ALONE, OPERATOR, USED, UNROUNDED = "ran", "alone", "operator", "used", "unrounded"


class Record:
    """A set of facts, each kept as the name of an attribute.

    Compiled code repeats the setting of an attribute on whichever object it is given, and does not
    depend on what was there before. So like modules share a graph, and each keeps its own record.
    """

    def add(self, kind: str, *fields: Any) -> None:
        """`fields` are strings, numbers, and tuples of them."""
        if is_dynamo_compiling():
            with_side_effects(setattr, self, _name(kind, *fields), True)
        else:
            setattr(self, _identifier((kind, *fields)), True)

    def facts(self, kind: str) -> list[tuple[Any, ...]]:
        """In the order of their first coming."""
        every = map(_fact, list(vars(self)))
        return [fact[1:] for fact in every if fact[0] == kind]


@lru_cache(maxsize=4096)
def _identifier(fact: tuple[Any, ...]) -> str:
    """The compiler takes no other kind of name."""
    return f"x{json.dumps(fact).encode().hex()}"


@evaluated_while_tracing
def _name(*fact: Any) -> str:
    return _identifier(fact)


@lru_cache(maxsize=4096)
def _fact(name: str) -> tuple[Any, ...]:
    return _tuples(json.loads(bytes.fromhex(name[1:])))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
