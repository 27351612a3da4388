from collections.abc import Sequence

def builds() -> list[tuple[str, bool]]: ...
def borrow_threads(address: int, /) -> None: ...
def words_at(build: str, key: int, indices: int, count: int, words: int, /) -> None: ...

class Noise:
    @staticmethod
    def seeded(key: int, offset: int, /) -> Noise: ...
    @staticmethod
    def given(data: int, itemsize: int, is_signed: bool, /) -> Noise: ...

class Kernel:
    def __init__(self, build: str, plan: bytes, /) -> None: ...
    def contiguous(
        self, src: int, dst: int, count: int, key: int, offset: int, fresh: bool, /
    ) -> None: ...
    def strided(
        self,
        shape: Sequence[int],
        src: int,
        src_strides: Sequence[int],
        dst: int,
        dst_strides: Sequence[int],
        noise: Noise,
        noise_strides: Sequence[int],
        fresh: bool,
        /,
    ) -> None: ...
