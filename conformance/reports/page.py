"""A run's report, as a page."""

from pathlib import Path
from typing import Any

from qfast._cli.reports.documents import Document
from qfast._cli.reports.pages import render
from qref import ROUNDING_MODES

from . import report

_MOST_EXAMPLES = 200


def page(document: Document) -> str:
    examples: list[str] = []
    grids = []
    for check in document["checks"]:
        rows: dict[str, dict[str, Any]] = {}
        for cell in check["cells"]:
            row = rows.setdefault(cell["format"], {"name": cell["name"], "cells": {}})
            shown = cell["first"] and len(examples) < _MOST_EXAMPLES
            row["cells"][cell["rounding"]] = cell | {
                "anchor": f"m{len(examples)}" if shown else None
            }
            if shown:
                examples += [report.describe(check, cell, mismatch) for mismatch in cell["first"]]
        used = {cell["rounding"] for cell in check["cells"]}
        modes = [mode for mode in ROUNDING_MODES if mode in used]
        grids.append({"check": check, "modes": modes, "rows": list(rows.values())})
    template = Path(__file__).with_name("page.html")
    return render(template, document=document, report=report, grids=grids, examples=examples)
