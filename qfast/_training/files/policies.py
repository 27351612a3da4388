"""`save_policies` and `load_policies`."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import fields
from reprlib import repr as brief
from typing import Any

import torch

from qfast._backends.choice import CPU
from qfast._ops.affine import as_tensor
from qfast._plan.dtypes import dtype_name
from qfast._torch import is_plain
from qref._formats import Format, Scaled, format_text, get_accumulator

from ..casts.cast import GIVEN, Cast
from ..casts.function import FunctionCast
from ..casts.stateful import Delayed, Learned, Stateful, Static
from ..simulate.policies.policy import ATTENTION, ROLES, Policies, Policy
from .documents import (
    MAX_BYTES,
    PathLike,
    as_path,
    check_header,
    encoded,
    mapping,
    naming,
    read_json,
    sequence,
    text,
    with_keys,
)
from .folder import Folder, replace_file

FILE = "qfast-policies.json"  # in a model's folder
_KIND, _VERSION = "qfast policies", 1

_ROLES = (*ROLES, *ATTENTION.values())
_STATES: dict[str, Any] = {"static": Static, "delayed": Delayed, "learned": Learned}
_OPTIONS = [field.name for field in fields(Cast) if field.name not in ("fmt", "generator")]
_DTYPES = {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def save_policies(policies: Policies, path: PathLike) -> None:
    """Write a `Policy`, or a dict from patterns to policies, as JSON that a person can edit.

    Raises ValueError, and writes nothing, if a role is a function or a cast has a generator.
    """
    replace_file(as_path(path), policies_json(policies))


def load_policies(path: PathLike) -> Policy | dict[str, Policy | None]:
    """What `save_policies` wrote to a file, or what `save_model` wrote to a folder."""
    file = as_path(path)
    if file.is_dir():
        file = Folder(file).file(FILE)
    document = read_json(file)
    with naming(file):
        return _read(document)


def policies_json(policies: Policies) -> bytes:
    """The patterns are a list, since their order counts and JSON tools may sort an object."""
    if isinstance(policies, Policy):
        body = f'"policy": {_laid_out(_written(policies), 1)}'
    elif isinstance(policies, Mapping) and len(policies) > 0:
        lines = []
        for pattern, policy in policies.items():
            if not isinstance(pattern, str) or not isinstance(policy, Policy | None):
                raise TypeError(
                    f"a rule maps a string to a Policy or None, got {pattern!r}: {policy!r}"
                )
            with naming(f"the pattern {pattern!r}"):
                written = None if policy is None else _written(policy)
                body = _laid_out(written, 2, len(pattern) + 25)
                lines.append(f'    {{"pattern": {_line(pattern)}, "policy": {body}}}')
        body = '"rules": [\n' + ",\n".join(lines) + "\n  ]"
    else:
        raise TypeError(f"give a Policy, or a dict from patterns to policies, not {policies!r}")
    data = encoded(f'{{\n  "kind": "{_KIND}",\n  "version": {_VERSION},\n  {body}\n}}\n')
    if len(data) > MAX_BYTES:
        raise ValueError(f"these policies take over {MAX_BYTES >> 20} MiB. Give fewer scales")
    return data


def _line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _laid_out(policy: dict[str, Any] | None, depth: int, taken: int = 10) -> str:
    """On one line if it fits after `taken` characters, and otherwise with a line for each field."""
    indent = "  " * depth
    if not policy or len(indent) + taken + len(_line(policy)) < 100:
        return _line(policy)
    lines = [f"{indent}  {_line(name)}: {_line(value)}" for name, value in policy.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _written(policy: Policy) -> dict[str, Any]:
    """Fields at their defaults are left out. What would not come back equal is refused."""
    default, written = Policy(), {}
    for name in [field.name for field in fields(policy)]:
        value = getattr(policy, name)
        if value == getattr(default, name):
            continue
        with naming(name):
            if name in _ROLES:
                value = _written_cast(value)
            written[name] = str(value) if name == "accumulator" else value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the policy gave them when it was made
        again = _read_policy(json.loads(_line(written)))
    for name in written:
        if getattr(again, name) != getattr(policy, name):
            raise ValueError(f"{name}: {getattr(policy, name)!r} has no text that reads back equal")
    return written


def _written_cast(cast: Cast) -> Any:
    if isinstance(cast, FunctionCast):
        raise ValueError(
            f"the function {cast.name} is code, which a file does not hold. Use a Cast, or put the "
            "function in after loading"
        )
    if cast.generator is not None:
        raise ValueError(
            "a file does not hold a generator. Leave it out, and call torch.manual_seed"
        )
    default, written = Cast("e4m3"), {}
    for name in _OPTIONS:
        value = getattr(cast, name)
        if name in GIVEN and value is not None:
            with naming(name):
                written[name] = _written_scale(value)
        elif value != getattr(default, name):
            written[name] = dtype_name(value) if name == "dtype" else value
    if isinstance(cast.scale, Stateful) and cast.fmt.has_infinity:
        written["overflow"] = cast.overflow  # its default is another here
    return {"format": _text(cast.fmt)} | written if written else _text(cast.fmt)


def _text(fmt: Format) -> str:
    """With names for the parts of a scaled format too, as in "scaled(int4,32,scale=float16)"."""
    written = format_text(fmt)
    if isinstance(fmt, Scaled):
        written = written.replace(f"({fmt.element},", f"({format_text(fmt.element)},", 1)
        written = written.replace(f",scale={fmt.scale}", f",scale={format_text(fmt.scale)}", 1)
    return written


def _written_scale(value: Any) -> Any:
    for kind, cls in _STATES.items():
        if type(value) is cls:
            options = {field.name: getattr(value, field.name) for field in fields(cls)}
            given = {name: x for name, x in options.items() if x is not None and name != "sync"}
            return {"kind": kind} | given | ({} if options["sync"] else {"sync": False})
    if type(value) in (int, float):
        return value
    tensor: Any = as_tensor("scale", value, CPU) if not torch.is_tensor(value) else value
    if tensor.requires_grad:
        raise ValueError(
            "a file does not hold a tensor's gradient. Give its detach(), or Learned()"
        )
    if not is_plain(tensor) or tensor.is_meta or not tensor.isfinite().all():
        raise ValueError("a file holds only an ordinary tensor of finite values")
    return {"kind": "tensor", "dtype": dtype_name(tensor.dtype), "values": tensor.tolist()}


def _read(document: dict[str, Any]) -> Policy | dict[str, Policy | None]:
    check_header(document, _KIND, _VERSION)
    with_keys(document, ("kind", "version"), ("policy", "rules"))
    if ("policy" in document) == ("rules" in document):
        raise ValueError('give either "policy" or "rules"')
    if "policy" in document:
        return _read_policy(document["policy"])
    policies: dict[str, Policy | None] = {}
    with naming("rules"):
        if not sequence(document["rules"]):
            raise ValueError("the list is empty")
    for number, rule in enumerate(document["rules"], 1):
        with naming(f"rule {number}"):
            pattern = text(with_keys(rule, ("pattern", "policy"))["pattern"])
        with naming(f"rule {number}, for {pattern!r}"):
            if pattern in policies:
                raise ValueError("an earlier rule has the same pattern. Keep one")
            policies[pattern] = None if rule["policy"] is None else _read_policy(rule["policy"])
    return policies


def _read_policy(written: Any) -> Policy:
    if isinstance(written, str):
        raise ValueError(
            f"a policy is an object in braces, or null with no quotes, got {brief(written)}"
        )
    arguments = dict(with_keys(written, (), [field.name for field in fields(Policy)]))
    for name, value in written.items():
        with naming(name):
            if name in _ROLES and value is not None:
                arguments[name] = _read_cast(value)
            elif name == "accumulator" and value is not None:
                arguments[name] = get_accumulator(text(value))
            elif name in ("ops", "skip") and not isinstance(value, str):
                sequence(value)
    return Policy(**arguments)


def _read_cast(written: Any) -> Cast:
    if isinstance(written, str):
        return Cast(written)
    if not isinstance(written, dict):
        raise ValueError(f"expected a format in quotes, or an object, got {brief(written)}")
    options = dict(with_keys(written, ("format",), _OPTIONS))
    for name, value in written.items():
        with naming(name):
            if name in GIVEN and value is not None:
                options[name] = _read_scale(value)
            elif name == "dtype" and value is not None:
                options[name] = read_dtype(value)
    return Cast(text(options.pop("format")), **options)


def _read_scale(written: Any) -> Any:
    if type(written) in (int, float):
        return written
    if not isinstance(written, dict):
        raise ValueError(f"expected a number, or an object with a kind, got {brief(written)}")
    kind = mapping(written).get("kind")
    if kind == "tensor":
        return _read_tensor(**with_keys(written, ("kind", "dtype", "values")))
    if not isinstance(kind, str) or kind not in _STATES:
        raise ValueError(f"unknown kind {brief(kind)}. Choose from: {', '.join(_STATES)}, tensor")
    with_keys(written, ("kind",), [field.name for field in fields(_STATES[kind])])
    return _STATES[kind](**{name: x for name, x in written.items() if name != "kind"})


def _read_tensor(kind: str, dtype: Any, values: Any) -> torch.Tensor:
    wanted = read_dtype(dtype)
    try:
        exact = torch.tensor(values, dtype=torch.float64, device=CPU)
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"bad values: {error}") from None
    tensor = exact.to(wanted)
    fits = tensor.double().isfinite() if wanted.is_floating_point else tensor.double() == exact
    if not fits.all():
        raise ValueError(f"{dtype} does not hold the value {exact[~fits][0].item()}")
    return tensor


def read_dtype(name: Any) -> torch.dtype:
    dtype = _DTYPES.get(text(name).removeprefix("torch."))
    if dtype is None or dtype.is_complex or name.startswith(("q", "bits")):
        raise ValueError(f"unknown dtype {brief(name)}. Give one such as 'float32'")
    return dtype
