"""From the probes to a model that has passed on operands which took no part in finding it.

The probes suggest a model of each kind. One parameter at a time is changed for as long as that fits
more of the results. A model that fits them all is put on trial with fresh operands, and the calls
that it fails join the results to fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from numpy.random import Generator

from qref import Accumulator, MatrixUnit, Scaled, TensorCore, tensor_core
from qref._formats.units.presets import preset_text, presets

from ...subjects.subject import SubjectError
from ..models import Model, aim_at
from ..operands import Pair, span_of
from ..subject import Ask
from ..trial import Trial
from .evidence import Evidence, Stack
from .formats import USUAL, nearly, valid
from .probes import Seen, probe, probe_order
from .rivals import MODES, WHOLE_SUM, Changes, changed, far_changes, near_changes

_MOST_TRIALS = 12
_FAILED_CALLS = 3  # after which a trial stops


@dataclass(frozen=True)
class Findings:
    seen: Seen
    trial: Trial | None = None  # the one that passed
    closest: Model | None = None
    wrong: int = 0
    results: int = 0

    @property
    def model(self) -> Model | None:
        return None if self.trial is None else self.trial.model


def infer(ask: Ask, inputs: Pair, random: Generator) -> Findings:
    seen = probe(ask, inputs, random)
    if not seen.is_repeatable:
        return Findings(seen)
    evidence = Evidence(inputs)
    evidence.add(seen.calls)
    last: list[Model] = []
    for _ in range(_MOST_TRIALS):
        unit = next(filter(evidence.fits, _units(inputs, seen)), None)
        model = _fit(last, inputs, evidence, seen) if unit is None else unit
        last = [model]
        if failures := evidence.failures(model):
            # Aimed at a model that is nearly right, this probe may see what it missed.
            longest = max(failures[0].length, 8)
            if not (calls := probe_order(ask, aim_at(model, inputs), random, seen, longest)):
                break
            evidence.add(calls)
            continue
        model = _simplest(model, evidence)
        trial = Trial(ask, model, inputs, random).run(_FAILED_CALLS)
        if trial.errors:
            raise SubjectError(trial.errors[0])
        if trial.passed:
            return Findings(seen, trial)
        evidence.add(trial.suspected)
        last = [model]
    results = sum(stack.results for stack in evidence.stacks)
    return Findings(seen, None, model, evidence.wrong(model), results)


@lru_cache(maxsize=16)
def known_units(inputs: Pair) -> dict[MatrixUnit, tuple[str, str, str | None]]:
    """The presets that take these formats, each with a GPU that has it and the options."""
    found: dict[MatrixUnit, tuple[str, str, str | None]] = {}
    for gpu, output, instruction in dict.fromkeys((each[0], *each[2:]) for each in presets()):
        for unit in valid(tensor_core, gpu, inputs, output, instruction=instruction):
            found.setdefault(unit, (gpu, output, instruction))
    return found


def name_of(model: Model) -> str:
    """Its text, or that of a preset which equals it."""
    if isinstance(model, TensorCore) and model.inputs:
        for unit in [model, *changed(model, [{"promote": None}])]:
            if isinstance(unit, MatrixUnit) and unit in (units := known_units(model.inputs)):
                gpu, output, instruction = units[unit]
                return preset_text(gpu, model.inputs, output, model.promote, instruction)
    return str(model)


def _units(inputs: Pair, seen: Seen) -> list[Model]:
    runs = [{"promote": run} for run in (WHOLE_SUM, *reversed(seen.boundaries))]
    units: list[Model] = list(known_units(inputs))
    return units + [each for unit in units for each in changed(unit, runs)]


def _starts(inputs: Pair, seen: Seen) -> list[Model]:
    """A model of each kind, with the parameters that the probes measured."""
    total, block = seen.totals[0], (*seen.boundaries, 4)[0]
    runs = (None, (WHOLE_SUM, *seen.boundaries)[-1])
    starts: list[Model] = []
    if not any(isinstance(fmt, Scaled) for fmt in inputs):
        first = _rounding_c(seen)
        starts += [first, *changed(first, [{"chunk": runs[1]}, {"exact": True}])]
    else:
        block = min(block, 32)
    for run, formats in zip(runs, ([*seen.totals, USUAL[0]], USUAL), strict=True):
        if run is None or span_of(total) == span_of(USUAL[0]):  # runs are added in float32
            bits = min(max((*seen.depths, 25)[0], 1), 40)
            cores = (
                core
                for fmt in formats
                for size in (min(block, 1024), 1)
                for core in valid(TensorCore, inputs, size, bits, fmt, promote=run)
            )
            starts += [core for core, _ in zip(cores, range(1), strict=False)]
    return starts


def _rounding_c(seen: Seen) -> Model:
    """The `Accumulator` that fits c alone best, which shows its format, mode and overflow rule."""
    alone = Stack(seen.calls[:1])
    rules = ("standard", "saturate", "wrap")
    models = [each for fmt in (*seen.totals, USUAL[0]) for each in valid(Accumulator, fmt)]
    best: Model = models[0]
    for changes in (
        [{"fmt": each.fmt, "overflow": rule} for each in models for rule in rules],
        [{"rounding": mode, "overflow": rule} for mode in MODES for rule in rules],
        [{"fmt": each.fmt} for each in models],
    ):
        best = _least_wrong(best, changes, alone)
    return _least_wrong(best, [{"fmt": fmt} for fmt in nearly(best.fmt)], alone)


def _least_wrong(model: Model, changes: Changes, stack: Stack) -> Model:
    for rival in changed(model, changes):
        if stack.wrong(model):
            model = min(model, rival, key=stack.wrong)
    return model


def _fit(last: list[Model], inputs: Pair, evidence: Evidence, seen: Seen) -> Model:
    """The best model that is found from the `last` one, or failing that from the probes."""
    ends: list[Model] = []

    def searches() -> Iterator[Model]:
        for far in (False, True):
            yield from (_descend(model, evidence, seen, far) for model in last)
        units = _units(inputs, seen)
        units.sort(key=lambda unit: sum(stack.wrong(unit) for stack in evidence.stacks[:3]))
        for start in sorted([*_starts(inputs, seen), *units[:1]], key=evidence.wrong):
            yield _descend(start, evidence, seen, far=False)
        for end in sorted(dict.fromkeys(ends[2 * len(last) :]), key=evidence.wrong)[:2]:
            yield _descend(end, evidence, seen, far=True)

    for model in searches():
        if evidence.fits(model):
            return model
        ends.append(model)
    return min(ends, key=evidence.wrong)


def _descend(model: Model, evidence: Evidence, seen: Seen, far: bool) -> Model:
    """The shortest sums that are wrong lead, since they depend on the fewest parameters."""
    while failures := evidence.failures(model):
        before = model
        for index in range(len(near_changes(model, seen))):
            if focus := evidence.failures(model)[:1]:
                rivals = changed(model, near_changes(model, seen)[index])
                model = evidence.best(model, rivals, focus[0])
        if model == before and far:
            model = _leap(model, evidence, seen, failures)
        if model == before:
            break
    return model


def _leap(model: Model, evidence: Evidence, seen: Seen, failures: list[Stack]) -> Model:
    worst = max(failures, key=lambda stack: stack.wrong(model))
    steps = [(changes, worst) for changes in near_changes(model, seen)]
    steps += [(changes, failures[0]) for changes in far_changes(model, seen, failures[0].length)]
    for changes, focus in steps:
        if (better := evidence.best(model, changed(model, changes), focus)) != model:
            return better
    return model


def _simplest(model: Model, evidence: Evidence) -> Model:
    """A parameter that no result shows gets its usual value. The trial may then show it."""
    if isinstance(model, MatrixUnit) and model.inputs and model in known_units(model.inputs):
        return model
    wishes: list[Changes] = []
    if isinstance(model, Accumulator):
        wishes = [
            [{"product": None}, *({"product": fmt} for fmt in USUAL)],
            [{"overflow": "standard"}],
            [{"chunk": None}],
            [{"fmt": fmt} for fmt in USUAL],
        ]
    elif isinstance(model, TensorCore) and name_of(model) == str(model):
        wishes = [
            [{"min_exponent": None}],
            [{"fraction_bits": 40}],
            [{"output": fmt} for fmt in USUAL[:4]],
            [{"output_fraction_bits": model.output.man_bits}],
        ]
    for changes in wishes:
        fitting = (each for each in changed(model, changes) if evidence.fits(each))
        if not any(
            all(getattr(model, k) == v for k, v in change.items()) for change in changes[:1]
        ):
            model = next(fitting, model)
    return model
