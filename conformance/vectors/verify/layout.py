"""Which column is which, from `--columns`, from a title, or from their order."""

import re
from dataclasses import dataclass, field

from qref._core.checks import quote

from ..operation import Operation
from .titles import Meaning, Role, is_like_a_port, meaning_of

Places = dict[str, int]  # the column of each name

_RANGE = re.compile(r"(\w*?)([0-9]{1,5})\.\.\1([0-9]{1,5})")
BY_ORDER = "their order"


@dataclass(frozen=True)
class Layout:
    width: int
    inputs: Places
    # Each is a set of columns that may be the answer. With more than one, all must be right.
    candidates: list[Places]
    from_device: bool = True  # false if the candidates are only expected values
    source: str = field(default=BY_ORDER, compare=False)
    # Columns with titles that are not understood, beside one that is only titled `result`.
    rivals: list[int] = field(default_factory=list)
    unread_flags: bool = False  # whether the file has flags that were not asked for
    unknown: dict[int, str] = field(default_factory=dict, compare=False)  # titles, by column

    def names(self, candidate: int = -1) -> list[str]:
        """As `--columns` would give them, if that candidate is the answer."""
        names = {place: name for name, place in self.inputs.items()}
        for outputs in self.candidates:
            for name, place in outputs.items():
                names[place] = f"expected_{name}".removesuffix("_result")
        if self.from_device:
            for name, place in self.candidates[candidate].items():
                names[place] = "answer" if name == "result" else name
        return [names.get(place, "_") for place in range(self.width)]


def abridged(names: list[str]) -> str:
    """The text of `--columns`, with a range in place of each run of numbered names."""
    runs: list[list[str]] = []
    for name in names:
        stem = name.rstrip("0123456789")
        if stem != name and runs and runs[-1][-1] == f"{stem}{int(name[len(stem) :]) - 1}":
            runs[-1].append(name)
        else:
            runs.append([name])
    return ",".join(f"{run[0]}..{run[-1]}" if run[2:] else ",".join(run) for run in runs)


def column_names(text: str) -> list[str]:
    """Undoes `abridged`."""
    names: list[str] = []
    for piece in text.split(",") if "," in text else text.split():
        if match := _RANGE.fullmatch(piece.strip()):
            names += (f"{match[1]}{i}" for i in range(int(match[2]), int(match[3]) + 1))
        else:
            names.append(piece.strip())
    return names


def from_names(names: list[str], operation: Operation, source: str = "--columns") -> Layout:
    """Only the flags may be left out. A name that means nothing here skips its column."""
    meanings = [meaning_of(name, operation) for name in names]
    inputs = _places(meanings, Role.INPUT)
    outputs = _places(meanings, Role.ANSWER, Role.OUTPUT)
    from_device = bool(outputs) or any(role is Role.UNKNOWN for role, _ in meanings)
    if not from_device:
        outputs = _places(meanings, Role.EXPECTED)
    if len(operation.columns) == 1 and "" in inputs:  # `input` can only be x
        inputs.setdefault(next(iter(operation.columns)), []).extend(inputs[""])
    inputs.pop("", None)
    needed = [*operation.columns, *operation.outputs]
    wanted = [name for name in operation.outputs if name != "flags" or name in outputs]
    for name in [*(operation.columns if inputs else ()), *wanted]:
        if (found := len((inputs | outputs).get(name, ()))) != 1:
            raise ValueError(
                f"--columns has {found or 'no'} {name} column{'s' * bool(found)}. Name each of "
                f"{abridged(needed)} once, in the file's order, with _ for a column to skip"
            )
    return Layout(
        len(names),
        {name: inputs[name][0] for name in operation.columns if inputs},
        [{name: outputs[name][0] for name in wanted}],
        from_device,
        source,
    )


def from_order(
    cells: list[str], operation: Operation, inputs_elsewhere: bool, start: int = 0
) -> Layout:
    """From `start`: the inputs, then the answer, with perhaps expected values on one side of it."""
    start = start or next(place for place, cell in enumerate(cells) if cell)  # after any padding
    width, given, outputs = len(cells) - start, list(operation.columns), list(operation.outputs)
    if inputs_elsewhere and width == len(outputs):
        given = []
    elif width - len(given) not in (len(outputs), 2 * len(outputs)):
        answer = "the answer" if outputs == ["result"] else abridged(outputs)
        raise ValueError(
            f"it has {width} column{'s' * (width != 1)}, but this {operation.op} needs "
            f"{abridged(given)} and {answer}"
        )
    candidates = [
        {name: first + i for i, name in enumerate(outputs)}
        for first in range(start + len(given), len(cells), len(outputs))
    ]
    return Layout(len(cells), {name: start + i for i, name in enumerate(given)}, candidates)


def from_title(title: list[str], operation: Operation, inputs_elsewhere: bool) -> Layout:
    meanings = [meaning_of(cell, operation) for cell in title]
    for place in range(next(place for place, cell in enumerate(title) if cell)):
        meanings[place] = Meaning(Role.IGNORED)  # padding, or the index that pandas writes
    inputs = _inputs_of(meanings, operation, inputs_elsewhere)
    unknown = [
        place
        for place, (role, _) in enumerate(meanings)
        if role in (Role.UNKNOWN, Role.INPUT) and place not in inputs.values()
    ]
    answers = _places(meanings, Role.ANSWER)
    found = _places(meanings, Role.OUTPUT) | answers
    rivals: list[int] = []
    if "result" in found and "result" not in answers:
        # Beside `result` or `output`, other titles are most often bookkeeping.
        plain = any(title[place].lower() in ("result", "output") for place in found["result"])
        rivals = [place for place in unknown if plain and not is_like_a_port(title[place])]
        found["result"] = sorted({*found["result"], *unknown} - {*rivals})
    unread_flags = "flags" in found and "flags" not in operation.outputs
    if "result" in operation.outputs and "result" not in found and len(unknown) in (1, 2):
        found["result"] = unknown
    from_device = bool(unknown or found.keys() & operation.outputs.keys())
    if not from_device:
        found = _places(meanings, Role.EXPECTED)
    for name in operation.outputs:
        if name not in found:
            whose = "answer" if name == "result" else name
            raise ValueError(f"the title, {_shown(title)}, does not tell which is the {whose}")
    most = max(len(found[name]) for name in operation.outputs)
    if most > 2:
        raise ValueError(f"the title, {_shown(title)}, has {most} columns that may be the answer")
    if len(operation.outputs) > 1 and from_device and operation.outputs.keys() - answers.keys():
        # A plain `flags` or `scale` may be the reference's, and the device's go by another name.
        spare = len(unknown) > (found.get("result") == unknown)
        if spare or answers.keys() & _places(meanings, Role.OUTPUT).keys():
            raise ValueError(f"the title, {_shown(title)}, does not tell which are the device's")
    candidates = [{name: found[name][i] for name in operation.outputs} for i in (0, -1)[:most]]
    return Layout(
        len(title),
        inputs,
        candidates,
        from_device,
        "the title",
        rivals,
        unread_flags,
        {place: title[place] for place in unknown},
    )


def of_inputs(title: list[str] | None, width: int, operation: Operation) -> Layout:
    """For a file of which nothing else is read."""
    if title:
        inputs = _inputs_of([meaning_of(cell, operation) for cell in title], operation, False)
    elif width >= len(operation.columns):
        inputs = {name: place for place, name in enumerate(operation.columns)}
    else:
        raise ValueError(f"it has too few columns for {abridged(list(operation.columns))}")
    return Layout(width, inputs, [], from_device=False)


def _inputs_of(meanings: list[Meaning], operation: Operation, elsewhere: bool) -> Places:
    """By name if all are named, and otherwise the first columns that are nothing else."""
    named, names = _places(meanings, Role.INPUT), operation.columns
    if all(len(named.get(name, ())) == 1 for name in names):
        return {name: named[name][0] for name in names}
    free = [place for place, (role, _) in enumerate(meanings) if role is Role.INPUT]
    if len(free) != len(names):
        free = [p for p, (role, _) in enumerate(meanings) if role in (Role.INPUT, Role.UNKNOWN)]
    if elsewhere and not named and len(free) <= 1:
        return {}
    if len(free) < len(names):
        raise ValueError(f"the title does not tell which columns are {abridged(list(names))}")
    return dict(zip(names, free, strict=False))


def _places(meanings: list[Meaning], *roles: Role) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, (role, name) in enumerate(meanings):
        if role in roles:
            places.setdefault(name, []).append(place)
    return places


def _shown(title: list[str]) -> str:
    return quote(",".join(title))
