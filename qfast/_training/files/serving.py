"""Turns a model's policies into the groups of compressed-tensors, or says why it cannot."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from qfast._ops.codes.packed import Packed
from qfast._plan.dtypes import dtype_name
from qref._formats import display_name

from ..casts.quantizer import Quantizer
from ..simulate.policies.policy import Policy
from ..simulate.policies.rules import label
from ..text_table import printable
from .layouts.blocks import FLOATS, Tensors
from .layouts.compressed_read import DENSE, MIXED, MX, NVFP4
from .layouts.compressed_write import (
    Written,
    check_weight_format,
    readers_rule,
    write_input,
    write_weight,
)
from .layouts.names import looks_quantized
from .scales import Scales

_HELD_FIELDS = ("input", "weight", "ops", "skip", "hadamard_seed")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@contextmanager
def _refusing(name: str, module: nn.Module) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"the compressed-tensors layout cannot hold {label(name, module)}: {error}. Change "
            "that module's policy, or use layout='qfast'"
        ) from None


def linear_layers(model: nn.Module, policies: dict[nn.Module, Policy]) -> dict[str, Policy]:
    """The layers that the policies round, by name. Anything else that they round is refused."""
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        policy = policies.get(module)
        if policy is not None and policy.rotation is not None and policy.weight is not None:
            raise ValueError(
                f"no layout holds the weights of {label(name, module)}, which are rounded after a "
                "rotation. Leave rotation out, or save the unrounded model and call save_policies"
            )
        with _refusing(name, module):
            if isinstance(module, Quantizer):
                raise ValueError("it has no place for a Quantizer")
            if policy is None or not _is_rounded(module, policy):
                continue
            if policy.weight is not None:
                check_weight_format(policy.weight.fmt, module.get_parameter("weight").shape[1])
        layers[name] = policy
    if not layers:
        raise ValueError("the policies give no linear layer a `weight` or an `input` cast")
    return layers


def _is_rounded(module: nn.Module, policy: Policy) -> bool:
    names = [field.name for field in fields(policy) if field.name not in _HELD_FIELDS]
    if dropped := [name for name in names if getattr(policy, name) is not None]:
        raise ValueError(f"it has `weight` and `input`, and would drop {', '.join(dropped)}")
    if policy.input is None and policy.weight is None:
        return False
    if policy.input is not None and (ops := {"attention", "matmul"} & {*policy.ops}):
        raise ValueError(f"it rounds only linear layers, but ops has {min(ops)!r}")
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        if "linear" in policy.ops and "weight" not in dict(module.named_parameters(recurse=False)):
            raise ValueError("its weight is computed on each call")
        return "linear" in policy.ops
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm):
        return False
    kinds = {"linear", "conv"}
    if isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
        kinds = {"conv"}
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        kinds = {"recurrent"}
    # A parameter with one long dimension, such as a class token, is not a matrix.
    shapes = [p.shape for p in module.parameters(recurse=False)]
    has_matrix = any(sum(size > 1 for size in shape) > 1 for shape in shapes)
    if kinds & {*policy.ops} and (has_matrix or kinds == {"conv"}):
        raise ValueError("it rounds only torch.nn.Linear layers")
    return False


class Groups:
    """Collects the layers' tensors, and the configuration that describes them."""

    def __init__(self, model: nn.Module, scales: Scales, dtype: str) -> None:
        self._model, self._scales, self._dtype = model, scales, dtype
        self._targets: dict[str, list[str]] = defaultdict(list)  # by the group's JSON
        self._wide: list[str] = []  # layers whose scales are wider than the model's dtype
        self._plain: list[str] = []  # NVFP4 layers that no global scale fits
        self.tensor_scales: dict[str, float] = {}
        self.warnings: dict[str, None] = {}

    def add(self, name: str, policy: Policy, packed: Packed | None) -> Tensors:
        """The layer's tensors, less any bias."""
        module = self._model.get_submodule(name)
        weight, prefix = module.get_parameter("weight"), f"{name}." if name else ""
        group: dict[str, Any] = {"format": DENSE, "weights": None}
        tensors: dict[str, Tensor] = {"weight": weight}
        with _refusing(name, module):
            if packed is None and policy.weight is not None:
                raise ValueError("the batch did not reach it")
            if packed is not None and dtype_name(weight.dtype) != self._dtype:
                raise ValueError(
                    f"it is {dtype_name(weight.dtype)}, and a reader would decode it to the "
                    f"model's {self._dtype}"
                )
            if own := [key for key, x in module.state_dict().items() if looks_quantized(key, x)]:
                raise ValueError(f"a reader would take its own {own[0]} for part of the scheme")
            if packed is not None and (written := write_weight(packed.to("cpu"))) is not None:
                group = {"format": written.format, "weights": written.arguments}
                tensors = written.tensors
                self._note(name, f"{prefix}weight", packed, written)
            elif packed is not None:
                tensors = {"weight": packed.unpack()}
                self._plain.append(name)
            if policy.input is not None:
                cast = self._scales.for_input(name, policy.input)
                group["input_activations"], more = write_input(cast, weight.shape[1], weight.dtype)
                tensors |= more
                if (rule := readers_rule(cast.fmt)) is not None:
                    self._warn(
                        f"the layout does not say how the scales of inputs in "
                        f"{display_name(cast.fmt)} are found, and compressed-tensors uses the rule "
                        f"{rule!r}. Simulate with that rule to see what it will compute"
                    )
        if group != {"format": DENSE, "weights": None}:
            self._targets[json.dumps(group)].append(name)
        return {prefix + key: x for key, x in tensors.items()}

    def _note(self, name: str, key: str, packed: Packed, written: Written) -> None:
        scale = written.tensors["weight_scale"]
        if scale.dtype in FLOATS and scale.itemsize > packed.dtype.itemsize:
            self._wide.append(name)
        if written.format in (NVFP4, *MX.values()) and packed.dtype != torch.bfloat16:
            self._warn(
                f"transformers decodes {written.format} to bfloat16, so it cannot run this "
                f"{dtype_name(packed.dtype)} model as it was simulated. Convert the model first"
            )
            if packed.tensor_scale is not None:
                self.tensor_scales[key] = float(packed.tensor_scale)

    def _warn(self, message: str) -> None:
        self.warnings[message] = None

    def config(self) -> dict[str, Any]:
        # With dequantize=True, transformers decodes every layer as the first group says.
        groups = [json.loads(group) | {"targets": names} for group, names in self._targets.items()]
        groups.sort(key=lambda group: group["weights"] is None)
        self._judge(len({json.dumps(g["weights"]) for g in groups if g["weights"] is not None}))
        rounded = {name for group in groups for name in group["targets"]}
        modules = self._model.named_modules(remove_duplicate=False)
        ignore = [name for name, m in modules if isinstance(m, nn.Linear) and name not in rounded]
        if len(groups) == 1:
            groups[0]["targets"] = ["Linear"]
        formats = {group["format"] for group in groups} or {DENSE}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else MIXED,
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": ignore,
        }

    def _judge(self, schemes: int) -> None:
        if self._wide:
            layer = self._model.get_submodule(self._wide[0])
            dtype = dtype_name(layer.get_parameter("weight").dtype)
            cause = (
                f"transformers rounds weights' scales to the model's {dtype}, which does not hold "
                f"those of {label(self._wide[0], layer)}"
            )
            advice = f"Give the format scale={dtype!r}"
            if schemes > 1:
                raise ValueError(
                    f"{cause}, so the weights of a mix of formats would change. {advice}, or use "
                    "layout='qfast'"
                )
            self._warn(
                f"{cause}. {advice}, or load with quantization_config="
                "CompressedTensorsConfig(dequantize=True), which keeps them"
            )
        if self._plain:
            self._warn(
                f"{printable(', '.join(self._plain))}: saved rounded but not packed, since no "
                "global scale makes a reader of NVFP4 get the same values. To have them packed, "
                "give their casts a tensor_scale that is a power of two"
            )
