"""Settings as text with no spaces, for a header and for the command line."""

from qref import Format
from qref._formats import format_text


def text_of(setting: object) -> str:
    if isinstance(setting, Format):
        return format_text(setting)
    if isinstance(setting, tuple):
        return ",".join(map(text_of, setting))
    return str(setting).lower()
