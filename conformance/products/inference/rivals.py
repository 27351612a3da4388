"""The models that differ from one in a parameter or two."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from qref import OVERFLOW_RULES, ROUNDING_MODES, Accumulator, Float, Format, TensorCore
from qref._formats import STOCHASTIC_MODES

from ..models import Model, run_of
from .formats import USUAL, nearly, valid
from .probes import Seen

Changes = Sequence[dict[str, Any]]

WHOLE_SUM = 2**29  # no sum is longer, so a run of this length means that c is added last

MODES = tuple(mode for mode in ROUNDING_MODES if mode not in STOCHASTIC_MODES)
_LENGTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024)


def _each(name: str, values: Iterable[Any]) -> Changes:
    return [{name: value} for value in values]


def changed(model: Model, changes: Changes) -> list[Model]:
    source: Any = model
    found = (each for change in changes for each in valid(replace, source, **change))
    return [each for each in dict.fromkeys(found) if each != model]


def one_change_from(model: Model) -> Iterator[Model]:
    for changes in near_changes(model, Seen()):
        yield from changed(model, changes)
    if isinstance(model, TensorCore):
        steps = (-1, 1, -2, 2)
        yield from changed(model, _each("block", (model.block + n for n in steps)))
        yield from changed(model, _each("min_exponent", _floors(model, 4)))


def near_changes(model: Model, seen: Seen) -> list[Changes]:
    """For each parameter, the values that the probes suggest and those beside the present one."""
    lengths = (*seen.boundaries, *_LENGTHS)
    runs = (None, WHOLE_SUM, *lengths)
    if isinstance(model, Accumulator):
        products = [model.fmt, *USUAL[:4], *seen.terms]
        products += [] if model.product is None else nearly(model.product)
        orders = [{"chunk": run, "exact": False} for run in runs]
        return [
            _each("rounding", MODES),
            _each("overflow", OVERFLOW_RULES),
            [*orders, {"chunk": None, "exact": True}],
            _formats([*seen.totals, *USUAL, *nearly(model.fmt), *_widths(model.fmt, seen)]),
            _each("product", [None, *products]),
        ]
    if not isinstance(model, TensorCore):
        return [_each("promote", runs)]
    bits, kept = model.fraction_bits, model.output_fraction_bits
    outputs = [*USUAL[:4], *(seen.terms if model.promote else seen.totals), *nearly(model.output)]
    floor = model.min_exponent
    return [
        _each("rounding", MODES),
        _each("fraction_bits", [*seen.depths, bits - 1, bits + 1, *range(4, 41, 3)]),
        _each("output_fraction_bits", [kept - 1, kept + 1, bits, *range(2, 24, 3)]),
        _outputs(model, outputs),
        _each("block", lengths),
        _each("promote", runs),
        _each("min_exponent", [None] if floor is None else [None, floor - 1, floor + 1]),
    ]


def far_changes(model: Model, seen: Seen, longest: int) -> list[Changes]:
    """For when no near change helps: every value of each parameter, and pairs that act together."""
    lengths = range(1, min(longest, 140))
    if isinstance(model, Accumulator):
        products = [fmt for each in [model.product or USUAL[0]] for fmt in nearly(each, far=True)]
        products += [fmt for each in seen.terms[:3] for fmt in nearly(each)]
        products += [Float(*sizes) for sizes in product(range(4, 9), range(1, 24))]
        fmts = [*seen.totals, *nearly(model.fmt)]
        return [
            [{"rounding": mode, "overflow": rule} for mode, rule in product(MODES, OVERFLOW_RULES)],
            [{"fmt": fmt, "overflow": rule} for fmt, rule in product(fmts, OVERFLOW_RULES)],
            _formats(nearly(model.fmt, far=True)),
            _each("product", products),
            [{"chunk": run, "exact": False} for run in lengths],
            [
                {"product": fmt, "chunk": run, "exact": False}
                for fmt, run in product((None, model.fmt), (None, 1, 2, 3, WHOLE_SUM))
            ],
        ]
    if not isinstance(model, TensorCore):
        return [_each("promote", lengths)]
    bits, kept = model.fraction_bits, model.output_fraction_bits
    return [
        _each("min_exponent", _floors(model, 40)),
        _each("fraction_bits", range(1, 41)),
        _each("output_fraction_bits", range(1, 24)),
        _outputs(model, nearly(model.output, far=True)),
        _each("block", lengths),
        _each("promote", lengths if run_of(model) else ()),
        [
            {"fraction_bits": new_bits, "output_fraction_bits": new_kept, "rounding": mode}
            for new_bits, new_kept in ((kept, model.output.man_bits), (40, bits), (kept, bits))
            for mode in MODES
        ],
        # With narrow inputs and runs, no probe sees the block, and it shows only with these.
        [{"block": block, "rounding": mode} for block, mode in product(_LENGTHS[:14], MODES)],
        [
            {"block": block, "fraction_bits": new_bits, "output_fraction_bits": new_kept}
            for block, new_bits in product(_LENGTHS[:14], (kept - 1, kept, kept + 1))
            for new_kept in (kept, model.output.man_bits)
        ],
    ]


def _floors(core: TensorCore, reach: int) -> list[int]:
    """A floor shows from about the least result's exponent, and those nearest to it come first."""
    middle = 1 - core.output.bias - 6 if core.min_exponent is None else core.min_exponent
    floors = range(middle - reach, middle + reach + 1)
    if reach > 8:
        floors = range(min(floors[0], -160), 30)
    return sorted(floors, key=lambda floor: abs(floor - middle))


def _widths(fmt: Format, seen: Seen) -> list[Format]:
    """Results are float32, so only a small term's fate shows that a sum has more bits."""
    wider = (bits for depth in seen.depths for bits in (depth, depth + 1) if bits > 23)
    if not isinstance(fmt, Float):
        return []
    return [each for bits in wider for each in valid(replace, fmt, man_bits=bits)]


def _formats(formats: Iterable[Format]) -> Changes:
    """Not every rule for overflow applies to every family."""
    rules: Changes = [{}, {"overflow": "standard"}]
    return [{"fmt": fmt} | rule for fmt in formats for rule in rules]


def _outputs(core: TensorCore, formats: Iterable[Format]) -> Changes:
    changes: list[dict[str, Any]] = []
    for fmt in formats:
        if isinstance(fmt, Float):
            kept = min(core.output_fraction_bits, fmt.man_bits)
            changes += [{"output": fmt, "output_fraction_bits": n} for n in (kept, fmt.man_bits)]
            # c shows the output's range, but may have been rounded to more bits than it kept.
            wider = valid(replace, fmt, man_bits=core.output.man_bits)
            changes += [{"output": each} for each in wider]
    return changes
