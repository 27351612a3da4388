"""`save_model`."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qfast._ops.codes.packed import Packed
from qfast._plan.dtypes import dtype_name
from qfast._torch import is_plain
from qref._formats import check_choice

from ..simulate.policies.policy import Policies
from ..simulate.policies.rules import match, warn_of_overridden
from ..simulate.rounded import warn_if_rounded
from ..text_table import printable
from .containers import INDEX, WEIGHTS
from .documents import PathLike, as_path, json_bytes, naming, optional, read_json
from .folder import Folder, Writer, replace_save
from .layouts.blocks import Tensors
from .layouts.names import looks_quantized
from .layouts.own import write_own
from .manifest import (
    CONFIG,
    FILES,
    GENERATION,
    LAYOUTS,
    MANIFEST,
    MARK,
    SCALES,
    new_manifest,
    read_manifest,
)
from .policies import FILE, policies_json
from .scales import Scales
from .serving import Groups, linear_layers
from .weights import rounded, weights_to_save


def save_model(
    model: Module,
    policies: Policies,
    folder: PathLike,
    layout: str = "compressed-tensors",
    packed: Mapping[str, Packed] | None = None,
    batch: Any = None,
) -> None:
    """Write the model to `folder` as safetensors, with each weight packed as its policy says.

    The layout "compressed-tensors" is the one that transformers loads. "qfast" holds any format.
    `packed` has weights by name, as from `gptq`, which are written unchanged. `batch` shows how the
    model uses each weight, which only layers that are not torch's own need. Static, delayed and
    learned scales come from the model's simulation, which must then still be running.

    The model stays as it was. What the layout cannot hold raises ValueError before anything is
    written. An earlier save in `folder` is replaced as a whole, and other files are left alone.
    """
    path, layout = as_path(folder), check_choice("layout", layout, LAYOUTS)
    rules, matched = match(model, policies)
    by_module = {m: r.policy for m, r in matched.items() if r.policy is not None}
    if not isinstance(packed, Mapping | None):
        raise TypeError(f"packed must be a dict from names to Packed, got {type(packed).__name__}")
    optional("safetensors")
    contents: dict[str, bytes | Tensors] = {FILE: policies_json(policies)}
    layers = {} if layout == "qfast" else linear_layers(model, by_module)
    scales = Scales(model, by_module)
    tensors, config = _state_of(model), _config_of(model)
    weights, ready = weights_to_save(model, policies, by_module, packed or {}, batch)
    warn_of_overridden(model, rules, matched)
    advice = "Give gptq's result as packed=, or save the model in place of calling round_weights"
    warn_if_rounded(model, matched, advice, ready)
    results: dict[Tensor, Packed | Tensor] = dict(ready.items())
    held = set(tensors.values())
    for weight in weights:
        if weight.parameter not in held:
            raise ValueError(f"the model's state_dict() lacks {printable(weight.name)} as it is")
        if weight.parameter not in results:
            with naming(weight.name):
                resolved = scales.for_weight(weight)
            results[weight.parameter] = rounded(resolved)
    tied, messages = _tied(tensors), []
    if layout == "qfast":
        tensors = {name: x for name, x in tensors.items() if name not in tied}
        written = {name: results[x] for name, x in tensors.items() if x in results}
        tensors |= {name: x for name, x in written.items() if isinstance(x, Tensor)}
        coded = {name: x for name, x in written.items() if isinstance(x, Packed)}
        more: dict[str, Any] = {"packed": write_own(tensors, coded)}
        if (state := scales.state_dict()) is not None:
            contents[SCALES] = state
    else:
        _check_for_transformers(model, config, results)
        groups = Groups(model, scales, _dtype_of(model)["dtype"])
        plain = [name for name, x in tensors.items() if looks_quantized(name, x)]
        # transformers ties again what the model's class says, and needs a copy of anything else.
        retied = getattr(model, "all_tied_weights_keys", None) or {}
        tied = {
            name: source
            for name, source in retied.items()
            if name in tensors and tensors[name] is tensors.get(source) and source not in retied
            if name != source and tensors[name] not in results
        }
        for name, policy in layers.items():
            key = f"{name}.weight" if name else "weight"
            parameter = tensors.pop(key)
            tensors |= groups.add(name, policy, results.get(parameter))  # type: ignore[arg-type]
        tensors = {name: x for name, x in tensors.items() if name not in tied}
        if others := [name for name, x in tensors.items() if x in results]:
            raise ValueError(
                f"the compressed-tensors layout cannot hold {printable(others[0])}, which is "
                "rounded outside a torch.nn.Linear. Use layout='qfast'"
            )
        config = (config or _dtype_of(model)) | {"quantization_config": groups.config()}
        more = {"tensor_scales": groups.tensor_scales, "plain": plain}
        messages = list(groups.warnings)
    contents[WEIGHTS] = tensors
    if config is not None:
        contents[CONFIG] = json_bytes(config)
    if config is not None and hasattr(getattr(model, "generation_config", None), "to_json_string"):
        contents[GENERATION] = model.generation_config.to_json_string().encode()  # type: ignore[union-attr, operator]
    for message in messages:
        warnings.warn(message, stacklevel=2)
    replace_save(path, partial(_plan, path, contents, layout, {"tied": tied} | more))


def _state_of(model: Module) -> Tensors:
    state = dict(model.state_dict(keep_vars=True))
    for name, x in state.items():
        if not is_plain(x) or x.is_meta:
            raise ValueError(
                f"the model's state_dict() has {printable(name)}, which is not an ordinary tensor "
                "in memory. Gather or load the whole model, and leave out any extra state"
            )
    return state


def _tied(tensors: Tensors) -> dict[str, str]:
    """For each name of a tensor but its first, that first name."""
    first: dict[Tensor, str] = {}
    return {name: first[x] for name, x in tensors.items() if first.setdefault(x, name) != name}


def _dtype_of(model: Module) -> dict[str, Any]:
    """That of most of its weights, since some models keep a few in float32."""
    sizes: dict[torch.dtype, int] = {}
    for parameter in filter(torch.is_floating_point, model.parameters()):
        sizes[parameter.dtype] = sizes.get(parameter.dtype, 0) + parameter.numel()
    return {"dtype": dtype_name(max(sizes, key=sizes.__getitem__, default=torch.float32))}


def _config_of(model: Module) -> dict[str, Any] | None:
    """The configuration, if it is a model of transformers."""
    config: Any = getattr(model, "config", None)
    if not (hasattr(type(model), "config_class") and hasattr(config, "to_json_string")):
        return None
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            "the model was loaded quantized. Give an unquantized one the result of load_weights, "
            "or, if all its layers share one scheme, load it with dequantize=True"
        )
    written = json.loads(config.to_json_string())
    written.pop("transformers_weights", None)
    written.pop("torch_dtype", None)
    for inner in written.values():  # the parts of a model may each have a configuration
        if isinstance(inner, dict) and "model_type" in inner and inner.get("dtype"):
            inner |= _dtype_of(model)
    return written | _dtype_of(model) | {"architectures": [type(model).__name__]}


def _check_for_transformers(
    model: Any, config: dict[str, Any] | None, results: Mapping[Tensor, object]
) -> None:
    if config is None and hasattr(model, "save_pretrained") and hasattr(model, "config"):
        raise ValueError(
            f"{type(model).__name__} wraps the model, and changes the names of its weights. Give "
            "the model inside it, with any adapters merged"
        )
    if config is not None and getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        if getattr(head, "weight", None) in results:
            raise ValueError(
                "the head is rounded, but the configuration would tie it to the embedding again. "
                "Set model.config.tie_word_embeddings = False, or give the head the policy None"
            )


def _plan(
    path: Path, contents: dict[str, bytes | Tensors], layout: str, more: dict[str, Any]
) -> tuple[dict[str, Writer], list[str]]:
    """What to write in order, and the files that it replaces."""
    manifest = read_manifest(Folder(path))
    earlier = [name for name in FILES if manifest is not None and name in manifest["files"]]
    taken = {name for name in (*FILES, INDEX) if os.path.lexists(path / name)}
    if WEIGHTS in taken and _is_anothers(path / WEIGHTS):
        earlier = []
    if GENERATION in taken and GENERATION not in earlier:
        contents.pop(GENERATION, None)
    config = contents.get(CONFIG)
    is_anothers = CONFIG in taken and CONFIG not in earlier
    if is_anothers and isinstance(config, bytes) and _adds_to(json.loads(config), path / CONFIG):
        earlier.append(CONFIG)
    names = [name for name in FILES if name in contents or name == MANIFEST]
    for name in (INDEX, WEIGHTS, *names):
        if name in taken and name not in earlier:
            raise FileExistsError(
                f"{path / name} is not from save_model, which does not replace other files. "
                "Remove it, or give another folder"
            )
    contents[MANIFEST] = json_bytes(new_manifest(layout, names, **more))
    return {name: partial(_write, contents[name]) for name in names}, earlier


def _is_anothers(weights: Path) -> bool:
    safetensors = optional("safetensors")
    try:
        with safetensors.safe_open(weights, "pt") as file:
            return file.metadata() != MARK
    except safetensors.SafetensorError:  # it is damaged, and the manifest says whose it was
        return False


def _adds_to(config: dict[str, Any], path: Path) -> bool:
    """Whether the file is the model's own configuration, so that nothing in it would be lost."""
    try:
        found = read_json(path)
    except ValueError:
        return False
    derived = ("dtype", "torch_dtype", "architectures", "transformers_version")
    return all(config.get(key) == found[key] for key in found if key not in derived)


def _write(content: bytes | Tensors, path: Path) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    tensors, memory = {}, set()
    for name, x in content.items():
        x = x.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        tensors[name] = x.clone() if x.untyped_storage().data_ptr() in memory else x
        memory.add(x.untyped_storage().data_ptr())
    try:
        optional("safetensors.torch").save_file(tensors, path, metadata=MARK)
    except optional("safetensors").SafetensorError as error:
        raise OSError(f"cannot write {path.name} in {path.parent.parent}: {error}") from None
    # It writes metadata in a random order, and one model should always give the same bytes.
    start = b'{"__metadata__":' + json.dumps(MARK, separators=(",", ":")).encode()
    with path.open("rb+") as file:
        file.seek(8)
        if sorted(file.read(len(start))) == sorted(start):
            file.seek(8)
            file.write(start)
