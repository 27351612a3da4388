"""torch's names for the functions that multiply matrices."""

import re


def spatial(*stems: str) -> str:
    return " ".join(stem.format(f"{n}d") for stem in stems for n in (1, 2, 3))


# Sums of a weight's elements times an activation's, as in (x * w).sum(-1).
SUMS = ("sum", "mean", "nansum", "nanmean")
# They count as products only where they take a weight.
WITH_A_WEIGHT = (*SUMS, "cosine_similarity")

# Each has products inside it, or calls functions that the mode cannot see.
_OPAQUE = """bilinear _trilinear linalg_multi_dot chain_matmul cdist kron matrix_power
    linalg_matrix_power _transformer_encoder_layer_fwd cond while_loop scan associative_scan
    map_impl"""
_OTHERS = "__matmul__ __rmatmul__ outer ger inner tensordot einsum addr addr_ linalg_vecdot"
_LISTED = frozenset(f"{_OPAQUE} {_OTHERS}".split())
# Matching words in the name also catches kernels that a later torch or another library adds.
_WORDS = re.compile(
    r"(^|_|::)([a-z0-9]*(mm|mv)|q?matmul|q?linear|v?dot|q?conv([123]d)?|convolution|attention|attn"
    r"|rnn|lstm|gru)(_|$)"
)
_NOT_PRODUCTS = re.compile("weight$|pack$|backend|^_use_|^_can_use_")


def is_product(name: str) -> bool:
    """`name` is a function's, or "namespace::name" for an operator of another library."""
    return name in _LISTED or bool(_WORDS.search(name) and not _NOT_PRODUCTS.search(name))
