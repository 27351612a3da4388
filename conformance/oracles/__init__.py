"""Other people's implementations, which qref is checked against."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import NamedTuple

from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison


@contextmanager
def _no_warnings_logged() -> Iterator[None]:
    """torchao logs each GPU library of its own that it cannot load, and none is needed here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class Oracle(NamedTuple):
    name: str
    package: str  # what must be installed, if anything
    adapter: str  # the module of this package that imports it

    def status(self) -> tuple[str, str | None]:
        """The package's version, and why it cannot be used, if it cannot."""
        try:
            with _no_warnings_logged():
                if self.package:
                    importlib.import_module(self.package)
                adapter = importlib.import_module(self.adapter, __name__)
            if not self.package:
                return "", adapter.unavailable()
            return metadata.version(self.package), None
        except Exception as error:  # a broken package can raise anything
            if isinstance(error, ModuleNotFoundError) and error.name == self.package:
                return "", f"{self.package} is not installed"
            return "", f"{self.package or self.name} does not load: {error!r}"

    def comparisons(self, suite: Suite, selection: Selection) -> Iterator[Comparison]:
        yield from importlib.import_module(self.adapter, __name__).comparisons(suite, selection)


ORACLES = (
    Oracle("softposit", "softposit", ".posits"),
    Oracle("gfloat", "gfloat", ".generic_floats"),
    Oracle("ml_dtypes", "ml_dtypes", ".numpy_casts"),
    Oracle("en_dtypes", "en_dtypes", ".hifloat"),
    Oracle("mpfr", "gmpy2", ".mpfr"),
    Oracle("softfloat", "softfloatpy", ".softfloat"),
    Oracle("torch", "torch", ".torch_casts"),
    Oracle("torchao", "torchao", ".torchao_blocks"),
    Oracle("compressed_tensors", "compressed_tensors", ".integer_groups"),
    Oracle("mmasim", "mmasim", ".units.simulator"),
    Oracle("vdpbf16ps", "", ".units.processor"),
)
