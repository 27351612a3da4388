"""`qfast report`."""

import importlib
from argparse import Namespace

from ..files import check_apart, check_outputs, replacing
from ..terminal import results_console
from .documents import blaming, escaped, read


def main(arguments: Namespace) -> int:
    check_outputs(html=arguments.html)
    check_apart(arguments.file, html=arguments.html)
    document = read(arguments.file)
    report, page = (
        importlib.import_module(f"qfast.{document['report']}.reports.{name}")
        for name in ("report", "page")
    )
    console = results_console()
    with blaming(arguments.file):
        document = escaped(document)
        report.check_stored(document)
        html = page.page(document) if arguments.html else None
        with console.capture() as text:
            report.print_report(console, document)
    print(text.get(), end="")
    if html is not None:
        with replacing(arguments.html) as file:
            file.write(html)
    return 0
