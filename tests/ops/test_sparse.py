import pytest
import torch

import qfast

from ..support.helpers import DTYPES, assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

SPARSIFIERS = {
    "coo": lambda x: x.to_sparse(),
    "hybrid coo": lambda x: x.to_sparse(1),
    "batched csr": lambda x: x.to_sparse_csr(),
    "hybrid csr": lambda x: x.to_sparse_csr(dense_dim=1),
}


def dense(dtype=torch.float32):
    return normal(3, 6, 5, dtype=dtype).masked_fill(normal(6, 5, seed=1) < 0, 0)


@pytest.mark.parametrize("layout", SPARSIFIERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float64},
        {"rounding": "stochastic", "seed": 9, "offset": 2**63 - 5, "random_bits": 5},
        {"rounding": "stochastic_c", "noise": torch.arange(90).view(3, 6, 5), "random_bits": 3},
    ],
)
def test_sparse_equals_dense(layout, dtype, options):
    x = SPARSIFIERS[layout](dense(dtype))
    got = qfast.quantize(x, "fixed(5,1)", **options)
    assert (got.layout, got._nnz()) == (x.layout, x._nnz())
    assert_same_bits(got.to_dense(), qfast.quantize(dense(dtype), "fixed(5,1)", **options))
    assert_same_bits(x.to_dense(), dense(dtype))


def test_duplicates_are_summed_before_they_are_rounded():
    x = torch.sparse_coo_tensor([[1, 1]], [0.4, 0.4], (3,), check_invariants=True)
    assert qfast.quantize(x, "int8").to_dense().tolist() == [0, 1, 0]


@pytest.mark.parametrize("layout", SPARSIFIERS)
def test_in_place_and_empty(layout):
    x = SPARSIFIERS[layout](dense())
    assert qfast.quantize(x, "int4", out=x) is x
    assert_same_bits(x.to_dense(), qfast.quantize(dense(), "int4"))
    empty = SPARSIFIERS[layout](torch.zeros(3, 6, 5))
    assert qfast.quantize(empty, "int4", "stochastic")._nnz() == 0


def test_a_sparse_gradient_can_be_rounded():
    embedding = torch.nn.Embedding(10, 4, sparse=True)
    (embedding(torch.tensor([1, 1, 7])) * 0.3).sum().backward()
    rounded = qfast.quantize(embedding.weight.grad, "e2m1")
    assert rounded.to_dense()[:, 0].tolist() == [0, 0.5, 0, 0, 0, 0, 0, 0.5, 0, 0]


@pytest.mark.parametrize("layout", ["coo", "batched csr"])
def test_the_gradient_is_straight_through(layout):
    x = SPARSIFIERS[layout](dense()).requires_grad_()
    gradient = SPARSIFIERS[layout](3 * dense())
    qfast.quantize(x, "int4").backward(gradient)
    assert_same_bits(x.grad.to_dense(), 3 * dense())


def test_refusals():
    with pytest.raises(ValueError, match="has no zero"):
        qfast.quantize(dense().to_sparse(), "e8m0")
    with pytest.raises(TypeError, match="sparse_csc"):
        qfast.quantize(dense()[0].to_sparse_csc(), "e4m3")
