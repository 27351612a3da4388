"""Results do not depend on threads, the floating-point state, a fork or the machine's tools."""

import ctypes.util
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qfast
from qfast._backends.prepare import _cached, prepare
from qfast._plan.plan import make_plan
from qfast._plan.rounding import _by_dropping_bits

from ..support import strategies
from ..support.helpers import DTYPES, ROOT, assert_same_bits, normal, run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.mark.parametrize("fmt", ["e2m1", "nf4", "nvfp4", "scaled(e2m1,channel)"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:, 3:]])
def test_the_thread_count_changes_nothing(backend, view, fmt):
    x, before = view(normal(601, 499)), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results.append(qfast.quantize(x, fmt, "stochastic", seed=1, offset=2))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.slow
@linux
def test_work_runs_on_torchs_threads(tmp_path):
    code = """
        import os, torch, qfast
        x = torch.empty(1 << 20)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            qfast.quantize(x, "e4m3")
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code, tmp_path).split() == ["0", "2"]


def test_python_threads_keep_their_own_backend():
    def backend_in_use():
        return prepare("e4m3", "nearest", "standard", 32, torch.float32, torch.float32).backend

    default = backend_in_use()
    with qfast.use_backend("scalar"), ThreadPoolExecutor(1) as pool:
        assert (backend_in_use(), pool.submit(backend_in_use).result()) == ("scalar", default)
    assert backend_in_use() == default


@pytest.mark.parametrize(
    "spec",
    [
        "e8m0",
        "bfloat16",
        "float(11,4)",
        "float(3,2,bias=1070)",
        "fixed(6,148)",
        "posit(12,4)",
        "scaled(e4m3,4)",
        "scaled(nf4,4,scale=float32,rule=absmax)",
    ],
)
def test_flush_to_zero_changes_nothing(backend, spec):
    fmt = qfast.get_format(spec)
    edges = qfast.get_format("bfloat16") if isinstance(fmt, qfast.Scaled) else fmt
    inputs = [strategies.edge_cases(edges, dtype) for dtype in DTYPES]

    def results():
        _cached.cache_clear()  # the constants must not depend on it either
        make_plan.cache_clear()
        _by_dropping_bits.cache_clear()
        return [
            qfast.quantize(x, fmt, rounding, seed=1, dtype=dtype)
            for x in inputs
            for dtype in DTYPES
            for rounding in ("nearest_even", "toward_positive", "stochastic_c")
        ]

    expected = results()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no flush-to-zero mode")
    try:
        got = results()
    finally:
        torch.set_flush_denormal(False)
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


@linux
@pytest.mark.parametrize("direction", [1, 2, 3])
@pytest.mark.parametrize("spec", ["e4m3", "fixed(8,4)", "mxfp4"])
def test_the_processors_rounding_direction_changes_nothing(compiled_backend, spec, direction):
    shift = {"x86_64": 10, "aarch64": 22}.get(platform.machine())
    if shift is None:
        pytest.skip("the codes of this processor's rounding directions are not known")
    fesetround = ctypes.CDLL(ctypes.util.find_library("m")).fesetround
    inputs = [torch.linspace(-9, 9, 4096, dtype=dtype) for dtype in DTYPES]
    expected = [qfast.quantize(x, spec) for x in inputs]
    assert fesetround(direction << shift) == 0
    try:
        got = [qfast.quantize(x, spec) for x in inputs]
    finally:
        fesetround(0)
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.slow
@linux
def test_a_forked_child_neither_hangs_nor_differs(tmp_path):
    code = """
        import os, signal, torch, qfast
        torch.set_num_threads(2)
        x = torch.randn(1 << 20)
        run = lambda: qfast.quantize(x, "e4m3", "stochastic", seed=1).numpy().tobytes()
        expected = run()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(0 if run() == expected else 1)
        print(os.wait()[1], run() == expected)
    """
    assert run_python(code, tmp_path).split() == ["0", "True"]


@pytest.mark.slow
@linux
def test_no_memory_beyond_the_output(tmp_path):
    code = """
        import re, torch, qfast
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        x = torch.ones(4096, 4096)
        qfast.quantize(x[:64], "e4m3", "stochastic")
        before = peak()
        for view in (x, x.t(), x[:, 1:]):
            qfast.quantize(view, "e4m3", "stochastic")
            qfast.quantize(view, "e4m3", dtype=torch.half)
            qfast.quantize(view, "uint8", scale=view[0], zero_point=3)
            for fmt in ("mxfp4", "nvfp4", "nf4", "scaled(e4m3,1)", "scaled(e4m3,channel)"):
                qfast.quantize(view, fmt, axis=0)
        print((peak() - before) // 1024)
    """
    assert 60 <= int(run_python(code, tmp_path)) <= 68


IMPORT_QUIETLY = """
    import sys, torch
    events = []
    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & 3
        if writes or event.startswith(("subprocess", "os.exec", "os.mkdir", "os.system", "fcntl")):
            events.append((event, arguments))
    sys.dont_write_bytecode = True
    sys.addaudithook(watch)
    import qfast
    print(qfast.quantize(torch.tensor([2.6], requires_grad=True), "e2m1").item(), events)
    slow = [name for name in ("torch._dynamo", "mpmath", "rich") if name in sys.modules]
    print(torch.cuda.is_initialized(), slow)
"""


@pytest.mark.slow
def test_many_imports_at_once_run_write_and_load_nothing_extra(tmp_path):
    def start(_):
        return run_python(IMPORT_QUIETLY, tmp_path, PATH="", LC_ALL="C", PYTHONUTF8="0")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(start, range(3))) == ["3.0 []\nFalse []\n"] * 3


def test_qref_needs_no_torch(tmp_path):
    code = "import sys, qref; print(qref.quantize(2.6, 'e2m1'), 'torch' in sys.modules)"
    assert run_python(code, tmp_path) == "3.0 False\n"


@pytest.mark.slow
def test_the_environment_chooses_the_backend(tmp_path):
    code = "from qfast._cli import main; print(main(['info']))"
    lines = run_python(code, tmp_path, QFAST_BACKEND="scalar").splitlines()
    assert ["in", "use", "scalar"] in map(str.split, lines)
    assert run_python(code, tmp_path, QFAST_BACKEND="sse2") == "2\n"


@pytest.mark.slow
def test_a_source_folder_with_no_compiled_module_says_so(tmp_path):
    for package in ("qfast", "qref", "csrc"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.so"))
    # -S leaves out the hook of an editable install, as a plain install would.
    code = f"""import sys; sys.path.append({str(Path(torch.__file__).parent.parent)!r})
import torch, qfast; print(qfast.backends(), qfast.quantize(torch.tensor(2.6), "e2m1").item())"""
    result = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert result.stdout == "['portable'] 3.0\n"
    assert "FallbackWarning" in result.stderr
    assert "from the source folder" in result.stderr
