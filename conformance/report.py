"""The summary of a run, for a terminal."""

import shlex
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from qfast._terminal import new_table

from .results import Mismatch, Tally

_HEADINGS = {
    "oracle": "qref against {}",
    "backend": "{} against qref",
    "audit": "{} against qref",
}


def print_report(console: Console, tallies: Sequence[Tally], seed: int, seconds: float) -> None:
    console.print(_summary(tallies))
    for tally in tallies:
        if tally.unavailable:
            console.print(f"Unavailable: {tally.unavailable}.")
    if any(tally.unavailable for tally in tallies):
        console.print("The `conformance` extra has the oracles: pip install '.[conformance]'")
    if any(tally.known for tally in tallies):
        console.print("\nKnown differences:")
    for tally in tallies:
        for reason, count in tally.known.items():
            console.print(f"  {tally.name} {reason} ({count:,})")
    for tally in tallies:
        for mismatch in tally.mismatches:
            console.print("\n" + describe(mismatch, tally, seed))

    cases, failed = sum(t.cases for t in tallies), sum(t.failed for t in tallies)
    missing = sum(bool(tally.unavailable) for tally in tallies)
    verdict = f"FAILED: {failed:,} mismatches" if failed else "PASSED: no mismatch"
    note = f" Oracles unavailable: {missing}." if missing else ""
    console.print(
        f"\n{verdict} in {cases:,} comparisons, {seconds:.0f} s, seed {seed}.{note}",
        style="bold red" if failed else "bold green",
    )


def _summary(tallies: Sequence[Tally]) -> Table:
    table = new_table("Check", ">Formats", ">Cases", ">Known", ">Mismatches", "Result")
    for tally in tallies:
        name = _HEADINGS[tally.kind].format(f"{tally.name} {tally.version}".strip())
        if tally.unavailable or not tally.cases:
            table.add_row(
                name, *"----", "unavailable" if tally.unavailable else "no cases", style="yellow"
            )
        else:
            counts = (len(tally.formats), tally.cases, tally.known.total(), tally.failed)
            result = "FAILED" if tally.failed else "passed"
            table.add_row(
                name, *(f"{n:,}" for n in counts), result, style="red" if tally.failed else None
            )
    return table


def describe(mismatch: Mismatch, tally: Tally, seed: int) -> str:
    m = mismatch
    context = ", ".join(filter(None, (m.rounding, f"overflow={m.overflow}", m.detail)))
    lines = [f"MISMATCH: {tally.name}, {m.operation} in {m.fmt}, {context}"]
    lines += [f"  input     {_number(operand)}" for operand in m.operands]
    if m.noise is not None:
        lines.append(f"  noise     {m.noise}")
    lines += [f"  expected  {_number(m.expected)}", f"  got       {_number(m.got)}"]
    command = ["qfast", "conformance", "--format", str(m.fmt), "--rounding", m.rounding]
    command += ["--overflow", m.overflow, "--seed", str(seed)]
    if tally.kind != "audit":
        command += [f"--{tally.kind}", tally.name]
    if tally.device not in ("cpu", tally.name):
        command += ["--device", tally.device]
    return "\n".join([*lines, f"  replay    {shlex.join(command)}"])


def _number(value: float) -> str:
    return repr(value) if value.hex() == repr(value) else f"{value!r} ({value.hex()})"
