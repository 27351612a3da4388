"""The portable and CUDA backends against the CPU's kernels, in every layout and to the last bit.

The CUDA cases need a GPU, or the process that tests/backends/cuda/test_emulation.py starts.
"""

from typing import NamedTuple

import pytest
import torch

import qfast
import qref
from qfast._backends.choice import cuda_unavailable
from qfast._backends.portable import boxes

from ..ops.matmul import hard_products
from ..support.helpers import DTYPES, assert_same_bits, normal, reference
from .cuda import emulation, hard_inputs


class Target(NamedTuple):
    backend: str
    device: str

    def put(self, value):
        """With the same strides, and as far from an aligned address."""
        if isinstance(value, qfast.Packed):
            return value.to(self.device)
        if not isinstance(value, torch.Tensor) or self.device == "cpu":
            return value
        storage = value.untyped_storage().to(device=torch.device(self.device))
        empty = torch.empty(0, dtype=value.dtype, device=self.device)
        return empty.set_(storage, value.storage_offset(), value.shape, value.stride())

    def call(self, function, x, *arguments, **options):
        with qfast.use_backend(self.backend):
            moved = {name: self.put(value) for name, value in options.items()}
            return function(self.put(x), *arguments, **moved)

    def check(self, x, fmt, rounding="stochastic", **options):
        if "noise" not in options:
            options.setdefault("seed", 2**63 + 5)
        got = self.call(qfast.quantize, x, fmt, rounding, **options)
        expected = qfast.quantize(x, fmt, rounding, **options)
        assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
        assert_same_bits(got.cpu(), expected)


@pytest.fixture(params=["portable", "portable-on-gpu", "cuda"])
def target(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(boxes, "CPU_CHUNK", 3000)  # so that these tensors take several
        return Target("portable", "cpu")
    if request.param == "cuda" and emulation.MODULE:
        return Target("cuda", "cpu")
    if reason := cuda_unavailable():
        pytest.skip(reason)
    return Target(request.param.removesuffix("-on-gpu"), "cuda")


def raw(x):
    return x.cpu().contiguous().view(-1).view(torch.uint8)


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "unaligned": lambda x: x[:, 3:],
    "stepped": lambda x: x[::2, 1::3],
    "expanded": lambda x: x[:1].expand(5, -1),
    "permuted": lambda x: x.view(2, 7, 5, -1).permute(0, 3, 1, 2),
    "one": lambda x: x[0, 0],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_heads_and_tails_write_nothing_else(target, dtype, rounding):
    x = normal(8300, dtype=dtype)
    for length in (1, 2, 7, 8, 9, 4095, 4096, 4097, 8203):
        for start, out_start in ((0, 0), (1, 1), (3, 3), (7, 7), (0, 1), (5, 0)):
            options = {"seed": 9, "offset": 2**34 - 4000 + start}
            expected = torch.full((out_start + length + 9,), 77.0, dtype=dtype)
            got, inside = target.put(expected.clone()), slice(out_start, out_start + length)
            # A copy that ends where the input does, so that ASan sees a read past it.
            part = x[: start + length].clone()[start:]
            with qfast.use_backend(target.backend):
                qfast.quantize(target.put(part), "e2m1", rounding, out=got[inside], **options)
            qfast.quantize(part, "e2m1", rounding, out=expected[inside], **options)
            assert torch.equal(raw(got), raw(expected))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_layouts(target, view):
    noise = torch.randint(-(2**40), 2**40, (70, 104), generator=torch.Generator().manual_seed(0))
    for dtype, integers in zip(
        DTYPES, (torch.int8, torch.uint16, torch.int32, torch.int64), strict=True
    ):
        x = view(normal(70, 104, dtype=dtype))
        target.check(x, "e2m1", offset=2**63 - 50)
        target.check(
            x, "posit(6,1)", "stochastic_c", noise=view(noise.to(integers)), random_bits=20
        )
        target.check(x, "nf4", "nearest_even", dtype=torch.bfloat16)
        target.check(x, "fixed(12,9)", "to_odd", overflow="wrap", dtype=torch.float16)


BLOCKS = (
    1,
    5,
    8,
    16,
    32,
    100,
    512,
    3000,
    (2, 3),
    (16, 16),
    (128, 128),
    "axis",
    "channel",
    "tensor",
)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_blocks(target, block):
    x = normal(70, 104) * normal(70, 104, seed=1).mul(3).exp()
    views = [view(x) for name, view in VIEWS.items() if name != "one"]
    views += [x.half(), x.double(), normal(2, 17000), normal(300, 136, dtype=torch.bfloat16)]
    rules = [{}, {"scale": "e4m3", "rule": "two_level"}, {"scale": "float32", "rule": "absmax"}]
    for index, view in enumerate(views):
        for axis in (0, -1) if isinstance(block, int) or block in ("axis", "channel") else (0,):
            target.check(view, qfast.Scaled("e2m1", block, **rules[(index + axis) % 3]), axis=axis)


@pytest.mark.parametrize("fmt", ["e2m1", "mxfp4", "nvfp4", "nvfp4_4over6", "scaled(e2m1,(64,64))"])
def test_in_place(target, fmt):
    for axis in (0, 1):
        x = target.put(normal(100, 130))
        with qfast.use_backend(target.backend):
            assert qfast.quantize(x, fmt, "stochastic", seed=1, axis=axis, out=x) is x
        expected = qfast.quantize(normal(100, 130), fmt, "stochastic", seed=1, axis=axis)
        assert_same_bits(x.cpu(), expected)


@pytest.mark.parametrize("shape", [(), (1,), (45,), (9, 1), (12, 1, 45), (12, 9, 45)], ids=str)
def test_given_scales(target, shape):
    scale, zero_point = (
        normal(*shape).abs() / 9 + 0.001,
        (normal(*shape).abs() * 30).to(torch.int32),
    )
    for x in (normal(12, 9, 45), normal(45, 12, 9, dtype=torch.float64).permute(1, 2, 0)):
        target.check(x, "e4m3", scale=scale)
        target.check(x, "uint8", scale=0.01, zero_point=zero_point)
        target.check(x, "fixed(40,0)", "nearest_even", scale=scale, zero_point=2**38 + 1)


def test_a_large_table(target):
    table = qfast.Table(torch.linspace(-3, 3, 1000))
    for rounding in ("nearest_even", "stochastic_b"):
        target.check(normal(5000), table, rounding)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_has_the_same_bits(target, dtype):
    x = torch.tensor([torch.nan, -torch.nan, torch.inf, 1.0], dtype=dtype)
    for fmt, options in (("e4m3", {}), ("posit8", {}), ("nf4", {}), ("e4m3", {"scale": 2})):
        got = target.call(qfast.quantize, x, fmt, **options)
        assert torch.equal(raw(got), raw(qfast.quantize(x, fmt, **options)))


@pytest.mark.parametrize(
    "fmt",
    [
        *(
            "uint1",
            "posit(3,0)",
            "e2m3",
            "e4m3",
            "posit(13,1)",
            "float16",
            "fixed(27,20)",
            "float32",
        ),
        *("mxfp4", "nvfp4", "scaled(nf4,channel,scale=bfloat16,rule=absmax)", "scaled(e8m0,4)"),
        "scaled(uint3,channel,scale=float16,rule=minmax,search=[1,0.7])",
    ],
)
def test_packed_states_are_equal(target, fmt):
    x = normal(37, 203)
    x[3, :40] = 0
    for view, axis in ((x, -1), (x.t(), -1), (x, 0), (x[:1, :3].double(), -1), (x[:0], -1)):
        packed = target.call(qfast.pack, view, fmt, "stochastic", seed=4, axis=axis, check=False)
        expected = qfast.pack(view, fmt, "stochastic", seed=4, axis=axis, check=False)
        state = packed.state_dict()
        for name, part in expected.state_dict().items():
            if isinstance(part, torch.Tensor):
                assert torch.equal(raw(state[name]), raw(part)), name
        with qfast.use_backend(target.backend):
            got = expected.to(target.device).unpack()
        assert_same_bits(got.cpu(), expected.unpack())


def test_refusals(target):
    x = normal(5000)
    x[4321] = torch.nan
    with pytest.raises(ValueError, match="no code for NaN"):
        target.call(qfast.encode, x, "e2m1")
    codes = target.call(qfast.encode, x, "e2m1", check=False).cpu()
    assert torch.equal(codes, qfast.encode(x, "e2m1", check=False))
    codes[1234] = 16
    with pytest.raises(ValueError, match="16 is not a code"):
        target.call(qfast.decode, codes, "e2m1")
    values = target.call(qfast.decode, codes.long(), "e2m1", check=False).cpu()
    assert values.isnan().nonzero().tolist() == [[1234]]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse(target, layout):
    x = normal(20, 30).relu()
    with qfast.use_backend(target.backend):
        sparse = x.to(target.device).to_sparse(layout=layout)
        got = qfast.quantize(sparse, "e2m1", "stochastic", seed=2, offset=3)
    assert_same_bits(
        got.to_dense().cpu(), qfast.quantize(x, "e2m1", "stochastic", seed=2, offset=3)
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_key_comes_from_the_devices_generator(target, requires_grad):
    x = normal(999).requires_grad_(requires_grad)
    torch.manual_seed(3)
    key = int(torch.randint(-(2**63), 2**63 - 1, (), device=target.device)) % 2**64
    torch.manual_seed(3)
    got = target.call(qfast.quantize, x, "e2m1", "stochastic")
    assert_same_bits(got.cpu(), qfast.quantize(x, "e2m1", "stochastic", seed=key))


@pytest.mark.parametrize(
    "how",
    [
        qfast.Accumulator("float16", "stochastic", chunk=4),
        qfast.Accumulator("float32", "stochastic", product="bfloat16"),
        qfast.Accumulator("posit16", exact=True),
        qfast.tensor_core("a100", "bfloat16", promote=8),
    ],
    ids=["chunks", "precise", "exact", "tensor core"],
)
def test_matmul(target, how):
    a, b = normal(2, 1, 7, 11, dtype=torch.bfloat16), normal(3, 19, 11, dtype=torch.bfloat16).mT
    options = {"c": normal(19), "seed": 3, "dtype": torch.float32}
    got = target.call(qfast.matmul, a, b=b, accumulator=how, **options)
    assert_same_bits(got.cpu(), qfast.matmul(a, b, how, **options))


only_cuda = pytest.mark.parametrize("target", ["cuda"], indirect=True)
lean_dtypes = pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
lean_modes = pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])


def check_lean(target, x, fmt, rounding, **options):
    """NaN's bits count too."""
    options = {"seed": 7, "offset": 2**34 - 4000} | options
    with emulation.launching("Lean"):
        got = target.call(qfast.quantize, x, fmt, rounding, **options)
    assert torch.equal(raw(got), raw(qfast.quantize(x, fmt, rounding, **options))), (fmt, options)


@only_cuda
@lean_dtypes
@lean_modes
def test_lean_kernels_on_every_pattern(target, dtype, rounding):
    x = hard_inputs.patterns(dtype)
    # bfloat16's own arithmetic serves 5 mantissa bits, and not 6.
    formats = ["e4m3", "e5m2", "e2m1", "int4", "uint4", qfast.Float(4, 5), qfast.Float(4, 6)]
    for fmt in (*formats, qfast.Float(4, 3, specials="fnuz")):
        check_lean(target, x, fmt, rounding)
    check_lean(target, x, "e4m3", rounding, overflow="nan", random_bits=2)


@only_cuda
def test_lean_kernels_on_the_edge_of_a_draw(target):
    x = hard_inputs.on_the_edge_of_their_draws(8192, seed=7)
    for fmt, step in (("int8", 1), ("e4m3", -(2**-9))):
        check_lean(target, x * step, fmt, "stochastic", offset=0)


@only_cuda
@lean_dtypes
@lean_modes
def test_lean_kernels_with_blocks(target, dtype, rounding):
    x = hard_inputs.mixed_patterns(dtype)
    by_absmax = qfast.Scaled("e4m3", 128, scale="float32", rule="absmax")
    for fmt in ("mxfp8_e4m3", "mxfp4", "mxint8", qfast.Scaled("e5m2", 64, rule="ceil"), by_absmax):
        check_lean(target, x, fmt, rounding)
    for rule in ("two_level", "two_level_torchao"):
        fmt = qfast.Scaled("e2m1", 16, scale="e4m3", rule=rule)
        # The tensor's scale leaves room for only its largest blocks.
        for part in (x[:4096], x[28672:36864], x[-8192:]):
            check_lean(target, part, fmt, rounding)


@only_cuda
@lean_dtypes
@lean_modes
def test_lean_kernels_with_blocks_under_minmax_and_in_a_search(target, dtype, rounding):
    mixed = hard_inputs.mixed_patterns(dtype).view(-1, 128)
    x = mixed[:: len(mixed) // 128].flatten()
    x = torch.cat([x, mixed[-12:].flatten(), normal(1024, dtype=dtype)])
    for fmt in (
        "scaled(uint4,32,scale=float16,rule=minmax)",
        "scaled(int8,128,scale=float32,rule=minmax)",
        "scaled(int4,64,scale=bfloat16,rule=symmetric)",
        "scaled(e2m1,32,search=[2,1,0.5])",
    ):
        check_lean(target, x, fmt, rounding)
    # These have one sign in a block.
    one_sided = hard_inputs.patterns(dtype).view(-1, 16)[::8].contiguous()
    check_lean(target, one_sided, "scaled(int4,16,scale=e5m2,rule=minmax)", rounding)
    for part in (x[:1024], x[-1024:], x[-4096:]):
        check_lean(target, part, "nvfp4_4over6", rounding)
    for fmt in ("nvfp4", "nvfp4_4over6"):
        check_lean(target, x[-1024:], fmt, rounding, tensor_scale=0.0012)


SURVEYED = (
    ("uint4", {"scale": "float16", "rule": "minmax"}),
    ("int3", {"scale": "float32", "rule": "minmax", "search": (1, 0.8, 0.5)}),
    ("e2m1", {"scale": "e4m3", "rule": "two_level_headroom", "search": (1, 1.5)}),
    ("nf4", {"scale": "hif8", "rule": "symmetric", "search": (1.3, 0.6, 0.9)}),
    ("e2m1", {"search": (1, 1.5, 0.5)}),
    ("posit(5,0)", {"scale": "e4m3", "rule": "two_level_torchao", "search": (0.5, 1)}),
    ("table([-1,0.5,2])", {"scale": "bfloat16", "rule": "absmax", "search": (1, 0.7, 0.4)}),
)


@only_cuda
@pytest.mark.parametrize(("element", "options"), SURVEYED, ids=str)
def test_minmax_and_searches_equal_qref(target, element, options):
    fmt = qfast.Scaled(element, 16, **options)
    x = normal(5, 32) * normal(5, 1, seed=1).exp()
    x[1, :16], x[1, 16:], x[2] = -0.0, x[1, 16:].abs(), -x[2].abs()
    x[3, 5], x[3, 20] = -torch.nan, -torch.inf
    cases = (
        (x, "nearest_even", {}),
        (x.double()[:, :21], "toward_positive", {"dtype": torch.float16}),
        (x.bfloat16().t(), "stochastic", {"seed": 3, "axis": 0}),
        (x, "to_odd", {"axis": 0} | ({"tensor_scale": 0.01} if "two" in fmt.rule else {})),
    )
    for view, rounding, more in cases:
        got = target.call(qfast.quantize, view, fmt, rounding, **more)
        assert_same_bits(got.cpu(), reference(view, fmt, rounding, **more))
    packed = target.call(qfast.pack, x, fmt).to("cpu")
    assert_same_bits(packed.unpack(), reference(x, fmt))
    expected = qref.pack(x.numpy(), fmt)
    assert packed.scales.tolist() == expected.scales.tolist()
    if fmt.rule == "minmax":
        assert packed.zero_points.tolist() == expected.zero_points.tolist()


@only_cuda
@pytest.mark.parametrize("block", [1, 5, 100, (2, 3), (128, 128), "axis", "channel"], ids=str)
def test_blocks_under_minmax_and_in_a_search(target, block):
    x = normal(14, 40) * normal(14, 40, seed=1).exp()
    cases = [(view(x), axis) for name, view in VIEWS.items() if name != "one" for axis in (0, -1)]
    if not isinstance(block, int) and block != (2, 3):
        # Blocks for a whole thread block, and blocks that several share.
        cases += [(normal(2, 17000), 0), (normal(2, 17000).half(), -1), (normal(40, 130), 0)]
        cases += [(normal(300, 9).double(), 0), (normal(300, 9), -1)]
    for index, (view, axis) in enumerate(cases):
        for element, options in (SURVEYED[index % 2], SURVEYED[2 + index % 5]):
            target.check(view, qfast.Scaled(element, block, **options), axis=axis)


@pytest.mark.parametrize(("axis", "block"), [(-1, 16), (-1, 20), (0, 4)])
def test_given_scales_for_blocks(target, axis, block):
    x, grid = normal(6, 48), [6, 48]
    grid[axis] = -(-grid[axis] // block)
    options = {"scale": normal(*grid).exp() / 4, "block": block, "axis": axis}
    target.check(x, "e2m1", "nearest_even", **options)
    target.check(x, "uint4", zero_point=(normal(*grid, seed=1).abs() * 4).int(), **options)


@only_cuda
@lean_dtypes
def test_the_tensors_amax_is_found_anywhere(target, dtype):
    by_tensor = qfast.Scaled("e4m3", "tensor", scale="float32", rule="absmax")
    for index, at in enumerate((0, 5, 4099, 16383, 16384, 20014)):
        x = normal(20016, dtype=dtype)
        x[at] = -100
        check_lean(target, x, by_tensor, "nearest_even")
        x[at ^ 1] = (torch.nan, torch.inf)[index % 2]
        for fmt in ("nvfp4", by_tensor):
            with emulation.launching("RunAmax"):
                target.check(x, fmt, "nearest_even")


@only_cuda
@lean_dtypes
@lean_modes
def test_lean_kernels_divide_exactly(target, dtype, rounding):
    scale, fine = hard_inputs.scales(512), qfast.Float(6, 21)
    values = normal(512, 8) * normal(512, 8, seed=1).mul(4).exp()
    for fmt, one_bit_more in (("e4m3", qfast.Float(5, 4)), (fine, qfast.Float(6, 22))):
        # Half of these quotients are ties, or would be but for their last bit.
        x = hard_inputs.nudged(qfast.quantize(values, one_bit_more) * scale).to(dtype)
        check_lean(target, x, fmt, rounding, scale=scale.repeat(3, 1))
    for number in (0.3, 3e-39, 1e36):
        check_lean(target, hard_inputs.patterns(dtype), "e5m2", rounding, scale=number)


@only_cuda
@pytest.mark.parametrize(
    "how",
    [
        qfast.tensor_core("h100", "float16"),
        qfast.tensor_core("h100", "float16", "float16"),
        qfast.tensor_core("h100", "e5m2", promote=64),
        qfast.tensor_core("a100", "bfloat16"),
        qfast.TensorCore("float32", 5, 40, rounding="toward_negative", promote=12),
    ],
    ids=["h100", "to float16", "fp8", "a100", "odd"],
)
def test_tiles_of_a_tensor_cores_blocks(target, how):
    def operand(*shape, seed):
        x = normal(*shape, seed=seed) * normal(*shape, seed=seed + 1).mul(2).exp()
        x[..., 0, :], x[..., 1, ::2] = -0.0, 0
        x[..., 2, :] *= how.inputs[0].smallest_normal
        x[..., 3, :] *= how.inputs[0].max / 64
        x[..., 4, 40], x[..., 5, 7] = torch.inf, torch.nan
        return qfast.quantize(x, how.inputs[0])

    a, b = operand(2, 1, 35, 77, seed=0), operand(2, 41, 77, seed=2).mT
    for options in ({}, {"c": qfast.quantize(normal(35, 41), how.output)}):
        with emulation.launching("CoreProduct"):
            got = target.call(qfast.matmul, a, b=b, accumulator=how, **options)
        assert_same_bits(got.cpu(), qfast.matmul(a, b, how, **options))


@only_cuda
def test_matrix_units(target):
    for how, kind in hard_products.each_unit_twice():
        a, b, c = hard_products.hard_product(how, kind, (2, 8), how.block + 3, (9,))
        got = target.call(qfast.matmul, a, b=b, accumulator=how, c=c)
        assert_same_bits(got.cpu(), qfast.matmul(a, b, how, c=c))


@pytest.mark.parametrize("view", VIEWS)
def test_arithmetic_in_every_layout(target, view):
    for index, dtype in enumerate(DTYPES):
        x = VIEWS[view](normal(70, 9, dtype=dtype))
        row = normal(*x.shape[-1:], dtype=DTYPES[index - 1], seed=1)
        noise = (x.float() * 40).to((torch.int8, torch.int16, torch.int32, torch.int64)[index])
        for fmt, options in (("posit8", {"seed": 3, "offset": 5}), ("nf4", {"noise": noise})):
            options["dtype"] = DTYPES[index - 2]
            got = target.call(qfast.fma, x, target.put(row), 0.1, fmt, "stochastic", **options)
            expected = qfast.fma(x, row, 0.1, fmt, "stochastic", **options)
            assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
            assert_same_bits(got.cpu(), expected)


def test_arithmetic_refuses_a_result_past_its_limit(target):
    with pytest.raises(ValueError, match=r"below 2\^88"):
        target.call(qfast.exp, torch.tensor([1.0, 62.0]), "int8", overflow="wrap")
