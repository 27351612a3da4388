"""Every use of a private name of torch. tests/test_torch_names*.py test what each is relied on for.

A name that has gone raises when it is used. A hook that torch no longer calls would fail silently,
so each of those is tried before it is trusted.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce, wraps
from operator import or_
from types import CodeType, FrameType
from typing import Any, Self, TypeVar

import torch
from torch import _C, Tensor, _grouped_mm
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

Function = Callable[..., Any]
SomeFunction = TypeVar("SomeFunction", bound=Function)

TESTED_VERSIONS = ("2.10", "2.11", "2.13", "2.14")
_VERSION = ".".join(torch.__version__.split(".")[:2])


def changed(behaviour: str) -> RuntimeError:
    return RuntimeError(
        f"torch {torch.__version__} has changed {behaviour}, so qfast's results could be wrong. "
        f"Upgrade qfast, or use one of torch {', '.join(TESTED_VERSIONS)}"
    )


# Tensors and the dispatcher


def _key_bits(*names: str) -> int:
    keys = filter(None, map(_C._parse_dispatch_key, names))
    return reduce(or_, (_C.DispatchKeySet(key).raw_repr() for key in keys))


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Any other key means that memory alone does not give the values (sparse, conjugate, meta), or that
# a subclass or a transform must see each operator.
_OTHER_KEYS = ~_key_bits(
    "ADInplaceOrView",
    *(
        kind + device
        for kind in ("", "Autograd", "Autocast")
        for device in ("CPU", "CUDA", "HIP", "MPS", "XPU", "MTIA", "PrivateUse1")
    ),
)


def is_plain(x: object) -> bool:
    """An ordinary strided tensor whose values are in memory."""
    return type(x) in _PLAIN_TYPES and not _C._dispatch_keys(x).raw_repr() & _OTHER_KEYS  # type: ignore[arg-type]


def transforms_active() -> bool:
    """Inside torch.func, or forward-mode differentiation."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_faking() -> bool:
    """Whether a tensor that is made now has no values, and so must not be kept."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def unobserved() -> bool:
    """No tracer, mode or transform needs to see an operator."""
    return not (
        _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or transforms_active()
    )


# Tells autograd that a tuple of tensors was written to. The public form costs twice as much.
increment_versions = _C._increment_version


def version_of(x: Tensor) -> int:
    """It changes when `x` is written to. An inference tensor has no such counter."""
    return 0 if x.is_inference() else x._version


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x` itself."""
    base = x._base
    return x if base is None else base


def sharing_memory(x: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
    """Those of `others` that share the storage of `x`. It accepts tensors with no storage."""
    return [other for other in others if _C._is_alias_of(x, other)]  # type: ignore[attr-defined]


def is_zeros(x: Tensor) -> bool:
    """Whether it is one of autograd's stand-ins for zeros, which have no memory to write to."""
    return x._is_zerotensor()


def stored_indices(coo: Tensor) -> Tensor:
    """The indices of a sparse tensor, which need not be coalesced."""
    return coo._indices()


def ragged_dim(jagged: Tensor) -> int:
    return jagged._ragged_idx  # type: ignore[attr-defined]


def dense_mask(mask: Any, device: torch.device) -> Any:
    """The mask that a `CausalBias` stands for. Any other is returned as it is."""
    return mask._materialize(device) if type(mask).__name__ == "CausalBias" else mask


# The `fp32_precision` of a backend and a kernel. The public form raises and catches an exception.
fp32_precision = _C._get_fp32_precision_getter


def library_path() -> str:
    """The file of torch's extension module, which links to torch's shared libraries."""
    return _C.__file__


def raw_stream(device: torch.device) -> int:
    return _C._cuda_getCurrentRawStream(device.index)


def may_warm_up_a_graph() -> bool:
    """Whether `mode="reduce-overhead"` may be running a graph for the first time.

    That run is no capture, yet what it allocates comes from the graph's pool, and is overwritten
    once the run is over.
    """
    return "torch._inductor.cudagraph_trees" in sys.modules


def kept_on(device: torch.device, array: Any) -> Tensor:
    """A NumPy array on a device, in memory that may be kept for later calls."""
    with torch.inference_mode(False):
        copy = partial(torch.from_numpy(array).to, device)
        if device.type != "cuda" or not may_warm_up_a_graph():
            return copy()
    with ThreadPoolExecutor(1) as other:  # a graph's pool serves only the thread that runs it
        return other.submit(copy).result()


# Autograd


_MARK = "qfast_watched"


def bare_apply(function: type[torch.autograd.Function]) -> Function:
    """Its `apply` without the part in Python, which takes a third of the time.

    That part serves only torch.func and `setup_context`. So `function` must have none of the
    latter, and get only tensors that are `is_plain`, while `unobserved`.
    """
    apply: Function = vars(_C._FunctionBase)["apply"].__get__(None, function)
    return apply


def backward_pass_id() -> int:
    """The id of the backward pass whose node is running on this thread, or -1 outside any."""
    return torch._C._current_graph_task_id()


def adds_to_gradients(parameters: Sequence[Tensor]) -> bool:
    """Whether the running pass may add to their `grad`, as `torch.autograd.grad` does not."""
    if torch.autograd._is_checkpoint_valid():  # a `backward` that was given no `inputs`
        return True
    leaves = [p for p in parameters if p.requires_grad and p.is_leaf]
    try:
        with torch.enable_grad():
            return any(_C._will_engine_execute_node(get_gradient_edge(p).node) for p in leaves)
    except RuntimeError:  # raised for a leaf whose gradient `torch.autograd.grad` returns
        return False


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Has the running pass call `callback` as it ends. A pass that fails drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def mark_nested_passes() -> None:
    """Autograd hands this mark to each pass that the running node starts, on whichever thread that
    pass runs, and clears it when the node returns."""
    torch._C._stash_obj_in_tls(_MARK, True)


def in_marked_pass() -> bool:
    return torch._C._is_key_in_tls(_MARK)


def in_autograd_function() -> bool:
    """Inside the `forward` of an `autograd.Function`, which turns off both modes of autograd."""
    if is_dynamo_compiling():
        _show(None)
        return _traces_autograd_function()
    tracks = torch.is_grad_enabled() or _C._is_fwd_grad_enabled()
    return not tracks and not torch.is_inference_mode_enabled()


# The compiler


def evaluated_while_tracing(function: SomeFunction) -> SomeFunction:
    """`torch.compiler.assume_constant_result`, without the cost of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def not_compiled(function: SomeFunction) -> SomeFunction:
    """`torch.compiler.disable`, which would import the compiler before it is needed."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def is_traced(x: Tensor) -> bool:
    """Whether `x` is a tracer's placeholder, with no values. Before torch 2.13, `is_compiling` can
    be false while the backward pass of an operator is traced."""
    return torch.compiler.is_compiling() or (type(x) is not Tensor and is_fake(x))


def force_eager() -> tuple[bool, Callable[[], None]]:
    """Has compiled code run uncompiled. Gives whether it did already, and what undoes this."""
    stance: Any = torch.compiler.set_stance("force_eager")
    return stance.prev.stance == "force_eager", partial(stance.__exit__, None, None, None)


def never_compiled_alone(calls: bool) -> Callable[[SomeFunction], SomeFunction]:
    """Marks a function that the compiler may trace only as part of its caller, and if `calls`, what
    it calls too. After a graph break, it would otherwise compile each function that runs."""

    def decorate(function: SomeFunction) -> SomeFunction:
        frames = _C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if calls else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return decorate


@never_compiled_alone(calls=False)
def in_compiled_call() -> bool:
    """Inside a call of a compiled function, even in a part of it that runs uncompiled."""
    return bool(_C._dynamo.eval_frame.get_eval_frame_callback())


@never_compiled_alone(calls=True)
def with_side_effects(function: Function, *args: Any) -> Any:
    """Makes a call that changes Python objects, which a compiled checkpoint would refuse.

    The compiled code makes the change in the forward pass only.
    """
    if not is_dynamo_compiling():
        return function(*args)
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(_call, function, *args)


def _call(function: Function, *args: Any) -> Any:
    return function(*args)


# What `_look` last saw of the compiler's state. Only one thread compiles at a time.
_seen: dict[str, Any] = {}


def _look(context: Any) -> None:
    _seen["tracer"] = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    _seen["x"] = context.get_local("x")


def _show(x: object) -> None:
    """Stores the compiler's tracer and its variable for `x` in `_seen`, while tracing.

    An `evaluated_while_tracing` function gets only constants as arguments. Called right after this,
    it can reach the graph and `x` through `_take`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_look)


def _take() -> tuple[Any, dict[Any, Any], Any]:
    """What `_show` stored: the graph, a dict that lives as long as it does, and the variable."""
    graph = _seen.pop("tracer").output
    return graph, vars(graph).setdefault("qfast_notes", {}), _seen.pop("x")


def traced_tensor(x: Tensor) -> tuple[int, bool]:
    """While compiling: an id of the memory of `x`, and whether `x` can be given an attribute.

    The compiler shows a mode neither `x.T` nor `x.data`, but those have the same id as `x`.
    """
    _show(x)
    return _traced_tensor()


@evaluated_while_tracing
def _traced_tensor() -> tuple[int, bool]:
    graph, notes, x = _take()
    variable, memory = _variable(x), _memory(_variable(x))
    notes[id(memory)] = memory  # kept alive, so that its id is not reused
    return id(memory), graph.side_effects.is_attribute_mutation(variable)


def _variable(x: Any) -> Any:
    return x._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _memory(variable: Any) -> object:
    fake = variable.as_proxy().node.meta["example_value"]
    has_storage = fake.layout == torch.strided and _C._has_storage(fake)
    return fake.untyped_storage() if has_storage else fake


def traced_offset(x: Tensor) -> int:
    """While compiling: `x.storage_offset()`, as a constant."""
    _show(x)
    return _traced_offset()


@evaluated_while_tracing
def _traced_offset() -> int:
    return int(_variable(_take()[2]).as_proxy().node.meta["example_value"].storage_offset())


def traced_input(x: Tensor) -> Tensor:
    """While compiling: the input of the graph that `x` is a view of, or else `x`."""
    from torch._dynamo.comptime import comptime

    comptime(_replace_by_input)
    return x


def _replace_by_input(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable = _variable(context.get_local("x"))
    if variable.as_proxy().node.op == "placeholder":
        return
    memory = _memory(variable)
    for each in tracer.output.input_source_to_var.values():
        if issubclass(each.python_type(), Tensor) and _memory(each) is memory:
            tracer.symbolic_locals["x"] = each
            return


@evaluated_while_tracing
def _traces_autograd_function() -> bool:
    return _take()[0].current_tracer.source_target == "autograd.Function"


def in_traced_backward() -> bool:
    """While compiling: whether this is a custom Function's `backward`.

    The compiler traces that along with the forward pass, under modes that it would never run under.
    """
    if torch.is_grad_enabled():
        return False
    _show(None)
    return _traces_backward()


@evaluated_while_tracing
def _traces_backward() -> bool:
    tracer = _seen["tracer"]
    in_function = _traces_autograd_function()
    while in_function and tracer is not None and tracer.f_code.co_name not in ("backward", "vjp"):
        tracer = tracer.parent
    return in_function and tracer is not None


def first_in_this_graph(name: str) -> bool:
    """While compiling: whether this is the first time that the graph asks with this name."""
    _show(None)
    return _is_new(name)


@evaluated_while_tracing
def _is_new(name: str) -> bool:
    notes = _take()[1]
    return name not in notes and notes.setdefault(name, True)


def counted_in_this_graph(x: Tensor, more: int) -> int:
    """While compiling: adds `more` to a count that the graph keeps for `x`, and gives the count."""
    _show(x)
    return _count(more)


@evaluated_while_tracing
def _count(more: int) -> int:
    _, notes, x = _take()
    key = ("count", id(_memory(_variable(x))))
    notes[key] = notes.get(key, 0) + more
    return notes[key]


@evaluated_while_tracing
def show_modes_in_graphs(wanted: Callable[[str], bool]) -> bool:
    """Has the compiler show modes each function with a wanted name, as eager code does.

    It shows them only those that are documented as overridable, which `_grouped_mm` is not.
    """
    compiler = sys.modules.get("torch._dynamo.variables.torch")
    if compiler is not None and _grouped_mm not in (shown := compiler.get_overridable_functions()):
        for holder in (_C._VariableFunctions, _C._nn, _C._linalg, _C._sparse):  # type: ignore[attr-defined]
            shown.update(getattr(holder, name) for name in dir(holder) if wanted(name))
        if _grouped_mm not in compiler.get_overridable_functions():
            raise changed("which functions its compiler shows to a mode")
    return True


class TracedMode(TorchFunctionMode):
    """A mode whose work the compiler puts into the graph, and that must not see the graph run."""


def hide_this_graph_from_traced_modes() -> None:
    """While compiling: has the finished graph run with each `TracedMode` off.

    torch leaves on a mode that was entered outside the graph, which would then act twice.
    """
    _show(None)
    _wrap_backend()


@evaluated_while_tracing
def _wrap_backend() -> bool:
    graph = _take()[0]
    backend = graph.compiler_fn

    @wraps(backend)
    def hiding(*args: Any, **kwargs: Any) -> Function:
        return partial(_without_traced_modes, backend(*args, **kwargs))

    graph.compiler_fn = hiding
    return True


def _without_traced_modes(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    modes = function_modes()
    try:
        _set_modes([mode for mode in modes if not isinstance(mode, TracedMode)])
        return function(*args, **kwargs)
    finally:
        _set_modes(modes)


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


# Torch function modes

function_modes = _get_current_function_mode_stack
modes_disabled = _C.DisableTorchFunction


def only_mode() -> TorchFunctionMode | None:
    """The mode that would see the next call, if there is just one."""
    if _C._len_torch_function_stack() == 1 and _C._is_torch_function_mode_enabled():
        return _C._get_function_stack_at(0)
    return None


@never_compiled_alone(calls=False)
def run_under(mode: TorchFunctionMode, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under `mode`. The compiler refuses a `with` block inside a checkpoint."""
    with_side_effects(_C._push_on_torch_function_stack, mode)
    try:
        return function(*args, **kwargs)
    finally:
        with_side_effects(_C._pop_torch_function_stack)


# Dispatch modes

dispatch_modes = _get_current_dispatch_mode_stack


class RoundingMode(TorchDispatchMode):
    """The mode of `arithmetic`. Whoever enters one must keep the compiler off meanwhile."""

    supports_higher_order_operators = True
    higher_order = torch._ops.HigherOrderOperator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch then adds no wrapper, which would cost time on each operator."""
        return False

    def is_on(self) -> bool:
        raise NotImplementedError

    # torch's own methods also save and restore flags of the whole process, which two threads that
    # overlap would leave set.
    def __enter__(self) -> Self:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _C._pop_torch_dispatch_stack(None)


def is_rounding() -> bool:
    return any(isinstance(mode, RoundingMode) and mode.is_on() for mode in dispatch_modes())


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether it is made of other operators, and has no kernel of its own."""
    has = partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not _C._dispatch_has_kernel(operator.name()):  # as for prim::device
        return False
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CompositeExplicitAutograd"))


def decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a composite as autograd would. Its `decompose` prefers the compiler's own version."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_RDIV = inspect.unwrap(Tensor.__rdiv__).__code__
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def is_reflected_division(frame: FrameType | None) -> bool:
    """Whether this is the frame of `number / x`, which runs `x.reciprocal() * number`."""
    return _code_of(frame) is _RDIV


def derivative_formula(frame: FrameType | None) -> str:
    """The name of the backward node whose C++ code has made a call, such as "SqrtBackward0".

    It is empty outside a backward pass, and for a call from a hook or a custom function.
    """
    node = torch._C._current_autograd_node()
    # A device's backward pass has a thread of its own, with no Python frame.
    return node.name() if node is not None and _code_of(frame) in (None, _RUN_BACKWARD) else ""


def _code_of(frame: FrameType | None) -> CodeType | None:
    while frame and frame.f_globals.get("__name__") in (
        "torch._dynamo.eval_frame",
        "torch._compile",
    ):
        frame = frame.f_back  # a torch that wraps each handler, whatever it asks
    return None if frame is None else frame.f_code


# Modules

# `Module.__call__` and DataParallel look these methods up on the instance.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"
# None if another library has already replaced it, or if this torch may have other kinds of hook.
_IS_TORCHS = getattr(Module._call_impl, "__globals__", None) is vars(torch_module)
_CALL_IMPL = Module._call_impl if _IS_TORCHS and _VERSION in TESTED_VERSIONS else None


@cache
def check_module_calls() -> None:
    module = torch.nn.Identity()
    vars(module)[CALL] = lambda _: "replaced"
    if module("as it was") != "replaced" or not hasattr(Module, REPLICATE):
        raise changed("how a module is called")


def with_hooks(module: Module) -> Function:
    """The module's own method, which runs its hooks and its forward."""
    return partial(type(module)._call_impl, module)


def replica_of(module: Module) -> Module:
    """DataParallel's shallow copy, whose parameters it will set as plain attributes."""
    return type(module)._replicate_for_data_parallel(module)


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_pre_hooks) or bool(module._forward_hooks)


def only_calls_forward(module: Module) -> bool:
    """Whether calling the module would do nothing else."""
    return type(module)._call_impl is _CALL_IMPL and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or _C._is_tracing()
    )


def own_parameters(module: Module) -> dict[str, Any]:
    """Includes those that are None, and the plain tensors that torch.func puts in their place."""
    return module._parameters


def own_buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: Module) -> dict[str, Any]:
    """Unlike `named_children`, includes those that are None, and every name of a shared child."""
    return module._modules


class ConvertingModule(Module):
    """A module whose `_converted` decides what `to`, `half` and the like do to each tensor."""

    def __init__(self) -> None:
        if not hasattr(Module, "_apply"):
            raise changed("how it converts modules")
        super().__init__()

    def _converted(self, convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return convert(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        return super()._apply(partial(self._converted, fn), *args, **kwargs)


# Optimizers

# The attributes in which an optimizer keeps its hooks: those before a call, and those after it.
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
SAVE_HOOKS = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
LOAD_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")

# A scheduler warns unless its optimizer has this attribute by the scheduler's first step.
HAS_STEPPED = "_opt_called"

# If an optimizer has this attribute, GradScaler leaves unscaling and skipping to its step. For the
# length of that step it sets the two others: the scale (None once unscaled) and an overflow flag.
UNSCALES_ITSELF = "_step_supports_amp_scaling"
GRAD_SCALE, FOUND_INF = "grad_scale", "found_inf"

_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__
# These wrap a step without changing it: to note the call, or to keep the compiler out.
_ONLY_WRAP = ("torch.optim.lr_scheduler", "torch._dynamo.eval_frame")


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """The optimizer's `step`, without torch's wrapper that runs the hooks.

    A step that another library has wrapped is returned as it is, and still runs the global hooks.
    """
    function = getattr(optimizer.step, "__func__", optimizer.step)
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        if function.__code__ is _RUNS_HOOKS:
            return partial(function.__wrapped__, optimizer)
        if function.__globals__.get("__name__") not in _ONLY_WRAP:
            break
        function = function.__wrapped__
    return optimizer.step


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    everywhere = sys.modules[Optimizer.__module__]._global_optimizer_pre_hooks
    return bool(everywhere or getattr(optimizer, STEP_HOOKS[0]))


def called_from(module: str) -> bool:
    """Whether code of this module, or of one inside it, is among the callers."""
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{module}."):
            return True
        frame = frame.f_back
    return False


# Activation checkpointing


def is_first_run_of_a_checkpoint(made_in: int) -> bool:
    """A reentrant checkpoint makes its first run through the wrapped function too. `made_in` is the
    `backward_pass_id` of the time when it was wrapped."""
    return backward_pass_id() == made_in and not torch.is_grad_enabled()


def wrap_checkpoints(recomputing: Callable[[Function, Sequence[Any]], Function]) -> None:
    """Has each checkpoint recompute with `recomputing(function, arguments)`. It is never undone.

    torch has no hook for this, so the entry points of both kinds of checkpoint are wrapped.
    """
    from torch.utils import checkpoint

    calls = 0

    def wrap(entry: Function, name: str) -> Function:
        signature = inspect.signature(entry)
        if not {name, "args"} <= signature.parameters.keys():
            raise changed("torch.utils.checkpoint")

        @wraps(entry)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            given[name] = recomputing(given[name], given.get("args", ()))
            return entry(*bound.args, **bound.kwargs)

        return wrapper

    # From torch 2.14 the first name is the one that is called, and the second only leads to it.
    stem = "_checkpoint_without_reentrant_generator"
    generator = next((name for name in (f"{stem}_impl", stem) if hasattr(checkpoint, name)), None)
    if generator is None:
        raise changed("torch.utils.checkpoint")
    reentrant: Any = checkpoint.CheckpointFunction
    originals = getattr(checkpoint, generator), reentrant.forward

    def put(plain: Function, forward: Function) -> None:
        setattr(checkpoint, generator, plain)
        reentrant.forward = staticmethod(forward)

    put(wrap(originals[0], "fn"), wrap(originals[1], "run_function"))
    # A checkpoint takes a second to import the compiler, so the tested versions skip the trial.
    if _VERSION not in TESTED_VERSIONS:
        with torch.inference_mode(False), torch.enable_grad():
            for kind in (False, True):
                x = torch.ones(1, device="cpu", requires_grad=True)
                checkpoint.checkpoint(torch.sin, x, use_reentrant=kind, preserve_rng_state=False)
        if calls < 2:
            put(*originals)
            raise changed("torch.utils.checkpoint")
