"""Stands in for the compiled module, and sends each call to runner.cpp."""

import ctypes
import struct
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from qfast import _call, _dense
from qfast._memory import View, _bounds

_ITEMSIZES = (2, 2, 4, 8)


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
        self.process, self.plan = process, plan
        self.src_bytes, self.dst_bytes = (
            _ITEMSIZES[code] for code in struct.unpack_from("=2Q", plan)
        )

    def contiguous(self, src, dst, count, key, offset, fresh):
        noise = (0, 0, 0, key, offset)
        self.strided([count], src, [self.src_bytes], dst, [self.dst_bytes], noise, [1], fresh)

    def strided(self, shape, src, src_strides, dst, dst_strides, noise, noise_strides, fresh):
        out = View(dst, shape, dst_strides, self.dst_bytes)
        dims = zip(shape, src_strides, dst_strides, noise_strides, strict=True)
        request = [
            b"!" + _words(0, len(self.plan)) + self.plan,
            _words(len(shape), *(word for dim in dims for word in dim), *noise[1:]),
            _memory(View(src, shape, src_strides, self.src_bytes)),
            _memory(out),
            _memory(View(noise[0], shape, noise_strides, noise[1])),
        ]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        low, size = _span(out)
        answer = self.process.stdout.read(size)
        assert len(answer) == size, "the runner died: see its report on stderr"
        ctypes.memmove(low, answer, size)


@contextmanager
def remote_build(command):
    """Gives a context manager, inside which `qfast.quantize` runs in that process."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        native = SimpleNamespace(
            Kernel=lambda build, plan: _Kernel(process, plan),
            Noise=SimpleNamespace(
                seeded=lambda key, offset: (0, 0, 0, key, offset),
                given=lambda data, itemsize, is_signed: (data, itemsize, is_signed, 0, 0),
            ),
        )

        @contextmanager
        def in_use():
            with (
                mock.patch.multiple(_call, native=native, _cached=_call._derive),
                mock.patch.object(_dense, "native", native),
            ):
                yield

        yield in_use
    assert process.returncode == 0
