"""Drop-ins for QPyTorch (`qfast.compat.qtorch`) and QPyTorch+ (`qfast.compat.qtorch_plus`).

`python -m qfast.compat script.py` runs a script that was written for either.
"""

import importlib
import pkgutil
import sys
from pathlib import Path

from ._ties import set_fixed_point_ties

__all__ = ["install", "set_fixed_point_ties"]

_PACKAGES = ("qtorch", "qtorch_plus")


def install() -> None:
    """Make `import qtorch` and `import qtorch_plus` give the drop-ins, installed or not."""
    for name in _PACKAGES:
        loaded = sys.modules.get(name)
        if loaded is not None and not (loaded.__file__ or "").startswith(__path__[0]):
            raise RuntimeError(f"the real {name} is already imported. Call install() before that")
    for name in _PACKAGES:
        package = importlib.import_module(f"{__name__}.{name}")
        inner = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for module in (package, *(importlib.import_module(found.name) for found in inner)):
            sys.modules[module.__name__.removeprefix(f"{__name__}.")] = module
    # A spawned worker starts with an empty `sys.modules`, but inherits `sys.path`. There it finds
    # the shims, which call this function.
    if (shims := str(Path(__path__[0], "_shims"))) not in sys.path:
        sys.path.insert(0, shims)
