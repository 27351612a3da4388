"""`qfast report`."""

import importlib
from argparse import Namespace
from typing import Any, NamedTuple

from ..files import check_apart, check_outputs, replacing
from ..terminal import UsageError, results_console
from .documents import Document, as_json, blaming, escaped, read


class _Rendered(NamedTuple):
    text: str
    json: str | None
    html: str | None


def main(arguments: Namespace) -> int:
    """One file is shown as it is. Merging gives a new verdict, and the exit status follows it."""
    outputs = {"json": arguments.json, "html": arguments.html}
    check_outputs(**outputs)
    for path in arguments.files:
        check_apart(path, **outputs)
    reports = [(path, read(path)) for path in arguments.files]
    merges = len(reports) > 1 or arguments.json is not None
    document = _merged(reports) if merges else reports[0][1]
    rendered = _render(" or ".join(arguments.files), document, **outputs)
    try:
        print(rendered.text, end="", flush=True)
    finally:
        for path, content in ((arguments.json, rendered.json), (arguments.html, rendered.html)):
            if content is not None:
                with replacing(path) as file:
                    file.write(content)
    return int(merges and not document["passed"])


def _module(document: Document, name: str) -> Any:
    return importlib.import_module(f"qfast.{document['report']}.reports.{name}")


def _merged(reports: list[tuple[str, Document]]) -> Document:
    for path, document in reports:
        if document["report"] != "conformance":
            raise UsageError(
                f"{path} is a speed report, and only those of `qfast conformance` can be merged. "
                "Give it alone, with no --json"
            )
        _render(path, document)  # so that damage is blamed on the right file
    merged: Document = _module(reports[0][1], "merge").merge(reports)
    return merged


def _render(
    path: str, document: Document, json: str | None = None, html: str | None = None
) -> _Rendered:
    """All of the output is made before any is shown, so a damaged report shows nothing."""
    report, page, console = (
        _module(document, "report"),
        _module(document, "page"),
        results_console(),
    )
    with blaming(path):
        shown = escaped(document)
        report.check_stored(shown)
        with console.capture() as text:
            if notes := shown.get("notes"):
                console.print("\n".join(notes) + "\n")
            report.print_report(console, shown)
        return _Rendered(
            text.get(),
            None if json is None else as_json(document),
            None if html is None else page.page(shown),
        )
