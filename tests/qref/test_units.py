"""Matrix units: their text, their edges, packed operands and what is refused."""

import math
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import qfast
import qref
from qref import Accumulator, TensorCore, get_accumulator, matmul, pack, tensor_core
from qref._core.exact import exact_sum
from qref._formats import GPUS, overflow_rules, presets
from qref._formats.units.presets import Preset, PresetUnit, add_preset

from ..support.helpers import assert_same_bits

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.standard_normal(shape).astype(np.float32) for shape in ((2, 70), (70, 3)))
MXFP4 = tensor_core("b200", "mxfp4")


def every_accumulator():
    for gpu, inputs, output, instruction in presets():
        yield tensor_core(gpu, inputs, output, instruction=instruction)
        yield tensor_core(gpu, inputs, output, instruction=instruction, promote=64)
        yield tensor_core(gpu, None, output, instruction=instruction, promote=64)
    yield TensorCore(None, 3, 5, "float(3,0,specials=none)", "to_odd", min_exponent=0)
    yield TensorCore(("scaled(float(3,3),8)", "mxfp4"), 8, 30, output_fraction_bits=1)
    specs = ("float16", "float(4,3,specials=none)", "e4m3", "int8", "posit(9,1)", "hif8")
    for fmt in map(qref.get_format, (*specs, "codebook([0,1,-0.0,nan,inf,-inf,0.25])")):
        yield Accumulator(fmt, "stochastic", product=fmt, chunk=3)
        yield Accumulator(fmt, exact=True)
        for rule in overflow_rules(fmt):
            if not (rule == "ignore" and isinstance(fmt, qref.Fixed)):
                yield Accumulator(fmt, overflow=rule)


def test_text_and_pickles_give_each_one_back():
    for how in set(every_accumulator()):
        assert " " not in str(how)
        assert get_accumulator(str(how)) == pickle.loads(pickle.dumps(how)) == how


def test_text_as_people_write_it():
    assert get_accumulator("float16") == get_accumulator(Accumulator("float16"))
    assert get_accumulator(" Tensor_Core('B200', 'nvfp4_4over6', promote=None)") == tensor_core(
        "b200", "nvfp4"
    )
    assert get_accumulator(repr(tensor_core("h100", "tf32"))) == tensor_core("h100", "tf32")
    assert b"_formats.units" not in pickle.dumps(MXFP4)


def test_a_unit_is_frozen():
    with pytest.raises(AttributeError):
        MXFP4.block = 32


def test_qfasts_pack_is_refused_by_name():
    with pytest.raises(TypeError, match=r"use qref\.pack"):
        matmul(qfast.pack(torch.ones(32), "mxfp4"), pack(np.ones(32), "mxfp4"), MXFP4)


def test_a_preset_has_a_floor_only_where_a_product_can_be_below_it():
    assert tensor_core("h100", "float16") == TensorCore("float16", 16, 25)
    assert tensor_core("h100", "bfloat16") == TensorCore("bfloat16", 16, 25, min_exponent=-133)


@pytest.mark.parametrize(
    ("unit", "a", "b", "c", "result"),
    [
        ("h100,bfloat16", [2.0**127], [1], 2.0**127, math.inf),
        ("h100,bfloat16", [2.0**103], [1.5], 2.0**128 - 2.0**104, 2.0**128 - 2.0**104),
        ("h100,float16,float16", [2.0**-12, 2.0**-24], [2.0**-13, 2.0**-24], 0, 0.0),
        ("h100,bfloat16", [2.0**-100], [-(2.0**-50)], -0.0, 0.0),
        ("h100,bfloat16", [], [], -0.0, -0.0),
        ("mi100,bfloat16", [2.0**-100], [-(2.0**-50)], 0, -0.0),
        ("mi100,bfloat16", [2.0**103, -1], [1, 1], 2.0**128 - 2.0**104, 2.0**128 - 2.0**104),
        ("mi250,float16", [2.0**-15], [1024], 2.0**-127, 0.0),
        ("mi300,bfloat16", [2.0**127, 2.0**127], [2, -2], 0, math.nan),
        ("mi300,float8_e5m2fnuz", [2.0**15], [2.0**15], -math.inf, -math.inf),
        ("avx512_bf16,bfloat16", [1, 2.0**24], [1, 1], -(2.0**24), 1.0),
        ("avx512_bf16,bfloat16", [-0.0, -0.0], [1, 1], -0.0, -0.0),
        ("avx512_bf16,bfloat16", [-0.0], [1], -0.0, 0.0),  # filled with +0
    ],
)
def test_edges(unit, a, b, c, result):
    got = matmul(a, b, get_accumulator(f"tensor_core({unit})"), c=c)
    assert float(got).hex() == result.hex()


@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp6_e3m2", "mxfp8", "nvfp4_4over6", "e2m1", "e4m3"])
def test_packed_operands_give_the_product_of_their_values(fmt):
    a, b = pack(A, fmt), pack(B, fmt, axis=0)
    wanted = qref.quantize(A, fmt).astype(float) @ qref.quantize(B, fmt, axis=0) + 10
    got = matmul(a, b, tensor_core("b200"), c=10)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert_same_bits(matmul(a, b, tensor_core("b200", fmt), c=10), got)
    if fmt != "nvfp4_4over6":  # whose tensor scale depends on the other rows
        assert matmul(pack(A[1], fmt), pack(B[:, 2], fmt), tensor_core("b200"), c=10) == got[1, 2]


def test_tensor_scales_apply_to_the_sum_and_not_to_c():
    a, b, unit = pack(A, "nvfp4"), pack(B, "nvfp4", axis=0), tensor_core("b200", "nvfp4")
    sums = matmul(replace(a, tensor_scale=1), replace(b, tensor_scale=1), unit).astype(np.float32)
    alpha = np.float32(a.tensor_scale) * np.float32(b.tensor_scale)
    assert_same_bits(matmul(a, b, unit, c=0.1), alpha * sums + np.float32(0.1))
    # With no scaling left to do, c goes through the unit, which truncates.
    ones = replace(a, tensor_scale=4), replace(b, tensor_scale=0.25)
    assert (np.abs(matmul(*ones, unit, c=2.0**50)) < 2.0**50).any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: matmul(pack(A, "mxfp4"), pack(B, "mxfp4"), MXFP4), "Pack b with axis=0"),
        (lambda: matmul(pack(A, "mxfp4", axis=0), pack(B, "mxfp4", axis=0), MXFP4), "blocks of a"),
        (lambda: matmul(A, pack(B, "mxfp4", axis=0), MXFP4), "a must be packed"),
        (lambda: matmul(pack(A, "mxfp4"), pack(B, "nvfp4", axis=0), MXFP4), "b is packed in nvfp4"),
        (lambda: matmul(pack(A, "scaled(e2m1,(32,32))"), B, MXFP4), "but this tensor core takes"),
        (lambda: matmul(pack(A, "mxfp4"), B, Accumulator("float32")), "takes no scales"),
        (lambda: matmul(pack(A, "e4m3", scale=2), B, Accumulator("float32")), "given scale"),
        (
            lambda: matmul(replace(pack(A, "mxfp4"), scales=None), pack(B, "mxfp4", axis=0), MXFP4),
            "shape",
        ),
        (lambda: matmul(qref.Packed(np.uint8([1])), [1], MXFP4), "no format"),
        (lambda: matmul(pack(1.0, "mxfp4"), pack(1.0, "mxfp4"), MXFP4), "one dimension"),
        (lambda: tensor_core("h100", "mxfp4"), "h100 does not multiply mxfp4"),
        (lambda: tensor_core("b200", "mxint8"), "does not multiply mxint8"),
        (lambda: tensor_core("b200", ("mxfp4", "nvfp4")), "mxfp4 by nvfp4"),
        (lambda: tensor_core("b200", ("mxfp8", "e4m3")), "mxfp8 by e4m3"),
        (lambda: tensor_core("b200", "mxfp8", "float16"), "sums mxfp8 in float16"),
        (lambda: tensor_core("b200", "nvfp4", promote=24), "multiple of 16"),
        (lambda: tensor_core("mi300", "e4m3"), "float8_e4m3fnuz"),
        (lambda: tensor_core("mi100", output="float16"), "does not sum in float16"),
        (lambda: tensor_core("h100", "e4m3", instruction="wmma"), "Choose from: mma.sync"),
        (lambda: tensor_core("h100", "e4m3", instruction="wgmma"), "is the default"),
        (lambda: tensor_core("ada", instruction="mma.sync"), "Leave it out"),
        (lambda: tensor_core("h100", "float16", instruction="mma.sync"), "Leave it out"),
        (lambda: TensorCore("nvfp4", 16, 25), "e8m0 scale"),
        (lambda: TensorCore("mxfp8", 64, 25), "multiple of 64"),
        (lambda: TensorCore(("mxfp8", "e4m3"), 32, 25), "both scaled or both not"),
        (lambda: TensorCore("e4m3", 32, 25, min_exponent=128), "min_exponent"),
        (lambda: get_accumulator("tensor_core(h100,size=1)"), "unexpected keyword argument 'size'"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        call()


def test_one_definition_gives_a_unit_its_name_its_text_and_its_products(monkeypatch):
    class Backwards(PresetUnit):
        _gpu, block, rounding = "toy", 3, "nearest_even"

        def _add_block(self, terms, c, rounded):
            for term in reversed(terms):
                c = rounded(exact_sum([c, term.product], self.rounding), self.output)
            return c

    monkeypatch.setitem(GPUS, "toy", [])
    add_preset(("toy",), Preset(("bfloat16",), Backwards))
    unit = get_accumulator("tensor_core(toy,bfloat16)")
    assert str(unit) == "tensor_core(toy,bfloat16)"
    assert matmul([1, 2.0**30, -(2.0**30)], [1, 1, 1], unit) == 1
    with pytest.raises((TypeError, ValueError), match="no kernel for the matrix unit Backwards"):
        qfast.matmul(torch.ones(3), torch.ones(3), unit)
