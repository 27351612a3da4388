"""Says in words what a check or an identification found."""

import math

import numpy as np
import torch

from qref import Accumulator, TensorCore
from qref._formats import display_name

from ..verdicts import Difference, Verdict
from .inference.rivals import one_change_from
from .inference.search import Findings, known_units, name_of
from .models import Model, by_kernels, differ, run_of
from .shortest import shortest
from .trial import KINDS, Fault, Trial

_MOST_TERMS = 12  # that are printed
_MOST_MATCHES = 3


def verdict_of(trial: Trial) -> Verdict:
    cases, kinds, ignored = _counts(trial)
    lines, matches, difference = _summary(trial), [], None
    if trial.faults:
        fault = shortest(trial)
        a, b, c = map(torch.from_numpy, fault.operands)
        difference = Difference(a, b, c, *fault[1:])
        lines += ["", *_dot_product(fault)]
        if matches := _matches(trial):
            lines += ["", *(f"In every result it matches {text}" for text in matches)]
    return Verdict(
        passed=trial.passed,
        cases=cases,
        mismatches=sum(kinds.values()),
        kinds=kinds,
        matches=matches,
        closest=None,
        errors=trial.errors,
        report="\n".join(lines),
        unchecked=sum(ignored.values()),
        shortest=difference,
    )


def _counts(trial: Trial) -> tuple[int, dict[str, int], dict[str, int]]:
    """The results that were checked, their mismatches by kind, and the ignored ones by kind."""
    count = trial.count
    kinds = {kind: count.kinds[kind] for kind in KINDS if count.kinds[kind]}
    ignored = {kind: kinds.pop(kind) for kind in KINDS if kind in trial.ignore and kind in kinds}
    return count.results - sum(ignored.values()), kinds, ignored


def _summary(trial: Trial) -> list[str]:
    (cases, kinds, ignored), model = _counts(trial), name_of(trial.model)
    total = cases + sum(ignored.values())
    if trial.passed:
        share = f"{cases:,} of {total:,}" if ignored else f"all {cases:,}"
        lines = [f"Passed: the subject agrees with {model} in {share} results."]
    elif trial.faults:
        each = ", ".join(f"{n:,} {kind}" for kind, n in kinds.items())
        wrong = f"{sum(kinds.values()):,} of {cases:,} results: {each}"
        lines = [f"FAILED: the subject differs from {model} in {wrong}."]
    elif ignored and not trial.errors:
        lines = [
            f"FAILED: too little is left to check. The subject differs from {model} in "
            f"{total - cases:,} of {total:,} results, all of kinds that are ignored."
        ]
    else:
        lines = [f"FAILED: the subject could not be held against {model}."]
    lines += [f"The subject {error}" for error in trial.errors]
    if not trial.kernels_agree:
        lines.append("qfast's own kernels differ from qref here, so only qref's results count.")
    elif trial.calls:
        longest = max(call.operands.shape[1] for call in trial.calls)
        lines.append(
            f"The kernels screened {len(trial.calls)} calls, with k up to {longest:,}, "
            f"and qref confirmed {trial.defined.results:,} of the results."
        )
    return lines + [f"{n:,} not checked: {kind}." for kind, n in ignored.items()]


def _number(x: float) -> str:
    if not (x and math.isfinite(x)):
        return repr(x)
    digits, exponent = x.hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}"


def _dot_product(fault: Fault) -> list[str]:
    (a, b, c), i, j = fault[:3]
    m, length, n = fault.operands.shape
    title = f"The shortest dot product found that differs has {length:,} term{'s' * (length > 1)}"
    if m * n > 1:
        title += f", at row {i} and column {j} of a {m} x {n} result"
    with np.errstate(invalid="ignore"):
        products = a[i].astype(np.float64) * b[:, j]
    shown = np.flatnonzero((products != 0) | np.signbit(products) | (length == 1)).tolist()
    rows = [
        (f"a[{k}] * b[{k}]", f"{_number(a[i, k].item())} * {_number(b[k, j].item())}", products[k])
        for k in shown[:_MOST_TERMS]
    ]
    ends = ("c", c[i, j].item()), ("expected", fault.expected), ("got", fault.got)
    rows += [(name, _number(x), x) for name, x in ends]
    widths = [max(len(str(row[column])) for row in rows) for column in (0, 1)]
    lines = [f"  {name:{widths[0]}}  {text:{widths[1]}}  {x:.9g}" for name, text, x in rows]
    if len(shown) > _MOST_TERMS:
        lines.insert(_MOST_TERMS, f"  and {len(shown) - _MOST_TERMS:,} more that are not zero")
    elif len(shown) < length:
        title += ". Those not shown are zero"
    return [f"{title}:", *lines]


def _matches(trial: Trial) -> list[str]:
    """From the kernels, since hundreds are tried. They explain a failure, and never give a pass."""
    if trial.errors or trial.ignore or not trial.kernels_agree:
        return []
    calls, found = [*trial.suspected[:1], *trial.suspected[-1:], *trial.calls], list[str]()
    for rival in dict.fromkeys([*known_units(trial.inputs), *one_change_from(trial.model)]):
        if not any(differ(by_kernels(rival, x), got).any() for x, got in calls):
            found.append(name_of(rival))
        if len(found) == _MOST_MATCHES:
            break
    return found


def findings_text(found: Findings) -> str:
    """If a model was found, the first line is its text."""
    seen = found.seen
    if found.trial is not None:
        lines = [name_of(found.trial.model), "", *_parameters(found.trial.model), ""]
        return "\n".join([*lines, *_summary(found.trial)])
    lines = ["No accumulator was found that gives this product's results.", ""]
    if not seen.is_repeatable:
        return "\n".join([*lines, "It gives different results for the same operands."])
    changes = ", ".join(map(str, seen.boundaries))
    lines.append(
        f"A result changes when its last term moves to position {changes}."
        if changes
        else "No result changed when its last term moved along the sum."
    )
    if seen.depths:
        lines.append(f"Beside two terms that cancel, it keeps one {seen.depths[0]} bits below.")
    for name, fmt in seen.flushed:
        lines.append(
            f"It takes the subnormals of {name} for zero. To leave them out, give {name} the input "
            f"format {display_name(fmt)}."
        )
    if found.closest is not None:
        lines.append(
            f"The closest is {name_of(found.closest)}, which differs in {found.wrong:,} of "
            f"{found.results:,} results. check-matmul shows how."
        )
    return "\n".join(lines)


def _parameters(model: Model) -> list[str]:
    run, rows = run_of(model), dict[str, object]()
    if isinstance(model, Accumulator):
        rows["order"] = "exact, and rounded once" if model.exact else "one product at a time"
        rows["products"] = "exact" if model.product is None else display_name(model.product)
    else:
        rows["order"] = f"{model.block} at a time"
    if run is not None:
        rows["runs"] = f"of {run:,} products, each summed from zero"
    if isinstance(model, TensorCore):
        rows["alignment"] = f"{model.fraction_bits} fraction bits"
        rows["exponent floor"] = "none seen" if model.min_exponent is None else model.min_exponent
    if isinstance(model, Accumulator | TensorCore):
        fmt = model.fmt if isinstance(model, Accumulator) else model._sum_format
        rows["rounding"] = f"{model.rounding}, to {display_name(fmt)}"
        if hasattr(fmt, "subnormals"):
            rows["subnormal sums"] = {True: "kept", False: "none"}.get(fmt.subnormals, "flushed")
    return [f"  {name:15}{value}" for name, value in rows.items()]
