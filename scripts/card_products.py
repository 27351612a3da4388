"""Holds this GPU's own matrix products against qfast's models. scripts/gpu-check runs it.

Each `mma.sync` instruction is checked against the card's preset, and a mismatch gives status 1.
Then it is identified blind, and so are cuBLAS's products. cuBLAS may split a sum as it likes, so
finding no model for those is no failure.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import qfast
from qfast.conformance import check_matmul, identify

Subject = Callable[[Tensor, Tensor, Tensor], Tensor]
Capability = tuple[int, int]

GPUS = {(8, 0): "a100", (8, 6): "a2", (8, 9): "ada", (9, 0): "h100", (10, 0): "b200"}


class Instruction(NamedTuple):
    inputs: str
    output: str
    dtype: torch.dtype
    suffix: str
    since: Capability = (8, 0)

    def __str__(self) -> str:
        return f"mma.sync {self.inputs} to {self.output}"


INSTRUCTIONS = (
    Instruction("float16", "float32", torch.float16, "k16.row.col.f32.f16.f16.f32"),
    Instruction("float16", "float16", torch.float16, "k16.row.col.f16.f16.f16.f16"),
    Instruction("bfloat16", "float32", torch.bfloat16, "k16.row.col.f32.bf16.bf16.f32"),
    Instruction("tf32", "float32", torch.float32, "k8.row.col.f32.tf32.tf32.f32"),
    Instruction("e4m3", "float32", torch.float8_e4m3fn, "k32.row.col.f32.e4m3.e4m3.f32", (8, 9)),
    Instruction("e5m2", "float32", torch.float8_e5m2, "k32.row.col.f32.e5m2.e5m2.f32", (8, 9)),
)


def compiled(instruction: Instruction, capability: Capability, folder: str) -> Callable[..., None]:
    """Gives `launch(a, b transposed, c)`, which takes whole tiles and overwrites c."""
    path = Path(folder, f"{instruction.inputs}_{instruction.output}.so")
    flags = ["-shared", "-Xcompiler=-fPIC", "-arch=sm_{}{}".format(*capability)]
    flags += [f'-DINSTRUCTION="mma.sync.aligned.m16n8{instruction.suffix}"']
    flags += [f"-DHALF_SUMS={int(instruction.output == 'float16')}"]
    subprocess.run(["nvcc", *flags, Path(__file__).with_suffix(".cu"), "-o", path], check=True)
    product = ctypes.CDLL(str(path)).product
    product.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int] * 3

    def launch(a: Tensor, b: Tensor, c: Tensor) -> None:
        words = a.shape[1] * a.itemsize // 4
        if status := product(a.data_ptr(), b.data_ptr(), c.data_ptr(), *c.shape, words):
            raise RuntimeError(f"CUDA error {status}")

    return launch


def in_tiles(a: Tensor, b: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """a and the transpose of b, filled with zeros to multiples of 16 rows and 32 bytes."""
    more = -a.shape[1] % (32 // dtype.itemsize)
    return [pad(x, (0, more, 0, -len(x) % 16)).contiguous().to(dtype) for x in (a, b.T)]


def by_instruction(
    launch: Callable[..., None], dtype: torch.dtype, a: Tensor, b: Tensor, c: Tensor
) -> Tensor:
    rows, columns = c.shape
    d = pad(c, (0, -columns % 16, 0, -rows % 16)).contiguous()
    launch(*in_tiles(a, b, dtype), d)
    return d[:rows, :columns]


def library_products() -> Iterator[tuple[str, str, Subject]]:
    def sixteen_bit(dtype: torch.dtype, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return torch.mm(a.to(dtype), b.to(dtype), out_dtype=torch.float32) + c

    def eight_bit(fast: bool, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        (x, y), one = in_tiles(a, b, torch.float8_e4m3fn), c.new_ones(())
        d = torch._scaled_mm(x, y.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)
        return d[: c.shape[0], : c.shape[1]] + c

    for name in ("float16", "bfloat16"):
        yield f"torch.mm {name}", name, partial(sixteen_bit, getattr(torch, name))
    for fast in (False, True):
        yield f"torch._scaled_mm e4m3, use_fast_accum={fast}", "e4m3", partial(eight_bit, fast)


def preset(instruction: Instruction, capability: Capability) -> Any:
    emulated = instruction.dtype.itemsize == 1 and capability >= (9, 0)
    options = {"instruction": "mma.sync"} if emulated else {}
    return qfast.tensor_core(GPUS[capability], instruction.inputs, instruction.output, **options)


def show_model(name: object, subject: Subject, inputs: str, device: str) -> None:
    try:
        found = identify(subject, inputs, device=device)
    except ValueError as error:  # this card or this torch lacks the product
        print(f"{name}: not identified: {error}")
    else:
        print(f"{name}: {'no model found' if found is None else f'identified as {found}'}")


def judge(subjects: dict[Instruction, Subject], capability: Capability, device: str) -> bool:
    """Whether no instruction differs from its preset."""
    failed = False
    for instruction in INSTRUCTIONS:
        if instruction not in subjects or capability not in GPUS:
            reason = "no preset is for" if instruction in subjects else "it is not on"
            print(f"{instruction}: skipped: {reason} this card")
            continue
        verdict = check_matmul(
            subjects[instruction], preset(instruction, capability), device=device
        )
        print(f"{instruction}: {verdict}")
        failed |= not verdict
    for instruction, subject in subjects.items():
        show_model(instruction, subject, instruction.inputs, device)
    return not failed


def main() -> int:
    capability = torch.cuda.get_device_capability()
    present = [each for each in INSTRUCTIONS if each.since <= capability]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        launches = pool.map(partial(compiled, capability=capability, folder=folder), present)
        subjects: dict[Instruction, Subject] = {
            each: partial(by_instruction, launch, each.dtype)
            for each, launch in zip(present, launches, strict=True)
        }
    passed = judge(subjects, capability, "cuda")
    for name, inputs, subject in library_products():
        show_model(name, subject, inputs, "cuda")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
