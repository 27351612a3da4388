"""`qfast report`."""

import importlib
from argparse import Namespace

import jinja2

from ..files import check_apart, check_outputs, replacing
from ..terminal import UsageError, results_console
from .documents import read


def main(arguments: Namespace) -> int:
    check_outputs(html=arguments.html)
    check_apart(arguments.file, html=arguments.html)
    document = read(arguments.file)
    report, page = (
        importlib.import_module(f"qfast.{document['report']}.reports.{name}")
        for name in ("report", "page")
    )
    console = results_console()
    try:
        html = page.page(document) if arguments.html else None
        with console.capture() as text:
            report.print_report(console, document)
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise UsageError(f"{arguments.file} is damaged: {error!r}") from None
    print(text.get(), end="")
    if html is not None:
        with replacing(arguments.html) as file:
            file.write(html)
    return 0
