from collections.abc import Sequence

from ._backends.compiled import Computation, Operands

def builds() -> list[tuple[str, bool]]: ...
def borrow_threads(address: int, /) -> None: ...
def words_at(build: str, key: int, indices: int, count: int, words: int, /) -> None: ...
def pack_bits(codes: int, itemsize: int, bits: int, count: int, stream: int, /) -> None: ...
def unpack_bits(stream: int, itemsize: int, bits: int, count: int, codes: int, /) -> None: ...
def rotate(src: int, dst: int, blocks: int, size: int, step: int, matrix: int, /) -> bool: ...
def advise_huge_pages(data: int, nbytes: int, /) -> None: ...

class Walk:
    def run(
        self, src: int, dst: int, key: int, offset: int, scale: int, zero_point: int, fresh: bool, /
    ) -> None: ...

class Kernel:
    def __init__(self, build: str, plan: bytes, /) -> None: ...
    def contiguous(
        self,
        count: int,
        src: int,
        dst: int,
        key: int,
        offset: int,
        scale: int,
        zero_point: int,
        fresh: bool,
        /,
    ) -> None: ...
    def strided(self, operands: Operands, fresh: bool, /) -> bool: ...
    def pack_blocks(
        self,
        count: int,
        length: int,
        src: int,
        scale_codes: int,
        data: int,
        scales: int,
        tensor_scale: int,
        /,
    ) -> bool: ...
    def compute(self, computation: Computation, narrow: Kernel | None, /) -> bool: ...
    def walk(self, dims: list[tuple[int, ...]], blocks: int, /) -> Walk: ...

# Addresses of the arrays of `Matrices`; the batch, rows, length and columns. It works out `count`
# parts of the result, from `start` on: a unit's panels, or an accumulator's elements.
def matmul(
    build: str,
    plan: bytes,
    addresses: Sequence[int],
    sizes: Sequence[int],
    key: int,
    start: int,
    count: int,
    /,
) -> None: ...
def panel_count(rows: int, columns: int, /) -> int: ...
def has_vdpbf16ps() -> bool: ...
def vdpbf16ps(a: int, b: int, sums: int, count: int, /) -> None: ...
