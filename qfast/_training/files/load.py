"""`load_weights`."""

from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from torch import Tensor

from qfast._plan.dtypes import dtype_name

from .containers import (
    INDEX,
    WEIGHTS,
    only_model,
    read_file,
    read_safetensors,
    read_shards,
    shards_of,
)
from .documents import PathLike, as_path, mapping, naming, read_json
from .folder import Folder
from .layouts.blocks import FLOATS, Tensors
from .layouts.compressed_read import read_compressed
from .layouts.names import OF_ACTIVATIONS, OF_WEIGHTS, looks_like_codes
from .layouts.own import read_own
from .layouts.vendors import read_fp8, read_gpt_oss, read_modelopt
from .manifest import CONFIG, MANIFEST, SCALES, read_manifest
from .policies import read_dtype

_READERS: dict[str, Callable[..., None]] = {
    "compressed-tensors": read_compressed,
    "mxfp4": read_gpt_oss,
    "fp8": read_fp8,
    "modelopt": read_modelopt,
}
_MODELOPT = "hf_quant_config.json"


def load_weights(folder: PathLike) -> dict[str, Tensor]:
    """A checkpoint's `state_dict`, on the CPU, with each quantized weight as an ordinary tensor.

    It reads what `save_model` writes, plain safetensors, the layouts of compressed-tensors,
    gpt-oss, DeepSeek and NVIDIA ModelOpt, and GGUF, whole or in shards. `folder` may also be the
    path of one file. It runs no code from the files, and reads nothing outside the folder but the
    blobs that a snapshot in Hugging Face's cache links to.
    """
    path = as_path(folder)
    if not path.exists():
        raise FileNotFoundError(
            f"there is no folder {path}. For a model on the Hub, give the result of "
            "huggingface_hub.snapshot_download"
        )
    place = Folder(path if path.is_dir() else path.parent)
    names = place.names()
    has_safetensors = any(name.endswith(".safetensors") or name == INDEX for name in names)
    if path.is_dir() and not has_safetensors and MANIFEST not in names:
        return read_shards(place, only_model(place, ".gguf"))
    if path.suffix == ".gguf" and not path.is_dir():
        return read_shards(place, shards_of(path.name))
    manifest = read_manifest(place)
    if manifest is not None and not (path.is_dir() or path.name == WEIGHTS):
        manifest = None
    for name in () if manifest is None else manifest["files"]:
        if name == SCALES:
            read_file(place.file(name, MANIFEST))
        elif name == CONFIG or (name == WEIGHTS and not place.has(INDEX)):
            place.file(name, MANIFEST)
    stored = read_safetensors(place) if path.is_dir() else read_shards(place, shards_of(path.name))
    tensors = dict(stored)
    if manifest is not None and manifest["layout"] == "qfast":
        with naming(place.path / MANIFEST):
            read_own(tensors, manifest.get("packed"))
    else:
        notes = manifest or {}
        plain = {name: tensors.pop(name) for name in notes.get("plain", ()) if name in tensors}
        _decode(place, tensors, notes.get("tensor_scales", {}))
        tensors |= plain
    # A tensor that is mapped from its file would change with that file.
    tensors = {name: x.clone() if x is stored.get(name) else x for name, x in tensors.items()}
    for name, source in ({} if manifest is None else manifest["tied"]).items():
        if source not in tensors:
            raise ValueError(f"{brief(source)}, which {MANIFEST} names, is missing from {path}")
        tensors.setdefault(name, tensors[source])
    return tensors


def _decode(place: Folder, tensors: Tensors, tensor_scales: dict[str, float]) -> None:
    config = read_json(place.file(CONFIG)) if place.has(CONFIG) else {}
    other = read_json(place.file(_MODELOPT)) if place.has(_MODELOPT) else None
    with naming(place.path):
        inner = mapping(config.get("text_config") or {})
        found = [each.get("quantization_config") for each in (config, inner)]
        scheme: Any = found[0] or found[1] or config.get("compression_config")
        if not scheme and other is not None:
            scheme = mapping(other.get("quantization", other)) | {"quant_method": "modelopt"}
        if scheme:
            method = mapping(scheme).get(
                "quant_method", "modelopt" if "quant_algo" in scheme else None
            )
            if not isinstance(method, str) or method not in _READERS:
                raise ValueError(
                    f"unknown quant_method {brief(method)}. qfast reads {', '.join(_READERS)}"
                )
            names = [each.get(key) for each in (config, inner) for key in ("dtype", "torch_dtype")]
            dtype = read_dtype(next(filter(None, names), "float32"))
            if dtype not in FLOATS:
                raise ValueError(f"{CONFIG} gives the model the dtype {dtype_name(dtype)}")
            options = {"tensor_scales": tensor_scales} if method == "compressed-tensors" else {}
            _READERS[method](tensors, scheme, dtype, **options)
            for name in [name for name in tensors if OF_ACTIVATIONS.search(name)]:
                del tensors[name]
        _check_all_decoded(tensors, bool(scheme))


def _check_all_decoded(tensors: Tensors, has_scheme: bool) -> None:
    """Codes that were taken for values would be a silent wrong answer."""
    for name, x in tensors.items():
        if looks_like_codes(name, x) or (has_scheme and OF_WEIGHTS.search(name)):
            cause = "its scheme does not explain" if has_scheme else f"no {CONFIG} has a scheme for"
            raise ValueError(f"{cause} {name}, which is {dtype_name(x.dtype)} {list(x.shape)}")
