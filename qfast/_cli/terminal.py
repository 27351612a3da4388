"""What the commands share: results on stdout, progress on stderr, and usage errors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

# Wide enough that a table sent to a file is never folded.
_FILE_WIDTH = 200


class UsageError(Exception):
    """Why a command cannot give its result. The command line shows one line, and exits with 2."""


@contextmanager
def checking_usage() -> Iterator[None]:
    """Errors inside the block are the user's. Anywhere else they are bugs, and keep a traceback."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(str(error)) from None


def printable(text: str) -> str:
    """Spells out each character that a terminal would act on, so ESC becomes `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(message: str) -> None:
    """Prints one line on stderr."""
    print("qfast:", printable(" ".join(message.split())), file=sys.stderr)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a mismatch


def results_console() -> Console:
    # Brackets in users' text are not markup, and long lines stay whole so that they can be copied.
    console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    return console


def new_table(*headings: str) -> Table:
    """A heading that starts with ">" is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        justify = "right" if heading.startswith(">") else "left"
        table.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return table


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `show(description, done, total)`. Nothing is drawn until it is first called."""
    console = _Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label)
    # No refresh thread: it would disturb timings, and could hold a lock across a fork.
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
    with ExitStack() as stack:
        task, shown = bar.add_task("", total=None), set()

        def show(description: str, done: int, total: int) -> None:
            if not bar.live.is_started:
                stack.enter_context(bar)
            description = printable(description)
            bar.update(task, description=description, completed=done, total=total, refresh=True)
            if not console.is_terminal and (tenth := 10 * done // total) not in shown:
                shown.add(tenth)
                console.print(f"{done}/{total} {description}", markup=False, highlight=False)

        yield show
        bar.update(task, description="", completed=bar.tasks[0].total, refresh=True)
