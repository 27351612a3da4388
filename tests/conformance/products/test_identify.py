"""`identify`, which is given only a function. --all-formats draws more, and cuts no trial short."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

import qfast
from qfast import Accumulator, TensorCore, tensor_core
from qfast.conformance import identify
from qfast.conformance.products.inference import search

from .draws import (
    differences,
    drawn_accumulator,
    drawn_core,
    drawn_narrow_accumulator,
    drawn_narrow_core,
    every_preset,
    independent_operands,
    subject_of,
)

pytestmark = pytest.mark.slow

IN_ORDER = subject_of(Accumulator("float32"))


def pytest_generate_tests(metafunc):
    thorough = metafunc.config.getoption("--all-formats")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(100 if thorough else 1))
    if "draw" in metafunc.fixturenames:
        narrow = [drawn_narrow_core, drawn_narrow_accumulator] * thorough
        metafunc.parametrize("draw", [drawn_core, drawn_accumulator, *narrow])
    if "outsider" in metafunc.fixturenames:
        metafunc.parametrize("outsider", list(outsiders())[: None if thorough else 1])


@pytest.mark.usefixtures("few_calls")
@pytest.mark.parametrize("unit", every_preset(), ids=search.name_of)
def test_every_preset(unit):
    assert identify(subject_of(unit), unit.inputs) == unit


def test_drawn_parameters(draw, seed):
    model, inputs = draw(np.random.default_rng(seed))
    found = identify(subject_of(model), inputs, seed=seed)
    if found is None and draw is drawn_narrow_core:
        pytest.skip("the search found no model, which it may with narrow inputs")
    assert found is not None
    operands = independent_operands(inputs, seed)
    assert not differences(subject_of(found), subject_of(model), operands)


def test_a_preset_that_fits_the_probes_is_corrected_by_its_trial():
    core = replace(tensor_core("h100", "float16", "float16"), min_exponent=-22)
    assert identify(subject_of(core), "float16") == core


def test_narrow_inputs_whose_sum_c_never_meets():
    core = TensorCore("e2m1", 32, 13, output_fraction_bits=13, promote=512)
    assert identify(subject_of(core), "e2m1") == core


def outsiders():
    def wrong_in_long_sums(a, b, c):
        return IN_ORDER(a.flip(1), b.flip(0), c) if a.shape[1] == 100 else IN_ORDER(a, b, c)

    def backward(a, b, c):
        return IN_ORDER(a.flip(1), b.flip(0), c)

    def two_lanes(a, b, c):
        return IN_ORDER(a[:, ::2], b[::2], c) + IN_ORDER(a[:, 1::2], b[1::2], c * 0)

    def flushing_operands(a, b, c):
        return IN_ORDER(a * (a.abs() >= 2.0**-14), b, c)

    def bad_edge_tile(a, b, c):
        d = IN_ORDER(a, b, c)
        d[128:, 128:] = backward(a[128:], b[:, 128:], c[128:, 128:])
        return d

    def stochastic(a, b, c):
        return qfast.matmul(a, b, Accumulator("float16", "stochastic"), c=c, seed=1)

    def constant(a, b, c):
        return torch.zeros_like(c)

    yield from (wrong_in_long_sums, backward, two_lanes, flushing_operands, bad_edge_tile)
    yield from (stochastic, constant)


def test_a_subject_outside_every_model(outsider):
    assert identify(outsider, "float16") is None


def test_a_subject_that_does_not_repeat_itself():
    calls = count()
    assert identify(lambda a, b, c: c + next(calls), "float16") is None


@pytest.mark.usefixtures("few_calls")
def test_mmasim_with_parameters_of_no_gpu():
    fdpa = pytest.importorskip("mmasim.arithmetic.fdpa")
    peer = fdpa.MMA_T_FDPA(21, "RZ-FP32", 24, -200, "f16", "f16")

    def subject(a, b, c):
        return peer(a.half(), b.half(), c)

    assert identify(subject, "float16") == TensorCore("float16", 24, 21)


def test_errors_are_not_taken_for_an_unknown_model():
    with pytest.raises(ValueError, match="the subject raised ZeroDivisionError"):
        identify(lambda a, b, c: 1 / 0, "float16")
    with pytest.raises(ValueError, match="no matrix unit multiplies mxint8"):
        identify(IN_ORDER, "mxint8")
