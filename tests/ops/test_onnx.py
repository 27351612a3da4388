"""Exported rounding has the kernels' bits in onnxruntime, or is refused."""

import io

import numpy as np
import pytest
import torch

import qfast
from qfast import Cast
from qfast._ops.onnx import round_for_onnx
from qfast._ops.operator import Arguments
from qfast.conformance.cases.inputs import around, brief_inputs, element_points, every_16_bit_input
from qfast.conformance.cases.scaled.block_inputs import block_rows
from qfast.conformance.cases.selection import Selection
from qfast.nn import Quantizer
from qref._formats import ListedFormat, overflow_rules

from ..support.helpers import DETERMINISTIC, assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

FORMATS = [fmt for fmt in Selection().kernel_formats() if not getattr(fmt, "search", None)]
BFLOAT16_INPUTS = every_16_bit_input()[1].float()[::7]


def formula(x, fmt, rounding, overflow="standard", axis=-1, scale=None, zero_point=None):
    """What is exported, run by torch."""
    options = (overflow, 32, None, 0, None, x.dtype, axis, scale, zero_point)
    return round_for_onnx(Arguments(x, str(fmt), rounding, *options))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: str(fmt)[:60])
def test_the_formula_equals_the_kernels(fmt):
    if isinstance(fmt, qfast.Scaled):
        rows = block_rows(fmt, torch.float32, 0)[0]
        for x, axis in (
            (rows, -1),
            (rows[:, 3:].t(), 0),
            (normal(20, 40), 0),
            (0 * normal(3, 3), 1),
        ):
            assert_same_bits(
                formula(x, fmt, "nearest_even", axis=axis), qfast.quantize(x, fmt, axis=axis)
            )
        return
    x = BFLOAT16_INPUTS
    if isinstance(fmt, ListedFormat):
        random = np.random.default_rng(0)
        x = torch.cat([around(np.abs(element_points(fmt, 64, random)), x.dtype, random), x])
    else:
        x = torch.cat([brief_inputs(fmt, 0)[2], x])
    rules = [rule for rule in overflow_rules(fmt) if rule != "wrap"]
    for index, rounding in enumerate(DETERMINISTIC):
        for overflow in rules if index == 0 else {"standard", rules[index % len(rules)]}:
            expected = qfast.quantize(x, fmt, rounding, overflow=overflow)
            assert_same_bits(formula(x, fmt, rounding, overflow), expected)
    given = {"scale": torch.tensor(0.37)}
    if isinstance(fmt, qfast.Fixed) and fmt.width <= 52:
        given["zero_point"] = torch.tensor(fmt.max, dtype=torch.float64)
    assert_same_bits(formula(x, fmt, "nearest_even", **given), qfast.quantize(x, fmt, **given))


class Several(torch.nn.Module):
    def __init__(self, *casts):
        super().__init__()
        self.quantizers = torch.nn.ModuleList(Quantizer(cast, "e5m2") for cast in casts)

    def forward(self, x):
        return tuple(quantizer(x) for quantizer in self.quantizers)


def run_exported(model, example, x, dynamo):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    if dynamo:
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.onnx.export(model.eval(), (example,), dynamic_shapes=shapes, verbose=False)
        data = program.model_proto.SerializeToString()
    else:
        file = io.BytesIO()
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False}
        torch.onnx.export(model.eval(), (example,), file, **options)
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data)
    (argument,) = session.get_inputs()
    return session.run(None, {argument.name: x.numpy()})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No names were found", "ignore:Constant folding")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnxruntime_gives_the_same_bits(dynamo):
    model = Several(
        "e4m3",
        Cast("e5m2", "toward_negative"),
        "posit(9,2)",
        "nf4",
        "takum8",
        "codebook([0,-0.0,inf,-2,1])",
        "float(4,3,subnormals=flush_after)",
        Cast("int32", overflow="nan"),  # float32 does not hold its limit
        Cast("uint8", scale=0.1, zero_point=3),
        "mxfp4",
        "nvfp4",
    )
    edges = torch.cat([brief_inputs(qfast.get_format("e4m3"), 0)[2], BFLOAT16_INPUTS])
    x = torch.cat([edges[: len(edges) // 40 * 40].view(-1, 40), normal(50, 40)])
    for got, expected in zip(run_exported(model, normal(3, 40), x, dynamo), model(x), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No names were found", "ignore:Constant folding")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnxruntime_keeps_the_order_of_nvfp4s_operations(dynamo):
    model, x = Several("nvfp4"), normal(40, 16)
    x *= 7 / x.abs().max()  # with this tensor scale, (1 / a) b is not b / a
    x[0] = 7
    assert_same_bits(run_exported(model, normal(3, 16), x, dynamo)[0], model(x)[0])


class Deployed(torch.nn.Module):
    def forward(self, x):
        scale, zero_point = torch.tensor([0.1, 0.37, 2]), torch.tensor([3, 0, 15])
        return (
            qfast.quantize(x, "uint4", scale=scale, zero_point=zero_point, block=16),
            qfast.quantize(x, "nvfp4", tensor_scale=0.0007),
            qfast.quantize(x, "nvfp4_torchao", tensor_scale=torch.tensor([0.3])),
            qfast.quantize(x, "scaled(int4,16,scale=float16,rule=symmetric)"),
            qfast.quantize(x, "scaled(int4,16,scale=float16,rule=minmax)", "toward_negative"),
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No names were found", "ignore:Constant folding")
def test_onnxruntime_takes_zero_points_blocks_and_tensor_scales():
    edges = BFLOAT16_INPUTS[: len(BFLOAT16_INPUTS) // 40 * 40].view(-1, 40)
    x = torch.cat([edges, normal(50, 40), normal(1, 40) * 0, normal(2, 40).sign() * 3e38])
    results = run_exported(Deployed(), normal(3, 40), x, dynamo=False)  # the other takes a minute
    for got, expected in zip(results, Deployed()(x), strict=True):
        assert_same_bits(got, expected)


def test_a_search_is_refused():
    with pytest.raises(ValueError, match="ONNX cannot express the search for each block's scale"):
        formula(normal(4), "nvfp4_4over6", "nearest_even")


@pytest.mark.slow
def test_a_simulated_model_is_exported_with_its_rounding():
    model, x = torch.nn.Linear(4, 4, bias=False), normal(9, 4)
    with qfast.simulate(model, qfast.Policy(input="e2m1", weight="fixed(4,3)")):
        (got,) = run_exported(model, normal(3, 4), x, dynamo=True)
        assert_same_bits(got + 0, model(x) + 0)  # these sums are exact in any order


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    ("cast", "cause"),
    [(Cast("e4m3", "stochastic"), "stochastic"), (Cast("int4", overflow="wrap"), "wrap")],
)
def test_what_onnx_lacks_is_refused(cast, cause, dynamo):
    with pytest.raises(Exception, match=f"ONNX cannot express .*{cause}"):
        run_exported(Several(cast), normal(3, 4), None, dynamo)
