"""Reads the tensors of safetensors and GGUF files, whole or in shards."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..text_table import printable
from .documents import mapping, naming, optional, read_json, text
from .folder import Folder

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.safetensors|\.gguf)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_safetensors(folder: Folder) -> dict[str, Tensor]:
    """The tensors may be mapped from their files."""
    if not folder.has(INDEX):
        names = [WEIGHTS] if folder.has(WEIGHTS) else only_model(folder, ".safetensors")
        return _joined({name: read_file(folder.file(name)) for name in names})
    index = read_json(folder.file(INDEX))
    with naming(f"{folder.path / INDEX}: weight_map"):
        places = {key: text(name) for key, name in mapping(index.get("weight_map")).items()}
        if not places:
            raise ValueError("it is empty")
    names = sorted(set(places.values()))
    if folder.has(WEIGHTS) and WEIGHTS not in names:
        if set(names) & set(folder.names()):
            raise ValueError(f"{folder.path} has both {WEIGHTS} and {INDEX}. Remove the stale one")
        return read_file(folder.file(WEIGHTS))  # transformers leaves an index whose shards are gone
    paths = {name: folder.file(name, INDEX) for name in names}
    shards = {name: read_file(path) for name, path in paths.items()}
    for key, name in places.items():
        if key not in shards[name]:
            raise ValueError(printable(f"{paths[name]} lacks {key}, which {INDEX} puts there"))
    return _joined(shards)


def read_file(path: Path) -> dict[str, Tensor]:
    safetensors = optional("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise _damaged(path, "safetensors", error) from None


def only_model(folder: Folder, suffix: str) -> list[str]:
    """The names of the files of the one model that has this suffix."""
    names = folder.names()
    models = {tuple(shards_of(name)) for name in names if name.endswith(suffix)}
    if len(models) > 1:
        found = printable(", ".join(sorted(each[0] for each in models)))
        raise ValueError(f"{folder.path} has several models: {found}. Give the path of one")
    if models:
        return list(models.pop())
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise ValueError(
            f"{printable(str(folder.path / pickles[0]))} is a pickle, which can run code, so it is "
            "not read. Save the model as safetensors"
        )
    raise FileNotFoundError(
        f"{folder.path} has no {WEIGHTS}, and no other safetensors or GGUF file"
    )


def shards_of(name: str) -> list[str]:
    """The names of all the shards, if `name` is that of one."""
    match = _SHARD.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[3]}{match[4]}" for i in range(int(match[3]))]


def read_shards(folder: Folder, names: list[str]) -> dict[str, Tensor]:
    paths = {name: folder.file(name) for name in names}
    if names[0].endswith(".gguf"):
        return _joined({name: _read_gguf(path, len(names)) for name, path in paths.items()})
    return _joined({name: read_file(path) for name, path in paths.items()})


def _read_gguf(path: Path, shards: int) -> dict[str, Tensor]:
    gguf = optional("gguf")
    try:
        reader = gguf.GGUFReader(path)
        split = reader.get_field("split.count")
        count = 1 if split is None else max(split.contents(), 1)
    except (ValueError, IndexError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise _damaged(path, "GGUF", error) from None
    tensors = {}
    with naming(path):
        if count != shards:
            raise ValueError(f"it is one of {count} shards, but its name says {shards}")
        if reader.byte_order != "I":
            raise ValueError("it has the other byte order. Run gguf-convert-endian on it")
        for tensor in reader.tensors:
            values = tensor.data
            if values.dtype == np.uint8:
                try:
                    values = gguf.quants.dequantize(values, tensor.tensor_type)
                except NotImplementedError:
                    raise ValueError(
                        f"{tensor.name} is in {tensor.tensor_type.name}, which gguf cannot decode"
                    ) from None
            # In GGUF the fastest dimension comes first.
            tensors[tensor.name] = torch.from_numpy(np.array(values)).reshape(
                tensor.shape.tolist()[::-1]
            )
    return tensors


def _joined(shards: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    places: dict[str, str] = {}
    for name, tensors in shards.items():
        for key in tensors:
            if places.setdefault(key, name) != name:
                raise ValueError(printable(f"{key} is in both {places[key]} and {name}"))
    return {key: shards[name][key] for key, name in places.items()}


def _damaged(path: Path, container: str, error: Exception) -> ValueError:
    with path.open("rb") as file:
        is_pointer = file.read(23) == b"version https://git-lfs"
    if is_pointer:
        return ValueError(printable(f"{path} is only a Git LFS pointer. Run `git lfs pull`"))
    return ValueError(printable(f"{path} is truncated, or is not a {container} file: {error}"))
