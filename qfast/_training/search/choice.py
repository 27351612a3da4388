"""`search`: gives each layer the candidate policy that serves the loss best within a budget."""

import glob
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch.nn import Module

from ..casts.state.calibration import Loss
from ..simulate.policies.caveats import name_of
from ..simulate.policies.policy import Policy
from ..simulate.policies.rules import match
from ..simulate.uses import held
from ..text_table import printable, text_table
from .bits import Size, key_of
from .knapsack import best_choice
from .sensitivity import Measurement, measure

_NOTHING = Measurement({}, {}, {}, set(), [], set())
# A loss counts as at its minimum if rounding makes its squared gradients this many times larger.
_FLAT = 1e6


class _Layer(NamedTuple):
    """Modules that share weights, and so a choice. The lists have an entry for each candidate."""

    modules: list[Module]
    elements: int
    bits: list[int]
    sensitivities: list[float]


def search(
    model: Module,
    candidates: Iterable[Policy | None],
    batches: Iterable[Any],
    loss: Loss,
    bits: float,
    keep: Iterable[str] | str = (),
) -> dict[str, Policy | None]:
    """Give each layer one of the `candidates`, so as to raise `loss(model, batch)` the least while
    the weights take at most `bits` each on average, scales included.

    Returns policies by module name. Modules that the patterns in `keep` match get None, and are
    outside the budget. Layers that share a weight share a choice. Where a candidate leaves a weight
    unrounded, as None does, that weight takes the bits of its dtype.

    It makes a few passes over `batches` for each candidate, in evaluation mode, and leaves the
    model as it was. Progress goes to stderr, and a table of the choices to stdout.
    """
    options, patterns = _checked_candidates(candidates), _checked_keep(model, keep)
    if not callable(loss):
        raise TypeError(f"loss must be a function of the model and a batch, got {loss!r}")
    if isinstance(bits, bool) or not isinstance(bits, Real):
        raise TypeError(f"bits must be a number, got {bits!r}")
    if not math.isfinite(bits):
        raise ValueError(f"bits must be finite, got {bits}")
    batches = held(batches)

    kept = set(match(model, dict.fromkeys(patterns))[1]) if patterns else set()
    run = partial(_measured, model, options, patterns, loss)
    # One batch shows most mistakes, and a budget that is too small, before the long passes.
    preview = run("search, a first look", batches[:1], passes_rounded=True, calibrates=False)
    if not any(each.unknown for each in preview) and any(each.sizes for each in preview):
        _budget(_layers(model, preview, kept)[0], float(bits))
    found = run("search", batches, passes_rounded=False, calibrates=True)
    if any(map(_is_flat, found, preview)):
        found = run("search, with rounded results", batches, passes_rounded=True, calibrates=True)
    layers, tied_to_kept = _layers(model, found, kept)
    budget = _budget(layers, float(bits))
    _check_effects(options, found)
    harms = np.array([layer.sensitivities for layer in layers])
    # A result that is not finite is worse than all others together.
    worst = 2 * np.where(np.isfinite(harms), harms, 0).sum() or 1.0
    costs = np.array([layer.bits for layer in layers], np.int64)
    choice = best_choice(costs, np.where(np.isfinite(harms), harms, worst), budget)

    names = {module: name for name, module in model.named_modules()}
    _warn(names, layers, choice, found)
    print(_report(names, layers, choice, options, tied_to_kept))
    chosen: dict[Module, Policy | None] = dict.fromkeys(_left_alone(model, patterns, found))
    chosen |= dict.fromkeys(tied_to_kept)
    for layer, i in zip(layers, choice, strict=True):
        # `simulate` warns of a policy that rounds nothing in its module.
        chosen |= {m: options[i] if m in found[i].sensitivities else None for m in layer.modules}
    return _by_name(model, names, chosen)


def _checked_candidates(candidates: Any) -> list[Policy | None]:
    if isinstance(candidates, str | Mapping) or not isinstance(candidates, Iterable):
        raise TypeError(f"candidates must be a list of policies, got {candidates!r}")
    options = list(candidates)
    for option in options:
        if not isinstance(option, Policy | None):
            raise TypeError(
                f"a candidate is a Policy or None, got {option!r}. For a format of weights, give "
                "Policy(weight=...)"
            )
        if option is not None and option._attention is not None:
            raise ValueError(
                "a candidate cannot have query, key, value or probabilities, which take no bits "
                f"of any weight: {option!r}. Give the attention modules their policy afterwards"
            )
    if all(option is None or option.weight is None for option in options):
        raise ValueError("no candidate has a `weight` cast, so the budget would have no effect")
    return options


def _checked_keep(model: Module, keep: Any) -> list[str]:
    patterns = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"keep must be patterns over the names of modules, got {keep!r}")
    match(model, dict.fromkeys(["*", *patterns]))
    return patterns


def _measured(
    model: Module,
    options: list[Policy | None],
    patterns: list[str],
    loss: Loss,
    what: str,
    batches: list[Any],
    **how: bool,
) -> list[Measurement]:
    step = _progress(what, len(batches) * sum(option is not None for option in options))
    return [
        _NOTHING if x is None else measure(model, x, patterns, batches, loss, step, **how)
        for x in options
    ]


def _is_flat(exact: Measurement, rounded: Measurement) -> bool:
    """Whether the loss has no gradient until the model is rounded, as in distillation."""
    is_zero = exact.has_errors and not any(exact.sensitivities.values())
    return is_zero or exact.first_squares * _FLAT < rounded.first_squares < math.inf


def _check_effects(options: list[Policy | None], found: list[Measurement]) -> None:
    for option, each in zip(options, found, strict=True):
        if option is not None and option._casts() and not each.sensitivities:
            raise ValueError(
                f"the candidate {option!r} rounds nothing in this model's forward pass. Change its "
                "ops or roles, or give None"
            )
    if not any(each.sensitivities.keys() - each.blind for each in found):
        raise ValueError(
            "the loss has no gradient with respect to any layer. It must call the model that it is "
            "given, outside no_grad, and return a tensor that is not detached"
        )


def _progress(what: str, total: int) -> Callable[[], None]:
    """A terminal gets one line that changes, and a log a line for each tenth."""
    done = -1

    def step() -> None:
        nonlocal done
        done += 1
        if sys.stderr is None:
            return
        in_place = sys.stderr.isatty()
        if in_place or 10 * done // total != 10 * (done - 1) // total:
            end = "\r" if in_place and done < total else "\n"
            print(f"{what}: {done}/{total} batches", end=end, file=sys.stderr, flush=True)

    step()
    return step


def _layers(
    model: Module, found: list[Measurement], kept: set[Module]
) -> tuple[list[_Layer], list[Module]]:
    """The layers to choose for, and the modules that share a weight with one that is kept."""
    sizes: dict[Hashable, Size] = {key: x for each in found for key, x in each.sizes.items()}
    rounding = {module for each in found for module in each.sensitivities}
    # Each module and weight maps to the set of all that it is tied to.
    groups: dict[Hashable, set[Hashable]] = {module: {module} for module in rounding}
    for each in found:
        for key, users in each.users.items():
            group = set().union(*[groups.get(x, {x}) for x in (key, *users)])
            groups |= dict.fromkeys(group, group)
    fixed = {*kept, *[key_of(p) for module in kept for p in module.parameters(recurse=False)]}
    order = {module: i for i, module in enumerate(model.modules())}
    layers, tied_to_kept = [], []
    for group in {id(groups[m]): groups[m] for m in order if m in groups}.values():
        modules = sorted(rounding & group, key=order.__getitem__)
        if not modules:
            continue
        if group & fixed:
            tied_to_kept += [m for m in modules if m not in kept]
            continue
        keys = [key for key in group if key in sizes]
        bits = [
            sum(each.sizes[k].bits if k in each.sizes else sizes[k].plain_bits for k in keys)
            for each in found
        ]
        harms = [sum(each.sensitivities.get(m, 0.0) for m in modules) for each in found]
        layers.append(_Layer(modules, sum(sizes[k].elements for k in keys), bits, harms))
    return layers, tied_to_kept


def _budget(layers: list[_Layer], bits: float) -> int:
    """The most bits in all whose mean, as `bits_per_weight` gives it, is at most `bits`."""
    elements = sum(layer.elements for layer in layers)
    if not elements:
        raise ValueError(
            "there is no layer to choose for: outside `keep` and what is tied to it, the loss ran "
            "no product whose weight a candidate rounds"
        )
    least = sum(min(layer.bits) for layer in layers)
    if least / elements > bits:
        enough = math.ceil(Fraction(least * 10**4, elements)) / 10**4
        raise ValueError(
            f"no choice meets a budget of {bits} bits a weight. The least that these candidates "
            f"can meet is {enough}, scales included"
        )
    budget = math.floor(Fraction(bits) * elements)
    return budget + ((budget + 1) / elements <= bits)


def _warn(
    names: dict[Module, str], layers: list[_Layer], choice: list[int], found: list[Measurement]
) -> None:
    def listed(each: list[str]) -> str:
        more = f" and {len(each) - 8} more" if len(each) > 8 else ""
        return printable(", ".join(name or "the model" for name in each[:8])) + more

    seen = {m for each in found for m in each.sensitivities.keys() - each.blind}
    unseen = [names[x.modules[0]] for x in layers if seen.isdisjoint(x.modules)]
    ruined = [
        names[x.modules[0]]
        for x, i in zip(layers, choice, strict=True)
        if not math.isfinite(x.sensitivities[i])
    ]
    unknown = list(dict.fromkeys(name for each in found for name in each.unknown))
    for which, message in (
        (unseen, "no gradient of the loss reached these on any batch, so they get the fewest bits"),
        (ruined, "these give results that are not finite, with any choice that the budget allows"),
        (unknown, "these weights did not run, so they are outside the search and its budget"),
    ):
        if which:
            warnings.warn(f"{message}: {listed(which)}", stacklevel=3)


def _report(
    names: dict[Module, str],
    layers: list[_Layer],
    choice: list[int],
    options: list[Policy | None],
    tied_to_kept: list[Module],
) -> str:
    labels = _labels(options)
    rows = []
    for layer, i in zip(layers, choice, strict=True):
        mean = f"{layer.bits[i] / layer.elements:.2f}" if layer.elements else ""
        harms = [f"{x:.2e}" for x in layer.sensitivities]
        name = " = ".join(names[m] or "(model)" for m in layer.modules)
        rows.append([name, f"{layer.elements:,}", labels[i], mean, *harms])
    headings = ["Layer", ">Weights", "Choice", ">Bits", *[f">Sensitivity to {x}" for x in labels]]
    lines = [text_table(headings, rows), ""]
    for i, option in enumerate(options):
        lines.append(
            printable(f"{labels[i]}: {choice.count(i)} of {len(layers)} layers, {option!r}")
        )
    if tied_to_kept:
        tied = printable(", ".join(names[m] or "(model)" for m in tied_to_kept))
        lines.append(f"These get None, since they use a weight that is kept: {tied}.")
    elements = sum(layer.elements for layer in layers)
    bits = sum(layer.bits[i] for layer, i in zip(layers, choice, strict=True))
    return "\n".join([*lines, f"{bits / elements:.4f} bits a weight, over {elements:,} weights."])


def _labels(options: list[Policy | None]) -> list[str]:
    """The names of their weights' formats, or numbers if those are long or repeat."""
    labels = [
        "None" if x is None else name_of(x.weight) if x.weight is not None else "" for x in options
    ]
    are_good = len(set(labels)) == len(labels) and all(0 < len(x) <= 16 for x in labels)
    return labels if are_good else [f"#{i}" for i in range(len(options))]


def _left_alone(model: Module, patterns: list[str], found: list[Measurement]) -> list[Module]:
    """The modules that `keep` names, and those that run a product which every candidate skips.
    Giving those None says to a strict simulation that it is on purpose."""
    named = list(model.named_modules(remove_duplicate=False))
    skipped = set.intersection(*[each.skipping for each in found if each is not _NOTHING])
    return [
        m for name, m in named if name in skipped or any(fnmatchcase(name, x) for x in patterns)
    ]


def _by_name(
    model: Module, names: dict[Module, str], chosen: dict[Module, Policy | None]
) -> dict[str, Policy | None]:
    """A pattern covers the modules inside, and later ones win, so each follows all its parents."""
    last = {m: i for i, (_, m) in enumerate(model.named_modules(remove_duplicate=False))}
    return {glob.escape(names[m]): chosen[m] for m in sorted(chosen, key=last.__getitem__)}
