"""`file.py:NAME`, which names a format that a Python file defines.

Only a command's own arguments are read this way. Text in a data file never runs code.
"""

import sys
import traceback
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from qref._formats import Format, Scaled, format_names, get_format, is_added_by_a_user

from .._plan.extent import extent_of
from .terminal import UsageError

# The argument that gave each format's text. Another process needs it to know the family or rule.
_SPECS: dict[str, tuple[str, str]] = {}
_FILES: list[Path] = []


def as_text(spec: str) -> str:
    """The text of a format in a file. Any other spec is returned as it is."""
    source, _, name = spec.rpartition(":")
    if not source.lower().endswith(".py"):
        if spec.lower().endswith(".py"):
            raise UsageError(f"say which format in {spec}, as in {spec}:NAME")
        return spec
    path = Path(source).expanduser().resolve()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from None
    try:
        with redirect_stdout(sys.stderr):  # stdout may be a file of vectors
            fmt = _find(_run(path, code), source, name)
            for part in (fmt.element, fmt.scale) if isinstance(fmt, Scaled) else (fmt,):
                extent_of(part)  # a family's faults show now, and not in the middle of a run
            text = str(fmt)
            if get_format(text) != fmt:
                raise UsageError(f"{spec} prints as {text[:120]}, which parses as another format")
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} raised {described(error)}") from None
    _SPECS[text] = spec, f"{path}:{name}"
    return text


def spec_of(text: str, anywhere: bool = False) -> str:
    """What to give on a command line for the format that has this text: in this folder, or
    `anywhere`."""
    return _SPECS.get(text, (text, text))[anywhere]


def loaded_files() -> list[Path]:
    return list(_FILES)


def is_from_a_file(error: BaseException) -> bool:
    """Whether a format file's code raised it, in this process or in a worker."""
    trace = "".join(traceback.format_exception(error))
    return any(f'File "{path}"' in trace for path in _FILES)


def described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        f" ({Path(f.filename).name}, line {f.lineno})" for f in frames if Path(f.filename) in _FILES
    ]
    return f"{type(error).__name__}: {str(error)[:300]}{''.join(places[-1:])}"


@cache
def _run(path: Path, code: bytes) -> ModuleType:
    """Once for each file, since it may register things. It is a module under its own name if that
    is free, so that a worker can unpickle what it defines."""
    _FILES.append(path)
    name, known = path.stem, sys.modules.get(path.stem)
    if (
        known is not None
        and getattr(known, "__file__", None) == str(path)
        and _FILES.count(path) == 1
    ):
        return known  # another format file has imported it
    sys.path.append(str(path.parent))
    found = None if known is not None or "." in name else find_spec(name)
    if found is None or Path(found.origin or "").resolve() != path:
        name = f"_qfast_format_file_{len(_FILES)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(code, path, "exec"), vars(module))
    return module


def _find(module: ModuleType, source: str, name: str) -> Format:
    found = vars(module).get(name, name if is_added_by_a_user(name.lower()) else None)
    if isinstance(found, Format | str):
        return get_format(found)
    if name in vars(module):
        kind = "a class. Name an instance of it" if isinstance(found, type) else "not a format"
        raise UsageError(f"{name} in {source} is {kind}")
    formats = [key for key, value in vars(module).items() if isinstance(value, Format)]
    formats += filter(is_added_by_a_user, format_names())
    raise UsageError(
        f"{source} has no format {name!r}. It has: {', '.join(formats[:20]) or 'none'}"
    )
