"""Stands in for the compiled module, and sends each call to runner.cpp."""

import ctypes
import math
import struct
import subprocess
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from qfast._backends import cpu, prepare
from qfast._backends.memory import View, _bounds
from qfast._plan.geometry import grid_shape
from qfast._plan.scaling import Rule

_ITEMSIZES = (2, 2, 4, 8)
_WORD, _SCALE_BLOCK_AT = struct.Struct("=q"), 8 * 17  # in a `Summing`


def _words(*numbers):
    return struct.pack(f"={len(numbers)}Q", *(number % 2**64 for number in numbers))


def _span(view):
    """The first address and the size of the memory under a view."""
    if not view.itemsize or 0 in view.shape:
        return view.address, 0
    low, high = _bounds(view)
    return low, high - low


def _memory(view):
    low, size = _span(view)
    return _words(view.address - low, size) + (ctypes.string_at(low, size) if size else b"")


class _Kernel:
    def __init__(self, process, plan):
        self.process, self.plan = process, plan.packed()
        self.kept_arrays = 2 + (plan.scaling.rule == Rule.minmax)
        source, output, staged, source_codes, output_codes = struct.unpack_from("=5Q", self.plan)
        self.src_bytes = source_codes or _ITEMSIZES[source]
        self.dst_bytes = output_codes or _ITEMSIZES[output]
        self.scale_bytes = _ITEMSIZES[staged]

    def contiguous(self, count, *operands):
        dims = [(count, self.src_bytes, self.dst_bytes, 1, 0, count)]
        self.walk(dims, 0).run(*operands)

    def walk(self, dims, blocks):
        def run(src, dst, key, offset, scale, zero_point, fresh):
            scales = (scale, zero_point, blocks, 0)
            self.strided((dims, src, dst, (0, 0, 0, key, offset), scales), fresh)

        return SimpleNamespace(run=run)

    def pack_blocks(self, x, length, scale_codes, parts):
        spans = [(x.data_ptr(), x.nbytes), (scale_codes.ctypes.data, scale_codes.nbytes)]
        spans = [*spans, *((part.data_ptr(), part.nbytes) for part in parts), (0, 0)][:5]
        memory = (_memory(View(address, [size], [1], 1)) for address, size in spans)
        header = [b"#", _words(0, len(self.plan)), self.plan, _words(x.numel(), length)]
        return self.ask(b"".join([*header, *memory]), spans[2:])

    def compute(self, computation, narrow):
        how, inputs, addresses, dst, noise = computation
        message = [b"+"]
        for plan in (self.plan, narrow.plan if narrow else b""):
            message += [_words(0, len(plan)), plan]
        message += [how, _words(len(inputs))]
        for (dtype, dims), address in zip(inputs, addresses, strict=True):
            shape, strides, _, noise_strides, *_ = list(zip(*dims, strict=True)) or [()] * 6
            message.append(_words(dtype, len(dims), *(word for dim in dims for word in dim)))
            message.append(_memory(View(address, shape, strides, _ITEMSIZES[dtype])))
        out = View(dst, [math.prod(shape)], [self.dst_bytes], self.dst_bytes)
        message += [_memory(out), _memory(View(noise[0], shape, noise_strides, noise[1]))]
        return self.ask(b"".join([*message, _words(*noise[1:])]), [_span(out)])

    def ask(self, message, written):
        self.process.stdin.write(message)
        self.process.stdin.flush()
        accepted = self.process.stdout.read(1)
        assert accepted, "the runner died: see its report on stderr"
        for low, size in written:
            ctypes.memmove(low, self.process.stdout.read(size), size)
        return accepted == b"\1"

    def strided(self, operands, fresh):
        dims, src, dst, noise, scales = operands
        shape, src_strides, dst_strides, noise_strides, _, lengths = (
            list(zip(*dims, strict=True)) or [()] * 6
        )
        scale, zero_point, blocks, kept = scales
        grid = 0 if 0 in shape else math.prod(grid_shape(shape, lengths))

        def array(address, count, itemsize=self.scale_bytes):
            return View(address, [count if address else 0], [itemsize], itemsize)

        out = View(dst, shape, dst_strides, self.dst_bytes)
        # Only a call that finds scales keeps them, or has room for them.
        block_scales = array(kept if blocks else 0, self.kept_arrays * grid + 1, itemsize=8)
        views = [
            View(src, shape, src_strides, self.src_bytes),
            out,
            View(noise[0], shape, noise_strides, noise[1]),
        ]
        views += [array(scale, 1 if blocks else grid), array(zero_point, grid), block_scales]
        header = _words(len(shape), *(word for dim in dims for word in dim), *noise[1:], blocks)
        message = [b"!", _words(0, len(self.plan)), self.plan, header, *map(_memory, views)]
        return self.ask(b"".join(message), map(_span, (out, block_scales)))


def _pack_blocks(call, *operands):
    """The tensors know their sizes, which the compiled module's addresses do not tell."""
    return call._kernel.pack_blocks(*operands)


def _matmul(process, build, plan, addresses, sizes, key, start, count):
    batch, rows, length, columns = sizes
    which = struct.unpack(f"={2 * batch}q", ctypes.string_at(addresses[2], 16 * batch))
    counts = [(max(which[::2]) + 1) * rows * length, (max(which[1::2]) + 1) * length * columns + 8]
    counts += [2 * batch, batch * rows * columns, 0, 0]
    if addresses[4]:
        blocks = -(-length // _WORD.unpack_from(plan, _SCALE_BLOCK_AT)[0])
        counts[4:] = (
            (max(which[::2]) + 1) * rows * blocks,
            (max(which[1::2]) + 1) * blocks * columns + 8,
        )
    views = [
        View(address, [count], [8], 8) for address, count in zip(addresses, counts, strict=True)
    ]
    message = [
        b"*",
        _words(0, len(plan)),
        plan,
        _words(*sizes, key, start, count),
        *map(_memory, views),
    ]
    process.stdin.write(b"".join(message))
    process.stdin.flush()
    totals = process.stdout.read(8 * counts[3])
    assert len(totals) == 8 * counts[3], "the runner died: see its report on stderr"
    ctypes.memmove(addresses[3], totals, len(totals))


@contextmanager
def remote_build(command):
    """Gives a context manager, inside which `qfast.quantize` runs in that process."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def load(call):
            call._kernel = _Kernel(process, call.plan)

        @contextmanager
        def in_use():
            with (
                mock.patch.object(cpu.CpuCall, "load", load),
                mock.patch.object(cpu.CpuCall, "pack_blocks", _pack_blocks),
                mock.patch.object(cpu.native, "matmul", partial(_matmul, process)),
                mock.patch.object(prepare, "_cached", prepare._derive),
            ):
                yield

        yield in_use
    assert process.returncode == 0
