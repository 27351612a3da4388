"""Format text. It is parsed, never evaluated.

text     = name | family "(" argument {"," argument} ")"
argument = [keyword "="] value
value    = number | word | text | "[" value {"," value} "]" | "(" value {"," value} ")"
"""

import inspect
import re
from collections import deque
from collections.abc import Callable
from functools import lru_cache

from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit
from .._families.table import Table
from .._formats.names import named_format
from .._formats.scaled import Scaled
from .checks import quote
from .format import Format

MAX_LENGTH = 1000
MAX_TABLE_LENGTH = 4_000_000  # room for every value and threshold
MAX_DEPTH = 4

_FAMILIES: dict[str, Callable[..., Format]] = {
    "float": Float,
    "fixed": Fixed,
    "posit": Posit,
    "table": Table,
    "scaled": Scaled,
}
_TOKEN = re.compile(r"[][(),=]|[^][(),=]+")
_INTEGER = re.compile(r"[+-]?[0-9]{1,1000}")
_REAL = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|nan)")
_CLOSING = {"[": "]", "(": ")"}


def get_format(spec: Format | str) -> Format:
    """Return the format that `spec` describes: a format, a name, or text such as "posit(9,1)".

    Case and spaces do not matter.
    """
    if isinstance(spec, Format):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"a format must be a format object, a name or text, got {quote(spec)}")
    limit = MAX_TABLE_LENGTH if "table" in spec[:MAX_LENGTH].lower() else MAX_LENGTH
    if len(spec) > limit:
        raise ValueError(f"format text is too long: {len(spec)} characters, over {limit}")
    return _parse("".join(spec.split()).lower())


@lru_cache(maxsize=256)
def _parse(text: str) -> Format:
    try:
        fmt = _parse_call(text) if "(" in text else named_format(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad format {quote(text)}: {error}") from None
    if fmt is None:
        raise ValueError(
            f"unknown format {quote(text)}. {_hint(text)}`qfast show` lists the names."
        )
    return fmt


def _hint(name: str) -> str:
    if match := re.fullmatch(r"e([0-9]{1,2})m([0-9]{1,2})", name):
        e, m = match.groups()
        return f"For {e} exponent and {m} mantissa bits write 'float({e},{m})'; "
    if match := re.fullmatch(r"(posit|int)([0-9]{1,2})", name):
        family = "posit" if match[1] == "posit" else "fixed"
        return f"For a width of {match[2]} write '{family}({match[2]})'; "
    return "Give a name, or text such as 'float(4,3)', 'fixed(8,4)' or 'posit(9,1)'; "


def _parse_call(text: str) -> Format:
    tokens = deque(_TOKEN.findall(text))
    fmt = _call(_word(tokens), tokens, depth=1)
    if tokens:
        raise ValueError(f"unexpected {quote(tokens[0])} after the closing bracket")
    return fmt


def _call(family: str, tokens: deque[str], depth: int) -> Format:
    if family not in _FAMILIES:
        raise ValueError(f"unknown family {quote(family)}. Choose from: {', '.join(_FAMILIES)}")
    _expect(tokens, "(")
    positional: list[object] = []
    keywords: dict[str, object] = {}
    while True:
        if len(tokens) > 1 and tokens[1] == "=":
            word = _word(tokens)
            _expect(tokens, "=")
            if word in keywords:
                raise ValueError(f"{quote(word)} is given twice")
            keywords[word] = _value(tokens, depth)
        elif keywords:
            raise ValueError(f"{_next(tokens)} follows a keyword argument, so it needs a keyword")
        else:
            positional.append(_value(tokens, depth))
        if not _accept(tokens, ","):
            break
    _expect(tokens, ")")
    # Binding first gives errors about the arguments, rather than about `__init__`.
    inspect.signature(_FAMILIES[family]).bind(*positional, **keywords)
    return _FAMILIES[family](*positional, **keywords)


def _value(tokens: deque[str], depth: int) -> object:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested too deeply, over {MAX_DEPTH} levels")
    if tokens and tokens[0] in _CLOSING:
        closing = _CLOSING[tokens.popleft()]
        items = [] if tokens and tokens[0] == closing else [_value(tokens, depth + 1)]
        while _accept(tokens, ","):
            items.append(_value(tokens, depth + 1))
        _expect(tokens, closing)
        return items
    word = _word(tokens)
    if tokens and tokens[0] == "(":
        return _call(word, tokens, depth + 1)
    if _INTEGER.fullmatch(word):
        return int(word)
    if _REAL.fullmatch(word):
        return float(word)
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return word[1:-1]
    return {"true": True, "false": False}.get(word, word)


def _word(tokens: deque[str]) -> str:
    if not tokens or tokens[0] in "[](),=":
        raise ValueError(f"expected a name or a number, found {_next(tokens)}")
    return tokens.popleft()


def _accept(tokens: deque[str], mark: str) -> bool:
    found = bool(tokens) and tokens[0] == mark
    if found:
        tokens.popleft()
    return found


def _expect(tokens: deque[str], mark: str) -> None:
    if not _accept(tokens, mark):
        raise ValueError(f"expected {mark!r}, found {_next(tokens)}")


def _next(tokens: deque[str]) -> str:
    return quote(tokens[0]) if tokens else "the end of the text"
