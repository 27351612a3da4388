"""The names of the files that `save_model` writes, and the one that lists them."""

from typing import Any

from . import policies
from .containers import WEIGHTS
from .documents import check_header, mapping, naming, read_json, sequence, text, with_keys
from .folder import Folder

MANIFEST, CONFIG, GENERATION = "qfast.json", "config.json", "generation_config.json"
SCALES = "qfast-scales.safetensors"
# In the order in which they are put in place. Without the last, transformers reads none of them.
FILES = (MANIFEST, policies.FILE, SCALES, GENERATION, WEIGHTS, CONFIG)
LAYOUTS = ("compressed-tensors", "qfast")
MARK = {"format": "pt", "writer": "qfast"}  # the metadata of a safetensors file

_KIND, _VERSION = "qfast model", 1


def new_manifest(layout: str, files: list[str], **more: Any) -> dict[str, Any]:
    return {"kind": _KIND, "version": _VERSION, "layout": layout, "files": files} | more


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    if not folder.has(MANIFEST):
        return None
    path = folder.file(MANIFEST)
    manifest = read_json(path)
    with naming(path):
        check_header(manifest, _KIND, _VERSION)
        required = ("kind", "version", "layout", "files", "tied")
        with_keys(manifest, required, ("packed", "tensor_scales", "plain"))
        if text(manifest["layout"]) not in LAYOUTS:
            raise ValueError(f"unknown layout {manifest['layout']!r}")
        names = [*sequence(manifest["files"]), *sequence(manifest.get("plain", []))]
        for name in (*names, *mapping(manifest["tied"]).values()):
            text(name)
        if any(type(t) is not float for t in mapping(manifest.get("tensor_scales", {})).values()):
            raise ValueError("tensor_scales must be numbers")
    return manifest
