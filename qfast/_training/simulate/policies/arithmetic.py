"""torch's names for arithmetic that is not a product, and for functions that compute nothing."""

from typing import Any

ARITHMETIC = ("elementwise", "reduction")

_OPERATORS = "add sub mul div truediv floordiv mod pow"
_ELEMENTWISE = """abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan
    arctan2 arctanh asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip copysign cos
    cosh deg2rad digamma div divide erf erfc erfinv exp exp2 expm1 fix float_power floor
    floor_divide fmax fmin fmod frac hypot i0 ldexp lerp lgamma log log10 log1p log2 logaddexp
    logaddexp2 logit maximum minimum mul multiply nan_to_num neg negative pow rad2deg reciprocal
    remainder round rsqrt rsub sgn sign sin sinc sinh sqrt square sub subtract tan true_divide trunc
    xlogy"""
_REDUCTIONS = """amax amin cumprod cumsum cumprod_ cumsum_ dist linalg_matrix_norm linalg_norm
    linalg_vector_norm logcumsumexp logsumexp max mean min nanmean nansum norm prod
    special_logsumexp std std_mean sum trace var var_mean"""

KINDS = dict.fromkeys(_REDUCTIONS.split(), "reduction") | {
    form.format(name): "elementwise"
    for names, forms in (
        (_ELEMENTWISE, ("{}", "{}_", "special_{}")),
        (_OPERATORS, ("__{}__", "__r{}__", "__i{}__")),
    )
    for name in names.split()
    for form in forms
}
AUGMENTED = frozenset(f"__i{name}__" for name in _OPERATORS.split())

# Each copies, picks or rearranges elements, or leaves them unset. These are both Python's names and
# aten's, which have no underscores at their ends here.
_MOVE_NAMES = """alias as_strided as_strided_scatter as_tensor bfloat16 block_diag broadcast_tensors
    broadcast_to cat chunk clone concat concatenate contiguous copy cpu cuda deepcopy detach diag
    diag_embed diagonal diagonal_backward diagonal_scatter double embedding empty empty_like
    empty_permuted empty_strided expand expand_as flatten flip float foreach_copy gather get getitem
    half hstack im2col index index_copy index_put index_put_impl index_select local_scalar_dense
    masked_scatter masked_select movedim narrow new_empty new_empty_strided pad permute pin_memory
    put record_stream repeat repeat_interleave requires_grad reshape reshape_as resize resize_as
    resolve_conj resolve_neg roll rot90 scatter select select_backward select_scatter set setitem
    slice slice_backward slice_scatter sort split split_with_sizes squeeze stack swapaxes t take
    take_along_dim tensor_split tile to to_copy to_dense topk transpose tril triu type type_as
    unbind unflatten unfold unsafe_index unsafe_split unsafe_view unsqueeze view view_as vstack
    where"""
# Each writes numbers that it is given.
_FILLS = """constant_pad_nd eye fill full full_like index_fill masked_fill new_full new_ones
    new_zeros ones ones_like scalar_tensor zero zeros zeros_like"""
_MOVES, FILLS = frozenset(_MOVE_NAMES.split()), frozenset(_FILLS.split())


def only_moves(stem: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """`stem` is a function's name without the underscores at its ends."""
    if stem in ("index_put", "index_put_impl", "put"):
        return not (args[3] if len(args) > 3 else kwargs.get("accumulate"))
    if stem == "to_dense" and args[0].is_sparse:
        return args[0].is_coalesced()  # or it adds the entries that share an index
    return stem in _MOVES and "reduce" not in kwargs
