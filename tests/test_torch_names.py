"""What qfast/_torch.py relies on torch to do, and that no other module uses a private name."""

import ast
import inspect
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from qfast import _torch

from .support.helpers import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Of named tuples, mpmath and os.
OTHERS = {"_replace", "_make", "_asdict", "_fields", "_mpf_", "_exit"}


def foreign_names(sources):
    """The private attributes and imports that the sources use, and that none of them defines."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            name = node.id if isinstance(node, ast.Name) else node.attr
            is_own = isinstance(node, ast.Name) or getattr(node.value, "id", "") == "self"
            (defined if is_own and isinstance(node.ctx, ast.Store) else used).add(name)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            defined.update(alias.asname or alias.name for alias in node.names)
            used.update(f"_{name}" for name in names if name.startswith("torch") and "._" in name)
    return {name for name in used - defined if name.startswith("_") and not name.startswith("__")}


def test_no_other_module_uses_one():
    folders = ("qfast", "qref", "conformance", "bench", "examples")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    sources = [file.read_text("utf-8") for file in files if file.name != "_torch.py"]
    assert foreign_names(sources) - OTHERS == set()
    assert foreign_names(["from torch._dynamo import a\nx._base"]) == {"_torch._dynamo.a", "_base"}


def test_a_plain_tensor_is_one_whose_memory_has_its_values():
    x = torch.ones(2)
    assert all(map(_torch.is_plain, (x, x[1:], nn.Parameter(x))))
    assert not any(map(_torch.is_plain, (x.to("meta"), x.to_sparse(), x._neg_view(), [1.0])))
    assert torch.vmap(lambda row: row * _torch.is_plain(row))(x).tolist() == [0, 0]


def test_a_rounding_mode_sees_operators_and_their_callers():
    seen = []

    class Mode(_torch.RoundingMode):
        def is_on(self):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if _torch.is_composite(func):
                with self:
                    return _torch.decomposed(func, args, kwargs or {})
            reflected = _torch.is_reflected_division(sys._getframe(1))
            seen.append((_torch.schema_of(func).name.removeprefix("aten::"), reflected))
            return func(*args, **kwargs or {})

    x = torch.ones(2)
    with torch.inference_mode(), Mode():
        assert _torch.is_rounding()
        (2 / x) @ (x * 2)
    assert not _torch.is_rounding()
    assert seen == [("reciprocal", True), ("mul", True), ("mul", False), ("dot", False)]
    assert _torch.is_zeros(torch._efficientzerotensor(2))
    assert not _torch.is_zeros(x * 0)


def test_a_bare_apply_records_the_function():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, factor: x * factor)
        backward = staticmethod(lambda ctx, gradient: (gradient * 7, None))

    x = torch.ones((), requires_grad=True)
    y = _torch.bare_apply(Doubled)(x, 2)
    assert (y, *torch.autograd.grad(y, x)) == (2, 7)


def test_whoever_watches_operators_is_noticed():
    assert _torch.unobserved()
    for watcher in (FlopCounterMode(display=False), torch.device("cpu"), forward_ad.dual_level()):
        with watcher:
            assert not _torch.unobserved()
    assert torch.func.grad(lambda x: x * _torch.transforms_active())(torch.ones(())) == 1
    traced = torch.jit.trace(
        lambda x: x * int(_torch.unobserved()), torch.ones(()), check_trace=False
    )
    assert traced(torch.ones(())) == 0
    with FakeTensorMode():
        assert _torch.is_faking()
    assert not _torch.is_faking()


def test_the_precision_is_what_the_public_setting_gives():
    setting = torch.backends.mkldnn.matmul
    before = setting.fp32_precision
    try:
        setting.fp32_precision = "bf16"
        assert _torch.fp32_precision("mkldnn", "matmul") == "bf16"
    finally:
        setting.fp32_precision = before
    assert _torch.fp32_precision("mkldnn", "matmul") == before
    assert _torch.fp32_precision("cuda", "conv") == torch.backends.cudnn.conv.fp32_precision


def test_tensors():
    x = torch.ones(2, 2)
    _torch.increment_versions((x,))
    assert _torch.version_of(x) == 1
    assert _torch.base_of(x.T[0]) is _torch.base_of(x) is x
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], check_invariants=True)
    others = [x.clone(), repeated, x.to("meta"), x[1].data]
    assert list(map(id, _torch.sharing_memory(x, others))) == [id(others[3])]
    assert _torch.stored_indices(repeated).tolist() == [[1, 1]]
    jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    assert [_torch.ragged_dim(jagged), _torch.ragged_dim(jagged.transpose(1, 2))] == [1, 2]
    mask = _torch.dense_mask(causal_lower_right(2, 3), x.device)
    assert mask.tolist() == [[True, True, False], [True, True, True]]


@pytest.mark.slowest
def test_the_cuda_names_that_can_be_read_without_a_gpu(tmp_path):
    stubs = (ROOT / _torch.library_path()).parent / "_C/__init__.pyi"
    assert "def _cuda_getCurrentRawStream(device: _int)" in stubs.read_text("utf-8")
    code = "import qfast._torch as t; print(t.may_warm_up_a_graph())"
    assert run_python(code, tmp_path) == "False\n"
    from torch._inductor import cudagraph_trees

    assert _torch.may_warm_up_a_graph()
    assert "_use_cuda_memory_pool_manager" in inspect.getsource(cudagraph_trees.CUDAWarmupNode)
    pool = inspect.getsource(cudagraph_trees._use_cuda_memory_pool_manager)
    assert "AllocateCurrentThreadToPool" in pool


def test_a_custom_function_is_told_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * _torch.in_autograd_function()

    assert Asks.apply(torch.ones(())) == 1
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert not _torch.in_autograd_function()


class Doubles(_torch.TracedMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch.compiler.is_compiling() and _torch.first_in_this_graph("hidden"):
            _torch.hide_this_graph_from_traced_modes()
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.sin else result


@pytest.mark.slow
def test_a_traced_mode_acts_once():
    torch.compiler.reset()
    x, mode = torch.ones(()), Doubles()
    compiled = torch.compile(lambda x: torch.sin(x), backend="eager", fullgraph=True)
    assert _torch.run_under(mode, _torch.function_modes) == [mode]
    assert _torch.run_under(mode, compiled, x) == 2 * x.sin()
    with mode, _torch.modes_disabled():
        assert torch.sin(x) == x.sin()
        assert _torch.only_mode() is None
    assert _torch.run_under(mode, _torch.only_mode) is mode
    assert _torch.run_under(mode, _torch.run_under, Doubles(), _torch.only_mode) is None
    assert _torch.function_modes() == []


def test_a_module_with_no_hooks_only_calls_its_forward():
    module = torch.nn.Identity()
    assert _torch.only_calls_forward(module) == (_torch._VERSION in _torch.TESTED_VERSIONS)
    with module.register_full_backward_hook(print):
        assert not _torch.only_calls_forward(module)


@pytest.mark.slow
def test_what_the_compiler_is_asked_while_it_traces():
    torch.compiler.reset()
    notes, calls = type("Notes", (), {})(), []

    @_torch.evaluated_while_tracing
    def count():
        calls.append(None)
        return len(calls)

    def inside(x):
        _torch.with_side_effects(setattr, notes, "set", True)
        return x.sin()

    def function(x):
        numbers = [_torch.traced_tensor(each)[0] for each in (x, x.T, x.data, x + 1)]
        return (
            checkpoint.checkpoint(inside, x, use_reentrant=False),
            [number == numbers[0] for number in numbers],
            _torch.traced_input(x.T) is x,
            [_torch.first_in_this_graph("a"), _torch.first_in_this_graph("a")],
            count(),
            [_torch.counted_in_this_graph(each, 1) for each in (x, x + 1, x)],
            _torch.traced_offset(x[1]),
        )

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    for _ in range(2):
        vars(notes).clear()
        _, *answers = compiled(torch.ones(2, 2))
        assert answers == [[True, True, True, False], True, [True, False], 1, [1, 1, 2], 2]
        assert notes.set


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.slow
def test_a_function_can_be_kept_from_being_compiled_alone(calls):
    def callee(x):
        return x + torch.compiler.is_compiling()

    @_torch.never_compiled_alone(calls)
    def marked(x):
        return callee(x) + 2 * torch.compiler.is_compiling()

    torch.compiler.reset()
    assert torch.compile(marked, backend="eager")(torch.zeros(())) == (not calls)
    assert torch.compile(lambda x: marked(x), backend="eager")(torch.zeros(())) == 3


@pytest.mark.slow
def test_compiled_code_can_be_made_to_run_eagerly():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    (before, undo), (during, _) = _torch.force_eager(), _torch.force_eager()
    results = [compiled(torch.zeros(()))]
    undo()
    assert (before, during, [*results, compiled(torch.zeros(()))]) == (False, True, [0, 1])


def test_modules():
    module = nn.Sequential(nn.BatchNorm1d(1, affine=False))
    assert _torch.own_parameters(module[0]) == {"weight": None, "bias": None}
    assert "running_mean" in _torch.own_buffers(module[0])
    assert not _torch.has_forward_hooks(module)
    with module.register_forward_hook(lambda *_: None):
        assert _torch.has_forward_hooks(module)
    module.register_forward_pre_hook(lambda _, x: x[0] * torch.nan)
    assert _torch.has_forward_hooks(module)
    vars(module)[_torch.CALL] = lambda x: "replaced"
    assert module(None) == "replaced"
    assert _torch.with_hooks(module)(torch.ones(2, 1)).isnan().all()
    assert _torch.own_parameters(_torch.replica_of(nn.Linear(1, 1))) == {}
    source = inspect.getsource(sys.modules["torch.nn.parallel.replicate"])
    assert f"module.{_torch.REPLICATE}()" in source
    assert "setattr(replica, key, param" in source


def test_a_torch_that_calls_modules_otherwise_is_refused(monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", lambda self, x: self.forward(x))
    with pytest.raises(RuntimeError, match="has changed how a module is called"):
        _torch.check_module_calls.__wrapped__()


@pytest.fixture
def generators(monkeypatch):
    """The names of the entry points, all of which are put back afterwards."""
    names = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without")]
    for name in names:
        monkeypatch.setattr(checkpoint, name, getattr(checkpoint, name))
    function = checkpoint.CheckpointFunction
    monkeypatch.setattr(function, "forward", staticmethod(function.forward))
    monkeypatch.setattr(_torch, "TESTED_VERSIONS", ())
    return names


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_function_given(reentrant, generators):
    x, given = torch.ones(1, requires_grad=True), []

    def recomputing(function, args):
        given.append(args)
        return lambda x: function(2 * x if _torch.backward_pass_id() >= 0 else x)

    _torch.wrap_checkpoints(recomputing)
    checkpoint.checkpoint(torch.exp, x, use_reentrant=reentrant).backward()
    assert given[-1][0] is x
    assert x.grad == torch.tensor(2.0).exp() * (2 if reentrant else 1)


@pytest.mark.parametrize("change", ["gone", "other arguments", "no longer called"])
def test_a_torch_whose_checkpoints_have_changed_is_refused(change, generators, monkeypatch):
    for name in generators if change != "no longer called" else ():
        monkeypatch.setattr(checkpoint, name, lambda function: None)
        if change == "gone":
            monkeypatch.delattr(checkpoint, name)
    monkeypatch.setattr(checkpoint, "checkpoint", lambda function, x, **_: function(x))
    with pytest.raises(RuntimeError, match=r"has changed torch\.utils\.checkpoint"):
        _torch.wrap_checkpoints(lambda function, args: function)
