"""Keeps torch from rounding a product's float32 operands again, to TF32 or bfloat16.

cuDNN's convolutions do so by default, and the other kernels when `torch.backends` allows it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, backends

from qfast._torch import evaluated_while_tracing, fp32_precision

_SETTINGS: dict[tuple[str, str], Any] = {
    ("cuda", "conv"): backends.cudnn.conv,  # type: ignore[attr-defined]
    ("cuda", "rnn"): backends.cudnn.rnn,
    ("cuda", "matmul"): backends.cuda.matmul,
    ("cpu", "conv"): backends.mkldnn.conv,  # type: ignore[attr-defined]
    ("cpu", "matmul"): backends.mkldnn.matmul,  # type: ignore[attr-defined]
}
_FULL = ("ieee", "none")

# The settings belong to the process, so the first thread in changes them and the last restores.
_lock, _restore = threading.Lock(), ExitStack()
_products_running = 0


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a product of `x`, which autocast may narrow."""
    device = x.device.type
    narrows = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if narrows else x.dtype


@evaluated_while_tracing
def _allows_less(device: str, kernel: str) -> bool:
    if (device, kernel) not in _SETTINGS:
        return False
    setting = fp32_precision("mkldnn" if device == "cpu" else device, kernel)
    # Read the setting before the count. If another thread's product has made it full for now, the
    # count is then above zero.
    return setting not in _FULL or _products_running > 0


def is_reduced(kernel: str, x: Tensor) -> bool:
    """Whether torch's own product of `x` might have less precision than its dtype."""
    device = "cpu" if x.is_cpu else x.device.type
    return _allows_less(device, kernel) and result_dtype(x) == torch.float32


def in_full_precision(kernel: str, product: Callable[..., Tensor], *operands: Any) -> Tensor:
    if not is_reduced(kernel, operands[0]):
        return product(*operands)
    if torch.compiler.is_compiling():  # a graph cannot change the settings as it runs
        return product(*[x if x is None else x.double() for x in operands]).float()
    with _full_precision():
        return product(*operands)


@contextmanager
def _full_precision() -> Iterator[None]:
    global _products_running
    try:
        with _lock:
            _products_running += 1
            if _products_running == 1:
                _turn_off_reduced_precision()
        yield
    finally:
        with _lock:
            try:
                if _products_running == 1:
                    _restore.close()
            finally:
                _products_running -= 1


def _turn_off_reduced_precision() -> None:
    for setting in _SETTINGS.values():
        _restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
    # torch has older forms of the settings, and refuses to read one that disagrees with the newer.
    # So each that can be read now is changed along with them.
    with suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        _restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    for setting in _SETTINGS.values():
        setting.fp32_precision = "ieee"
