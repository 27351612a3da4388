"""A subject in a shared library: `void symbol(const float *x, float *y, size_t n)`."""

import ctypes
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qfast._cli.terminal import printable

from ..subject import SubjectError

# y is filled with one of these signalling NaNs before a call, and so is some room past its end.
MARKS = (0x7FA5C3D1, 0x7F9A3C2E)
ROOM = 64


def is_library(source: str) -> bool:
    return bool(re.search(r"\.(so(\.[0-9]+)*|dylib|dll)$", source))


def find_symbol(path: str, symbol: str) -> Any:
    try:
        # The system's loader does not look for a bare name in the current folder.
        return ctypes.CDLL(os.path.abspath(path) if os.path.exists(path) else path)[symbol]
    except (OSError, ValueError) as error:
        raise SubjectError(printable(str(error))) from None
    except AttributeError:
        raise SubjectError(
            f'{path} has no symbol {symbol!r}. In C++, declare it extern "C"'
        ) from None


def c_function(path: str, symbol: str) -> Callable[[Tensor], Tensor]:
    function = find_symbol(path, symbol)
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None

    def call(x: Tensor, mark: int) -> Tensor:
        count = x.numel()
        # Copies of torch's making are aligned to 64 bytes, as vector loads may need.
        given, y = x.to(torch.float32, copy=True), torch.empty(count + ROOM, dtype=torch.int32)
        y.numpy().fill(mark)
        function(given.data_ptr(), y.data_ptr(), count)
        if (y.numpy()[count:] != mark).any():
            raise SubjectError(f"wrote past the end of y, with n = {count}.")
        return y[:count]

    def subject(x: Tensor) -> Tensor:
        y = call(x, MARKS[0])
        unwritten = y.numpy() == MARKS[0]
        if unwritten.any():  # or it has passed on a NaN that happens to have those bits
            unwritten &= call(x, MARKS[1]).numpy() == MARKS[1]
        if unwritten.any():
            raise SubjectError(
                f"left {np.count_nonzero(unwritten):,} of {len(y):,} outputs unwritten. "
                f"The first is y[{unwritten.argmax()}]."
            )
        return y.view(torch.float32).reshape(x.shape)

    return subject
