"""Loads the compiled modules, or says why it cannot. It compiles and writes nothing."""

import ctypes
import importlib
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._torch import library_path

_FOLDER = Path(__file__).parent.parent


def _folders() -> list[str]:
    """An editable install has two: the source, and what was built."""
    return list(importlib.import_module("qfast").__path__)


def _import(name: str, never_built: str) -> tuple[Any, str | None]:
    """The module, or the reason that there is none with its cure."""
    try:
        return importlib.import_module(f"qfast.{name}"), None
    except ModuleNotFoundError:
        if (_FOLDER.parent / "csrc").is_dir() and len(_folders()) == 1:
            return None, (
                f"Python imported it from the source folder {_FOLDER}, which has no compiled "
                "module. Run from another directory, or install with `pip install -e .` and a "
                "C++17 compiler"
            )
        return None, never_built
    except ImportError as error:
        return None, f"its compiled module did not load ({error}). Install qfast again"


def _borrow_threads() -> None:
    # A handle on the module finds the symbols of the libraries behind it, except on Windows.
    library = "torch_cpu.dll" if library_path().endswith(".pyd") else library_path()
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (AttributeError, OSError) as error:
        warnings.warn(f"qfast runs on one thread: torch's are out of reach ({error})", stacklevel=2)
    else:
        native.borrow_threads(ctypes.cast(function, ctypes.c_void_p).value or 0)


_module, missing_reason = _import(
    "_native",
    "its kernels could not be compiled when it was installed. Install a C++17 compiler, then "
    "install qfast again with `pip install -v --no-cache-dir`, which shows any error",
)
if TYPE_CHECKING:
    from .. import _native as native
else:
    native = _module
if not missing_reason:
    _borrow_threads()


@cache
def _cuda() -> tuple[Any, str | None]:
    # The build leaves a note of why it made no module.
    notes = (Path(folder, "_cuda_absent.txt") for folder in _folders())
    why = next((note.read_text("utf-8") for note in notes if note.exists()), "nothing compiled")
    return _import(
        "_cuda_native",
        f"it was installed without its CUDA kernels, because {why}. Install qfast again with "
        "QFAST_CUDA=1, which fetches nvcc if need be and shows any error",
    )


def cuda_module() -> Any:
    return _cuda()[0]


def cuda_missing_reason() -> str | None:
    return _cuda()[1]


__all__ = ["cuda_missing_reason", "cuda_module", "missing_reason", "native"]
