"""What matters on a GPU, as far as it shows without one.

The meta device stands in: it has no values to read back, and a copy to it is an operator.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import backends, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qfast
from qfast import Cast, Policy, observe, simulate
from qfast._training.simulate.products import precision
from qfast.nn import Quantizer
from qfast.optim import QuantizedOptimizer

from ....support.helpers import assert_same_bits, normal
from .test_passes import passes


class Operators(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen += self.look(func.__name__.partition(".")[0], tree_leaves(args), result)
        return result


def copies_from_the_host(name, inputs, result):
    from_host = any(torch.is_tensor(x) and x.is_cpu for x in inputs)
    return [name] if name in ("_to_copy", "copy_") and from_host and result.is_meta else []


@pytest.mark.parametrize(
    "policy",
    [
        Policy("nvfp4", "nvfp4", grad_output=Cast("nvfp4", "stochastic"), hadamard=64),
        Policy(Cast("int8", scale=0.5), Cast("int8", scale=np.full((8, 1), 0.25))),
        Policy(*[Cast("e4m3", scale=0.5)] * 4, accumulator=qfast.tensor_core("h100")),
    ],
)
def test_a_step_copies_nothing_from_the_host_and_reads_nothing_back(policy):
    learned = Quantizer(Cast("int4", scale=nn.Parameter(torch.tensor(0.5))), clip_gradient=True)
    model = nn.Sequential(nn.Linear(8, 8), learned).to("meta")
    optimizer = QuantizedOptimizer(
        torch.optim.SGD(model[0].parameters(), 1), "e4m3", master="bfloat16"
    )
    with simulate(model, policy), observe(model, ["mxfp4", "posit8"]) as stats:
        for _ in range(2):  # the first may copy what it then keeps
            with Operators(copies_from_the_host) as copies:
                y = model(torch.empty(4, 8, device="meta"))
                y.backward(y)
                optimizer.step()
        assert copies.seen == []
        with pytest.raises(NotImplementedError, match="meta"):
            stats.records()
    with Operators(copies_from_the_host) as copies:
        torch.ones(2).to("meta")
    assert copies.seen == ["_to_copy"]


def settings():
    newer = [setting.fp32_precision for setting in precision._SETTINGS.values()]
    return *newer, torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32


FULL = (*["ieee"] * 5, "highest", False)


@pytest.fixture
def reduced():
    """On a processor that multiplies bfloat16, this changes torch's float32 products."""
    conv, matmul = backends.mkldnn.conv, backends.mkldnn.matmul
    before = [setting.fp32_precision for setting in (conv, matmul, backends.cuda.matmul)]
    torch.set_float32_matmul_precision("medium")
    conv.fp32_precision = "bf16"
    yield
    torch.set_float32_matmul_precision("highest")
    conv.fp32_precision, matmul.fp32_precision, backends.cuda.matmul.fp32_precision = before


def settings_of_products(name, inputs, result):
    return [settings()] if name.startswith(("mm", "addmm", "convolution")) else []


@pytest.mark.usefixtures("reduced")
@pytest.mark.parametrize("policy", [Policy("nvfp4", "nvfp4", hadamard=16), Policy(output="e4m3")])
def test_no_simulated_product_has_reduced_precision(policy):
    model, before = nn.Sequential(nn.Conv1d(16, 16, 1), nn.Linear(16, 16)), settings()
    with simulate(model, policy), Operators(settings_of_products) as products:
        passes(model, normal(2, 16, 16))
    assert len(products.seen) >= 6
    assert set(products.seen) == {FULL}
    with observe(model), Operators(settings_of_products) as products:
        passes(model, normal(2, 16, 16))
    assert set(products.seen) == {before} == {settings()}


@pytest.mark.usefixtures("reduced")
def test_the_settings_are_restored_after_threads_and_errors():
    layer, before = nn.Linear(64, 64), settings()

    class Products(TorchFunctionMode):
        """Not a dispatch mode: in torch 2.10, threads that enter those turn the compiler off."""

        def __init__(self):
            self.seen = []

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.seen += [settings()] if func is nn.functional.linear else []
            return func(*args, **(kwargs or {}))

    def run(size):
        with Products() as products:
            try:
                layer(normal(64, size))
            except RuntimeError:
                return {FULL}
        return set(products.seen)

    with simulate(layer, Policy("nvfp4")), ThreadPoolExecutor(4) as threads:
        assert all(seen == {FULL} for seen in threads.map(run, [64, 64, 3] * 20))
    assert settings() == before


def test_cudnn_would_use_tf32_by_default():
    assert precision._allows_less("cuda", "conv")
    assert not precision._allows_less("cuda", "matmul")


@pytest.mark.usefixtures("reduced")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_compiled_product_is_then_made_in_float64():
    torch.compiler.reset()
    layer, x = nn.Linear(64, 64, bias=False), normal(64, 64)
    with simulate(layer, Policy("nvfp4", "nvfp4")):
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    a, b = (qfast.quantize(t, "nvfp4").double() for t in (x, layer.weight))
    assert_same_bits(y, nn.functional.linear(a, b).float())
