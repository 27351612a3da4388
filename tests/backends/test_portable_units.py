"""What the portable backend promises for matrix units, beyond the bits of small products."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qfast
from qfast._backends.portable import boxes
from qfast._backends.portable.summation import sum_all
from qfast._plan.summing import Matrices, summing_for

from ..ops.matmul.hard_products import UNITS, by_qref, hard_product
from ..support.helpers import assert_same_bits

ONE_OF_EACH = list({(type(unit), unit.is_block_scaled): unit for unit in UNITS}.values())


@pytest.mark.parametrize("unit", ONE_OF_EACH, ids=str)
def test_a_batch_in_several_parts(unit, monkeypatch):
    monkeypatch.setattr(boxes, "CPU_CHUNK", 5 * max(unit.block, 68 * ("mi100" in str(unit))))
    a, b, c = hard_product(unit, "spread", (2, 1, 2), unit.block + 1, (2, 2))
    with qfast.use_backend("portable"):
        got = qfast.matmul(a, b, unit, c=c)
    assert_same_bits(got, torch.from_numpy(by_qref(a, b, unit, c)).float())


class Temporaries(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in () if function.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.dtypes.add(tensor.dtype)
                self.largest = max(self.largest, tensor.numel())
        return result


@pytest.mark.parametrize("unit", ONE_OF_EACH, ids=str)
def test_a_device_needs_no_float64_and_is_never_read(unit):
    """Meta tensors stand in for the device. They have no values, so any read would raise."""
    a, b, which, totals = (torch.empty(n, dtype=torch.int64, device="meta") for n in (3, 3, 2, 1))
    scales = (a, b) if unit.is_block_scaled else ()
    with Temporaries() as seen:
        sum_all(summing_for(unit, False), Matrices(a, b, which, totals, (1, 1, 2, 1), 0, *scales))
    assert torch.int64 in seen.dtypes
    assert torch.float64 not in seen.dtypes


def test_no_temporary_grows_with_the_number_of_products(monkeypatch):
    monkeypatch.setattr(boxes, "CPU_CHUNK", 1 << 14)
    unit = qfast.tensor_core("b200", "nvfp4")
    a, b, _ = hard_product(unit, "near", (32,), 128, (32,))
    with qfast.use_backend("portable"), Temporaries() as seen:
        qfast.matmul(a, b, unit)
    assert 32 * 128 <= seen.largest <= 1 << 14
