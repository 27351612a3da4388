"""Plain text for `print`: tables, and names that are safe to send to a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters as `repr` does. A module's name may hold any of them."""
    if text.isprintable():
        return text
    return "".join([char if char.isprintable() else repr(char)[1:-1] for char in text])


def text_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A heading that starts with ">" is aligned to the right."""
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    align = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(
            pad(cell, width) for pad, cell, width in zip(align, line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
