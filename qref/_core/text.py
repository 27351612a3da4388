"""Format text. It is parsed, never evaluated.

text     = name | family "(" [argument {"," argument}] ")"
argument = [keyword "="] value
value    = number | word | text | "[" value {"," value} "]" | "(" value {"," value} ")"
"""

import inspect
import math
import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from .checks import quote
from .format import FAMILIES, Format, short_name, unknown_family
from .names import named_format
from .redefinition import FORGETTERS

MAX_LENGTH = 1000
MAX_DEPTH = 4
MAX_BRACKETS = 64
# A table or a codebook has room for 65,536 values and their thresholds.
MAX_TABLE_LENGTH = 4_000_000
MAX_ITEMS = (1 << 18) + 64  # for two of them, as an element and a scale

OWN_HINT = "For one of your own, first import its module, or give a command --format file.py:NAME"

_LONG = re.compile("table|codebook|search", re.IGNORECASE)
_SPACED_NUMBERS = re.compile(r"[0-9.]\s+[0-9.]")
_TOKEN = re.compile(r"[][(),=]|[^][(),=]+")
_INTEGER = re.compile(r"[+-]?[0-9]{1,1000}")
_REAL = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|nan)")
_BY_WIDTH = {"posit": "posit", "takum": "takum", "int": "fixed"}
_CLOSING = {"[": "]", "(": ")"}


def get_format(spec: Format | str) -> Format:
    """Return the format that `spec` describes: a format, a name, or text such as "posit(9,1)".

    Case does not matter, nor do spaces, except inside a number.
    """
    if isinstance(spec, Format):
        if spec._family is None:
            raise unknown_family(spec)
        if spec._is_outdated:
            raise ValueError(
                f"the family of {short_name(spec)} has been defined again. Make the format anew"
            )
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"a format must be a format object, a name or text, got {quote(spec)}")
    limit = MAX_TABLE_LENGTH if _LONG.search(spec[:MAX_LENGTH]) else MAX_LENGTH
    if len(spec) > limit:
        raise ValueError(f"format text is too long: {len(spec)} characters, over {limit}")
    return _parse(spec)


@lru_cache(maxsize=256)
def _parse(spec: str) -> Format:
    text = "".join(spec.split()).lower()
    try:
        fmt: Format | None = parse_call(spec, FAMILIES) if "(" in text else named_format(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad format {quote(spec)}: {error}") from None
    if fmt is None:
        raise ValueError(
            f"unknown format {quote(text)}. {_hint(text)}`qfast show` lists the names."
        )
    return fmt


FORGETTERS.append(_parse.cache_clear)


def _hint(name: str) -> str:
    if match := re.fullmatch(r"e([0-9]{1,2})m([0-9]{1,2})", name):
        e, m = match.groups()
        return f"For {e} exponent and {m} mantissa bits write 'float({e},{m})'; "
    if (match := re.fullmatch(r"([a-z]+)([0-9]{1,2})", name)) and match[1] in _BY_WIDTH:
        family = _BY_WIDTH[match[1]]
        return f"For a width of {match[2]} write '{family}({match[2]})'; "
    return "Give a name, or text such as 'float(4,3)', 'fixed(8,4)' or 'posit(9,1)'; "


def split_pair(text: str) -> list[str]:
    """ "A,B" as its two formats, or one format as itself. Commas inside brackets do not count."""
    depth, commas = 0, []
    for mark in re.finditer(r"[(),]", text):
        depth += (mark[0] == "(") - (mark[0] == ")")
        commas += [mark.start()] * (mark[0] == "," and depth == 0)
    if len(commas) > 1:
        raise ValueError(f"give one format, or two with a comma between them, got {quote(text)}")
    return [text[: commas[0]], text[commas[0] + 1 :]] if commas else [text]


def parse_call(spec: str, callables: Mapping[str, Callable[..., Any]]) -> Any:
    """Text that calls one of `callables`. Any call inside it is a format."""
    if spaced := _SPACED_NUMBERS.search(spec):
        raise ValueError(f"numbers need a comma between them, at {quote(spaced[0])}")
    text = "".join(spec.split()).lower()
    if text.count("(") + text.count("[") > MAX_BRACKETS:
        raise ValueError(f"it is nested too deeply or too often, over {MAX_BRACKETS} brackets")
    if text.count(",") + text.count("=") > MAX_ITEMS:
        raise ValueError(f"it has too many items, over {MAX_ITEMS:,}")
    tokens = deque(_TOKEN.findall(text))
    made = _call(_word(tokens), tokens, 1, callables)
    if tokens:
        raise ValueError(f"unexpected {quote(tokens[0])} after the closing bracket")
    return made


def _call(
    family: str, tokens: deque[str], depth: int, callables: Mapping[str, Callable[..., Any]]
) -> Any:
    if family not in callables:
        raise ValueError(
            f"unknown family {quote(family)}. Choose from: {', '.join(callables)}. {OWN_HINT}"
        )
    _expect(tokens, "(")
    positional: list[object] = []
    keywords: dict[str, object] = {}
    while positional or keywords or not tokens or tokens[0] != ")":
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
    make = callables[family]
    initializer = partial(getattr(make, "__init__"), None) if isinstance(make, type) else make  # noqa: B009
    inspect.signature(initializer).bind(*positional, **keywords)
    return make(*positional, **keywords)


def _value(tokens: deque[str], depth: int) -> object:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested too deeply, over {MAX_DEPTH} levels")
    if tokens and tokens[0] in _CLOSING:
        closing = _CLOSING[tokens.popleft()]
        items = [] if tokens and tokens[0] == closing else [_item(tokens, depth)]
        while _accept(tokens, ","):
            items.append(_item(tokens, depth))
        _expect(tokens, closing)
        return tuple(items)
    word = _word(tokens)
    if tokens and tokens[0] == "(":
        return _call(word, tokens, depth + 1, FAMILIES)
    if _INTEGER.fullmatch(word):
        return int(word)
    if _REAL.fullmatch(word):
        if math.isinf(float(word)) and not word.endswith("inf"):
            raise ValueError(f"{quote(word)} is past the largest finite float64")
        return float(word)
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return word[1:-1]
    return {"true": True, "false": False}.get(word, word)


def _item(tokens: deque[str], depth: int) -> object:
    """In a list, -0 keeps its sign."""
    return -0.0 if _accept(tokens, "-0") else _value(tokens, depth + 1)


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
