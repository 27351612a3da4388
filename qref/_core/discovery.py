"""Finds the files of a package, so that adding one is enough to register what it defines."""

import importlib
import pkgutil


def import_all(package: str) -> None:
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{found.name}")
