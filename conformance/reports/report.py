"""The text of a conformance report, which the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rich.console import Console
from rich.table import Table

from qfast._cli.reports.documents import Document
from qfast._cli.terminal import new_table

from ..expected.results import KEPT_MISMATCHES, largest

Entry = dict[str, Any]


def check_stored(document: Document) -> None:
    """Raises ValueError if a stored report contradicts itself, and so has no verdict to trust."""
    checks = document["checks"]
    for whole, parts in [(document, checks), *((check, check["cells"]) for check in checks)]:
        for name in ("cases", "mismatches", "unchecked"):
            total, *numbers = (
                part.get(name, 0) if name == "unchecked" else part[name] for part in (whole, *parts)
            )
            if total != sum(numbers) or any(type(n) is not int or n < 0 for n in numbers):
                raise ValueError(f"its counts of {name} do not add up")
        if whole.get("largest_ulp") != largest(part.get("largest_ulp") for part in parts):
            raise ValueError("its largest error is not the largest of its parts'")
    clean = document["cases"] > 0 and not (document["mismatches"] or errors(document))
    if type(document["complete"]) is not bool or document["passed"] is not (
        document["complete"] and clean
    ):
        raise ValueError("its verdict does not follow from its checks")


def print_report(console: Console, document: Document) -> None:
    """This module prints a document's text as it is, so pass one that has been `escaped`."""
    checks = document["checks"]
    console.print(_summary(document))
    for check in checks:
        if check["unavailable"]:
            console.print(f"Unavailable: {check['unavailable']}.")
    if any(check["unavailable"] and check["name"] != "vdpbf16ps" for check in checks):
        console.print("The `conformance` extra has the oracles: pip install '.[conformance]'")
    if known := known_differences(document):
        console.print("\nKnown differences:", *(f"  {line}" for line in known), sep="\n")
    for paragraph in paragraphs(document):
        console.print("\n" + paragraph)
    console.print(
        "\n" + verdict(document), style="bold green" if document["passed"] else "bold red"
    )


def heading(check: Entry) -> str:
    name = f"{check['name']} {check['note']}".strip()
    return f"qref against {name}" if check["role"] == "oracle" else f"{name} against qref"


def outcome(check: Entry, document: Document) -> str:
    if check["mismatches"] or check["errors"]:
        return "FAILED"
    if check["unavailable"]:
        return "unavailable"
    return "incomplete" if not document["complete"] else "passed" if check["cases"] else "no cases"


def counts(check: Entry) -> list[str]:
    """Formats, cases, known differences and mismatches."""
    formats = len({cell["format"] for cell in check["cells"]})
    numbers = (formats, check["cases"], sum(check["known"].values()), check["mismatches"])
    return [f"{number:,}" if check["cases"] else "-" for number in numbers]


def known_differences(document: Document) -> list[str]:
    return [
        f"{check['name']} {reason} ({count:,})"
        for check in document["checks"]
        for reason, count in check["known"].items()
    ]


def verdict(document: Document) -> str:
    checks, tasks, failed = document["checks"], document["tasks"], document["mismatches"]
    found = f"{failed:,} mismatch{'es' * (failed > 1)}" if failed else "no mismatch"
    text = f"{found} in {document['cases']:,} comparisons"
    if errors(document):
        text = f"FAILED: some calls got no answer, and {text}"
    elif document["complete"] and not document["cases"]:
        text = "FAILED: nothing was checked"
    elif document["complete"]:
        text = f"{'FAILED' if failed else 'PASSED'}: {text}"
    else:
        text = f"INCOMPLETE: {text}, after {tasks['done']:,} of {tasks['all']:,} tasks"
    text += f", {document['seconds']:.0f} s, seed {document['seed']}."
    text += _allowances(document)
    if document["shard"][1] > 1:
        text += " This is shard {} of {}.".format(*document["shard"])
    if tasks["resumed"]:
        text += f" Resumed: {tasks['resumed']:,} of {tasks['all']:,} tasks are from an earlier run."
    if missing := sum(bool(check["unavailable"]) for check in checks):
        text += f" Oracles unavailable: {missing}."
    return text


def _allowances(document: Document) -> str:
    """What was not held to qref's bits. A report from an older qfast has none of these keys."""
    text = ""
    if (worst := document.get("largest_ulp")) is not None:
        allowed = document.get("options", {}).get("ulp", 0)
        text += f" The largest error is {worst:,} ulp, with {allowed:,} allowed."
    if unchecked := document.get("unchecked"):
        reasons: Counter[str] = Counter()
        for check in document["checks"]:
            reasons.update(check.get("unchecked_reasons", {}))
        text += f" {unchecked:,} not checked: {_kinds(reasons)}."
    return text


def paragraphs(document: Document) -> Iterator[str]:
    """The first mismatches, the errors and the diagnosis."""
    for check in document["checks"]:
        found = (describe(check, cell, m) for cell in check["cells"] for m in cell["first"])
        yield from islice(found, None if check["role"] == "subject" else KEPT_MISMATCHES)
    yield from errors(document)
    if lines := diagnosis(document):
        yield "\n".join(lines)


def errors(document: Document) -> list[str]:
    found = (f"ERROR: {c['name']} {error}" for c in document["checks"] for error in c["errors"])
    return list(dict.fromkeys(found))


def diagnosis(document: Document) -> list[str]:
    found = document["diagnosis"]
    if not (found and found["kinds"]):
        return []
    among = ", among the cases of level 1" * (document["level"] > 1)
    lines = [f"Kinds of mismatch{among}: {_kinds(found['kinds'])}."]
    if not found["repeatable"]:
        lines.append("It gives other answers to the same call, so it may draw its own noise.")
    if found["matches"]:
        lines += ["It does match, in every case:", *(f"  {match}" for match in found["matches"])]
    else:
        lines.append("No mode, overflow rule or related format matches it in every case.")
    if found["closest"]:
        lines.append(
            f"The closest is {found['closest']}, but for: {_kinds(found['closest_kinds'])}."
        )
    return lines


def _kinds(kinds: dict[str, int]) -> str:
    return ", ".join(f"{kind} ({count:,})" for kind, count in kinds.items())


def _summary(document: Document) -> Table:
    table = new_table("Check", ">Formats", ">Cases", ">Known", ">Mismatches", "Result")
    for check in document["checks"]:
        result = outcome(check, document)
        style = {"passed": None, "FAILED": "red"}.get(result, "yellow")
        table.add_row(heading(check), *counts(check), result, style=style)
    return table


def describe(check: Entry, cell: Entry, m: Entry) -> str:
    context = ", ".join(filter(None, (cell["rounding"], f"overflow={m['overflow']}", m["detail"])))
    kind = f" ({m['kind']})" if m["kind"] else ""
    lines = [f"MISMATCH{kind}: {check['name']}, {m['operation']} in {cell['name']}, {context}"]
    lines += [f"  input     {_number(operand)}" for operand in m["operands"]]
    if m["noise"] is not None:
        lines.append(f"  noise     {m['noise']}")
    lines += [f"  expected  {_number(m['expected'])}", f"  got       {_number(m['got'])}"]
    if m["replay"]:
        lines.append(f"  replay    {m['replay']}")
    return "\n".join(lines)


def _number(text: str) -> str:
    value = repr(float.fromhex(text))
    return value if value == text else f"{value} ({text})"
