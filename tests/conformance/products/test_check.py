"""`check_matmul`."""

import threading
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast import Accumulator, Float, TensorCore, tensor_core
from qfast.conformance import check_matmul
from qfast.conformance.products import trial
from qfast.conformance.products.models import by_kernels, checked_model, differ
from qfast.conformance.products.subject import asking

from .draws import subject_of

H100, HALF = tensor_core("h100", "bfloat16"), tensor_core("h100", "float16", "float16")
RIGHT, FLOAT32 = subject_of(H100), Accumulator("float32")


def in_order(a, b, c):
    """Products of float16 values are exact in float32."""
    with np.errstate(invalid="ignore"):
        for k in range(a.shape[1]):
            c += a[:, k, None] * b[k]
    return c


def bad_edge_tile(a, b, c):
    d = RIGHT(a, b, c)
    d[128:, 128:] = subject_of(replace(H100, fraction_bits=24))(a[128:], b[:, 128:], c[128:, 128:])
    return d


@pytest.mark.slow
def test_an_independent_product_passes_and_may_overwrite_its_operands():
    verdict = check_matmul(in_order, FLOAT32, inputs="float16", array="numpy")
    assert verdict
    assert (verdict.mismatches, verdict.unchecked, verdict.shortest) == (0, 0, None)
    assert verdict.cases > 100_000


FAULTS = {
    "an alignment bit": (subject_of(replace(H100, fraction_bits=26)), H100),
    "the floor": (subject_of(replace(H100, min_exponent=-134)), H100),
    "the floor for float16": (subject_of(replace(HALF, min_exponent=-22)), HALF),
    "a tie": (subject_of(replace(HALF, rounding="nearest_away")), HALF),
    "flushed sums": (subject_of(Accumulator(Float(8, 23, subnormals="flush"))), FLOAT32),
    "flushed operands": (lambda a, b, c: RIGHT(a * (a.abs() >= 2.0**-126), b, c), H100),
    "the order": (lambda a, b, c: subject_of(FLOAT32)(a.flip(1), b.flip(0), c), FLOAT32),
    "c added last": (lambda a, b, c: RIGHT(a, b, c * 0) + c, H100),
    "rounded products": (subject_of(replace(FLOAT32, product="float32")), FLOAT32),
    "a long chunk": (subject_of(replace(H100, promote=4096)), replace(H100, promote=2**20)),
    "an edge tile": (bad_edge_tile, H100),
}


@pytest.mark.parametrize(("subject", "model"), FAULTS.values(), ids=FAULTS)
def test_the_calls_catch(subject, model):
    with asking(subject, "torch", "cpu", 30) as ask:
        run = trial.Trial(ask, *checked_model(model, None), np.random.default_rng(0)).run(1)
    (call,) = run.suspected
    assert run.confirmed(call, *np.argwhere(run.suspects(call))[0].tolist())


@cache
def calls_for(model, inputs=None):
    return list(trial.suite(*checked_model(model, inputs), np.random.default_rng(0)))


def shows(subject, model, calls):
    """The kernels are enough here, and the last calls are the likeliest."""
    results = (
        (subject(*map(torch.from_numpy, x)).numpy(), by_kernels(model, x)) for x in reversed(calls)
    )
    return any(differ(*pair).any() for pair in results)


@pytest.mark.parametrize(
    ("core", "change"),
    [
        (TensorCore("e2m1", 32, 25, promote=2**29), {"fraction_bits": 16}),
        (TensorCore("e2m1", 32, 25, promote=2**29), {"fraction_bits": 22}),
        (TensorCore("e2m1", 32, 13, promote=512), {"output_fraction_bits": 13}),
        (TensorCore("e2m3", 32, 25, promote=128), {"fraction_bits": 17}),
        (TensorCore("e2m3", 32, 20, promote=2**29), {"promote": 1024}),
    ],
)
def test_narrow_products_alone_reach_the_last_bit(core, change):
    calls = [x for x in calls_for(core) if max(x.shape[::2]) < 30]
    assert shows(subject_of(replace(core, **change)), core, calls)


@pytest.mark.parametrize("bits", [25, 32])
def test_int8_products_alone_reach_both_ends_of_the_range(bits):
    calls = calls_for(Accumulator(f"fixed({bits},0)", exact=True), "int8")
    sums = np.concatenate([(a.astype(float) @ b).ravel() for a, b, _ in calls])
    assert -sums.min() > 2 ** (bits - 1) < sums.max()


def test_tensor_scales_span_float32_and_nvfp4_holds_nan():
    calls = [x for x in calls_for(tensor_core("b200", "nvfp4")) if x.shape[1] < 100]
    scales = torch.tensor(
        [[qfast.pack(torch.from_numpy(x), "nvfp4").tensor_scale for x in y[:2]] for y in calls]
    )
    alpha = scales[:, 0] * scales[:, 1]
    ends = torch.tensor([2.0**-149, 2.0**-126, 2.0**-60, 2.0**-20, 1, 1.0001, 2.0**60, torch.inf])
    assert set(torch.bucketize(alpha, ends, right=True).tolist()) == set(range(9))
    assert ((alpha == 1) & (scales[:, 0] != 1)).any()
    for side in (0, 1):
        assert 0 < scales[:, side].min() < 2.0**-126
        assert any(np.isnan(x[side]).any() for x in calls)


@pytest.mark.parametrize("model", [H100, tensor_core("b200", "nvfp4")], ids=["h100", "nvfp4"])
def test_some_calls_are_large(model):
    m, k, n = np.array([x.shape for x in calls_for(model)]).T
    assert ((m % 256 == 0) & (n % 256 == 0) & (k % 128 == 0)).any()
    assert ((np.minimum(np.minimum(m, n), k) > 128) & (m % 2 == 1) & (n % 2 == 1)).any()
    assert min((m * k).max(), (k * n).max(), (m * n).max()) > 2**16


@pytest.mark.slow
def test_a_wrong_block_shows_in_the_shortest_sum_that_can():
    core = tensor_core("a100", "tf32")
    subject = subject_of(replace(core, block=8))
    verdict = check_matmul(subject, core)
    found = verdict.shortest
    assert not verdict
    assert verdict.mismatches == sum(verdict.kinds.values()) > 0
    assert (found.a.shape, found.b.shape) == ((1, 5), (5, 1))
    assert subject(found.a, found.b, found.c).item() == found.got != found.expected
    assert qref.matmul(found.a.numpy(), found.b.numpy(), core, c=found.c.numpy()) == found.expected
    assert "has 5 terms" in verdict.report
    assert list(map(qfast.get_accumulator, verdict.matches)) == [replace(core, block=8)]


@pytest.mark.usefixtures("few_calls")
class TestWithFewCalls:
    def test_a_fault_of_one_place_keeps_its_place(self):
        def subject(a, b, c):
            d = RIGHT(a, b, c)
            d[40:41, 20:21] = 1
            return d

        verdict = check_matmul(subject, H100)
        assert (verdict.shortest.row, verdict.shortest.column) == (40, 20)
        assert "at row 40 and column 20" in verdict.report

    @pytest.mark.parametrize("inputs", ["mxfp8", "nvfp4"])
    def test_a_block_scaled_units_operands_are_what_pack_gives(self, inputs):
        unit = tensor_core("b200", inputs)
        assert check_matmul(subject_of(unit), tensor_core("b200"), inputs=inputs)
        with asking(lambda a, b, c: a @ b + c, "torch", "cpu", 30) as ask:
            run = trial.Trial(ask, unit, unit.inputs, np.random.default_rng(0)).run()
        assert run.faults
        assert run.kernels_agree

    def test_only_qref_decides(self, monkeypatch):
        monkeypatch.setattr(trial, "_UNSCREENED_PRODUCTS", 100)
        wrong = replace(H100, fraction_bits=1)
        monkeypatch.setattr(trial, "by_kernels", lambda _, operands: by_kernels(wrong, operands))
        assert not check_matmul(subject_of(wrong), H100)
        verdict = check_matmul(RIGHT, H100)
        assert verdict
        assert verdict.cases < 100
        assert "kernels differ from qref" in verdict.report

    def test_an_ignored_kind_is_counted_and_hides_no_other(self):
        def subject(a, b, c):
            return torch.where((d := RIGHT(a, b, c)) == 0, -0.0, d)

        verdict = check_matmul(subject, H100, ignore=["sign of zero"])
        assert verdict
        assert f"{verdict.unchecked:,} not checked: sign of zero" in verdict.report
        assert list(check_matmul(subject, H100, ignore="NaN").kinds) == ["sign of zero"]

    @pytest.mark.parametrize("x", [torch.nan, torch.inf])
    def test_nothing_excuses_nan_or_infinity_far_from_the_end_of_the_range(self, x):
        def subject(a, b, c):
            return torch.where((d := RIGHT(a, b, c)).abs() < 1, x, d)

        verdict = check_matmul(subject, H100, ignore=["NaN", "overflow", "subnormals"])
        assert not verdict
        assert list(verdict.kinds) == ["other"]

    def test_a_subject_that_is_mostly_ignored_does_not_pass(self, monkeypatch):
        a, b, c = (np.ones(shape, np.float32) for shape in ((4, 1), (1, 4), (4, 4)))
        c[:3] = np.nan
        monkeypatch.setattr(trial, "suite", lambda *_: [trial.Operands(a, b, c)])
        verdict = check_matmul(lambda *given: RIGHT(*given).nan_to_num(), H100, ignore="NaN")
        assert not verdict
        assert verdict.report.startswith("FAILED: too little is left to check")
        assert "12 of 16 results" in verdict.report

    def test_no_thread_outlives_a_check(self):
        """One that still ran when Python exited would abort it."""
        threads = set()
        check_matmul(lambda *x: threads.add(threading.current_thread()) or RIGHT(*x), H100)
        assert [thread.is_alive() for thread in threads] == [False]

    def test_any_float_that_holds_the_results_may_be_returned(self):
        assert check_matmul(lambda *given: subject_of(HALF)(*given).half(), HALF)
        assert check_matmul(lambda *given: RIGHT(*given).double().numpy(), str(H100))


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (lambda a, b, c: 1 / 0, "raised ZeroDivisionError: division by zero (test_check.py"),
        (lambda a, b: a, "A subject takes (a, b, c)."),
        (lambda a, b, c: None, "returned a NoneType"),
        (lambda a, b, c: c.T, "returned the shape (34, 67), not (67, 34)"),
        (lambda a, b, c: c.int(), "returned int32, not floats"),
        (lambda a, b, c: c.double() / 3, "float64 numbers that float32 does not hold"),
        (lambda a, b, c: time.sleep(1), "gave no answer in 0.1 s"),
    ],
)
def test_a_subject_with_no_usable_answer_fails_with_the_reason(subject, message):
    verdict = check_matmul(subject, H100, timeout=0.1 if "no answer" in message else 30)
    assert not verdict
    assert message in verdict.errors[0]
    assert verdict.errors[0] in verdict.report


@pytest.mark.parametrize(
    ("accumulator", "options", "message"),
    [
        (Accumulator("float16", "stochastic"), {}, "given no random bits"),
        (tensor_core("h100"), {}, "needs `inputs`"),
        (H100, {"inputs": "float16"}, "multiplies bfloat16 by bfloat16"),
        (FLOAT32, {"inputs": "mxfp4"}, "takes no scales"),
        (FLOAT32, {"inputs": "float64"}, "do not hold float64"),
        (H100, {"ignore": ["other"]}, "kind of mismatch"),
        (H100, {"array": "jax"}, "kind of array"),
        (H100, {"seed": -1}, "seed"),
        (H100, {"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments(accumulator, options, message):
    with pytest.raises(ValueError, match=message):
        check_matmul(RIGHT, accumulator, **options)
