from collections.abc import Sequence

from ._backends.compiled import Operands

def unusable_reason() -> str: ...
def pack_bits(
    codes: int, itemsize: int, bits: int, count: int, data: int, stream: int, /
) -> None: ...
def unpack_bits(
    data: int, itemsize: int, bits: int, count: int, codes: int, stream: int, /
) -> None: ...

class Kernel:
    def __init__(self, plan: bytes, /) -> None: ...
    def table_bytes(self) -> int: ...
    def write_table(self, address: int, stream: int, /) -> None: ...
    def scratch_bytes(self, operands: Operands, /) -> int: ...
    # The buffers are the key, the table, scratch memory and the flag that a refusal clears.
    def launch(self, operands: Operands, buffers: Sequence[int], stream: int, /) -> None: ...

def matmul(
    plan: bytes,
    addresses: Sequence[int],
    sizes: Sequence[int],
    seed: int,
    key: int,
    tables: int,
    stream: int,
    /,
) -> None: ...
