"""Tables as plain text, for `print`."""

from collections.abc import Sequence


def text_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A heading that starts with ">" is aligned to the right."""
    lines = [[heading.removeprefix(">") for heading in headings], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    align = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(
            pad(cell, width) for pad, cell, width in zip(align, line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
