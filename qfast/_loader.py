"""Loads the compiled module and lends it torch's threads. It compiles and writes nothing."""

import ctypes
import importlib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch


class _Missing:
    """Stands in for the compiled module: it has no builds, and any other use says why."""

    def __init__(self, error: ImportError) -> None:
        folder = Path(__file__).parent
        if (folder.parent / "csrc").is_dir():
            self.reason = (
                f"Python imported qfast from the source folder {folder}, which has no compiled "
                "module. Run from another directory, or install with `pip install -e .`"
            )
        else:
            self.reason = f"qfast's compiled module did not load ({error}). Install qfast again"

    def builds(self) -> list[tuple[str, bool]]:
        return []

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(self.reason)


def _load() -> Any:
    try:
        module = importlib.import_module("qfast._native")
    except ImportError as error:
        return _Missing(error)
    # A handle on torch._C finds the symbols of the libraries behind it, except on Windows.
    library = "torch_cpu.dll" if torch._C.__file__.endswith(".pyd") else torch._C.__file__
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (AttributeError, OSError) as error:
        warnings.warn(f"qfast runs on one thread: torch's are out of reach ({error})", stacklevel=2)
    else:
        module.borrow_threads(ctypes.cast(function, ctypes.c_void_p).value)
    return module


if TYPE_CHECKING:
    from . import _native as native
else:
    native = _load()

# Why there is no compiled module, or None.
missing_reason: str | None = getattr(native, "reason", None)

__all__ = ["missing_reason", "native"]
