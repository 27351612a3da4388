"""The suite's cases for arithmetic must show the faults that such kernels have."""

import pytest
import torch

import qfast
from qfast.conformance.cases.selection import Selection
from qfast.conformance.runner.arithmetic import Operate
from qfast.conformance.runner.schedule import Schedule
from qfast.conformance.subjects.subject import backend_subject


def tallies(fmt, op, rounding):
    fmt = qfast.get_format(fmt)
    selection = Selection((fmt,), (rounding,), level=2)
    schedule = Schedule(selection, [backend_subject(qfast.backends()[0])])
    assert Operate(fmt, op) in schedule.tasks
    schedule.tasks = [Operate(fmt, op)]
    return schedule.finish()


@pytest.mark.parametrize(("fmt", "op"), [("e4m3", "sub"), ("float(2,2)", "fma"), ("int8", "log")])
def test_level_2_has_every_operand_of_a_narrow_format(fmt, op):
    backend, audit = tallies(fmt, op, "toward_negative")
    assert backend.cases >= {"sub": 1 << 16, "fma": 1 << 15, "log": 1 << 8}[op]
    assert audit.cases
    assert backend.failed == audit.failed == 0


@pytest.mark.parametrize(("fmt", "op"), [("float16", "add"), ("float32", "div"), ("e8m0", "add")])
def test_rounding_twice_is_found(fmt, op, monkeypatch):
    def twice(a, b, *arguments, **options):
        return qfast.quantize(getattr(torch, op)(a.float(), b.float()), *arguments, **options)

    monkeypatch.setattr(qfast, op, twice)
    backend, _ = tallies(fmt, op, "toward_positive")
    assert backend.failed
    assert backend.mismatches[0].operation == op
    assert len(backend.mismatches[0].operands) == 2


def test_level_1_asks_for_arithmetic(monkeypatch):
    monkeypatch.setattr(qfast, "tanh", qfast.exp)
    selection = Selection((qfast.get_format("takum8"),))
    backend, _ = Schedule(selection, [backend_subject(qfast.backends()[0])]).finish()
    assert {mismatch.operation for mismatch in backend.mismatches} == {"tanh"}
