"""From the probes to a model that has passed on operands which took no part in finding it.

The probes suggest a model of each kind. One parameter at a time is changed for as long as that fits
more of the results. A model that fits them all is put on trial with fresh operands, and the calls
that it fails join the results to fit.
"""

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
from .formats import USUAL, valid
from .probes import Seen, probe, probe_order
from .rivals import WHOLE_SUM, Changes, changed, far_changes, near_changes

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
    starts = _starts(inputs, seen)
    for _ in range(_MOST_TRIALS):
        model, starts = _fit(_units(inputs, seen), starts, evidence, seen)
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
        starts = [model, *starts]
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
        starts += [each for run in runs for each in valid(Accumulator, total, chunk=run)]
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


def _fit(
    units: list[Model], starts: list[Model], evidence: Evidence, seen: Seen
) -> tuple[Model, list[Model]]:
    """The best model, and where the search from each start has got to."""
    for unit in units:
        if evidence.fits(unit):
            return unit, starts
    likeliest = sorted(units, key=lambda unit: sum(x.wrong(unit) for x in evidence.stacks[:3]))
    starts = list(dict.fromkeys([*starts, *likeliest[:1]]))
    for far in (False, True):
        starts.sort(key=evidence.wrong)
        for index, start in enumerate(starts[:2] if far else starts):
            starts[index] = _descend(start, evidence, seen, far)
            if evidence.fits(starts[index]):
                return starts[index], starts
    return min(starts, key=evidence.wrong), starts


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
        ]
    for changes in wishes:
        fitting = (each for each in changed(model, changes) if evidence.fits(each))
        if not any(
            all(getattr(model, k) == v for k, v in change.items()) for change in changes[:1]
        ):
            model = next(fitting, model)
    return model
