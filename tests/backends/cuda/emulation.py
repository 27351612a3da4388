"""Puts the emulator's build of the CUDA module in use, for CPU tensors.

It needs ASan's runtime from the start of the process: test_emulation.py starts such processes.
Run as a module, this is `qfast conformance` on the emulation.
"""

import ctypes
import importlib.util
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from qfast._backends import choice, cuda, prepare
from qfast._cli import main
from qfast.conformance import command
from qfast.conformance.subjects.subject import backend_subject

VARIABLE = "QFAST_TEST_EMULATOR"
MODULE = os.environ.get(VARIABLE)

# What torch would say of the GPU. The emulator refuses work for any other stream.
state = SimpleNamespace(stream=0x51DE, capturing=False)
controls = ctypes.CDLL(MODULE) if MODULE else None


def use_stream(handle):
    state.stream = handle
    controls.accept_only_stream(ctypes.c_size_t(handle))


@contextmanager
def capturing():
    state.capturing = True
    controls.set_capturing(True)
    try:
        yield
    finally:
        state.capturing = False
        controls.set_capturing(False)


@contextmanager
def launching(argument):
    """Requires a kernel whose argument is of this type. Only the emulator can tell."""
    if controls:
        controls.take_launches.restype = ctypes.c_char_p
        controls.take_launches()
    yield
    if controls:
        launches = controls.take_launches().decode()
        assert argument in launches, launches


def install():
    spec = importlib.util.spec_from_file_location("_cuda_native", MODULE)
    module, backend_for = importlib.util.module_from_spec(spec), prepare.backend_for
    spec.loader.exec_module(module)

    @contextmanager
    def current_stream(device):
        yield state.stream

    use_stream(state.stream)
    cuda.cuda_module, cuda.current_stream = lambda: module, current_stream
    cuda.is_capturing = lambda: state.capturing
    choice.cuda_unavailable = lambda device=None: None
    prepare.backend_for = lambda device, chosen: (
        chosen if chosen == "cuda" else backend_for(device, chosen)
    )


if __name__ == "__main__":
    install()
    command.backend_subject = lambda name: backend_subject(name, "cpu")._replace(note="(emulation)")
    sys.exit(main(["conformance", "--backend", "cuda", *sys.argv[1:]]))
