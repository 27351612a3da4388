"""A cache for what depends only on the form of a call, and not on its tensors."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def memoized(function: Function) -> Function:
    """`lru_cache` in eager code. The compiler cannot follow a cache, so it traces the function.

    Arguments must not hold a tensor's sizes, which a tracer makes symbolic. Results are shared, so
    nobody may change one.
    """
    cached = lru_cache(maxsize=1024)(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args)
        return cached(*args)

    return cast(Function, call)
