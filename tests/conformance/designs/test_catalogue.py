"""The power of the default cases: each faulty design is caught, and each right twin passes."""

import pytest

from qfast._cli import main
from qfast.conformance import assert_conforms, check

from .catalogue import UNITS
from .datapath import parse_fault
from .running import Vectors, as_subject

# A subject that fails is slow to diagnose, so only the subtler faults are tried as subjects.
SUBJECTS = {
    "e4m3": ["sticky misses bit 9", "NaN test misses the low 16 bits"],
    "int8": ["saturation is tested before rounding"],
    "mxfp4": [
        "amax skips the value in lane 21",
        "amax is not cleared between blocks",
        "rounds through float16",
        "ties go away from zero in lane 27",
        "sticky misses the low 8 bits in lane 11",
        "NaN is missed in lane 19",
        "NaN test sees only the quiet bit",
    ],
    "mxfp8_e5m2": ["all below the least subnormal is zero in lane 25"],
    "nvfp4": ["element skips its rounding to float32"],
}


def test_the_catalogue_has_many_different_faults():
    assert len({parse_fault(fault)[0] for unit in UNITS for fault in unit.faults}) >= 200
    assert all(len(set(unit.faults)) == len(unit.faults) for unit in UNITS)


@pytest.mark.slow
@pytest.mark.parametrize("unit", UNITS, ids=str)
def test_default_vectors_pass_the_twin_and_catch_every_fault(unit, tmp_path):
    path = tmp_path / "vectors.hex"
    assert main(["vectors", *unit.options(), "--output", str(path)]) == 0
    vectors = Vectors(unit, path)

    right = list(map(unit.design(unit), vectors.given))
    assert vectors.first_mismatch(right) is None
    assert main(["verify", vectors.write_answers(right, tmp_path / "right.csv")]) == 0

    found = {
        fault: vectors.first_mismatch(map(unit.design(unit, fault), vectors.given))
        for fault in unit.faults
    }
    # One wrong row must be enough for `verify`, however late it comes.
    row, answer = max(filter(None, found.values()))
    wrong = [*right[:row], answer, *right[row + 1 :]]
    assert main(["verify", vectors.write_answers(wrong, tmp_path / "wrong.csv")]) == 1
    assert [fault for fault, mismatch in found.items() if mismatch is None] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SUBJECTS)
def test_level_1_passes_the_twin_and_catches_each_fault_in_a_subject(name):
    (unit,) = (x for x in UNITS if (x.format, x.op, x.input) == (name, "convert", "float32"))
    assert set(SUBJECTS[name]) <= set(unit.faults)
    assert_conforms(as_subject(unit), name, timeout=300)
    verdicts = {
        fault: check(as_subject(unit, fault), name, timeout=300) for fault in SUBJECTS[name]
    }
    # A subject that raises fails too, and that would show nothing about the cases.
    assert [
        fault for fault, found in verdicts.items() if found.errors or not found.mismatches
    ] == []
