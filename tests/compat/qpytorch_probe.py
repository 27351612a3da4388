"""A script for QPyTorch or QPyTorch+, which saves what many calls give.

Usage: qpytorch_probe.py PACKAGE FILE. It runs once on the real package, and once on the drop-in.
"""

import importlib
import inspect
import pkgutil
import sys

import torch
from torch import nn

FLOATS = [(1, 2), (2, 1), (4, 3), (5, 2), (5, 10), (6, 9), (8, 7), (3, 0)]
TABLE = torch.tensor([0.5, 0.125, 3.0, 1.0, 0.0, 0.5, 2.0])


def boundaries():
    """Every bfloat16 and a share of the float16 values, and the float32 next to each."""
    patterns = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
    ties = patterns[::37].view(torch.float16).float().view(torch.int32) + (1 << 12)
    centres = torch.cat([patterns.view(torch.bfloat16).float().view(torch.int32), ties])
    return torch.cat([centres, centres[::3] + 1, centres[::3] - 1]).view(torch.float32)


def blocks():
    """Multiples of 2^-7, so that ties are many and the package's own sums are exact."""
    draws = torch.randint(-255, 256, (6, 7, 8), generator=torch.Generator().manual_seed(0))
    return (
        draws / 128 * torch.tensor([2.0**-20, 1, 4, 1, 1, 2.0**-3])[:, None, None].clamp(min=0.125)
    )


def roundings(name, quant):
    x, results = boundaries(), {}
    for exp, man in [*FLOATS, (8, 23)]:
        results["float", exp, man] = quant.float_quantize(x, exp, man, "nearest")
    for options in [(8, 4), (8, 8, True, True), (2, 1), (16, 0), (4, -3), (8, 4, False)]:
        results["fixed", *options] = quant.fixed_point_quantize(x, *options, rounding="nearest")
    for wl in (2, 5, 8):
        for dim in (-1, 0, 1, 2):
            results["block", wl, dim] = quant.block_quantize(blocks(), wl, dim, "nearest")
    if name == "qtorch":
        return results
    for options in [(8, 0), (8, 1), (7, 2), (16, 1), (9, 3), (8, 2, 4.0), (8, 1, 0.3)]:
        results["posit", *options] = quant.posit_quantize(x, *options)
    for function in ("posit_sigmoid", "posit_tanh", "posit_tanh_enhanced"):
        for nsize in (8, 16):
            results["activation", function, nsize] = getattr(quant, function)(x, nsize)
    results["table", "new"] = quant.new_format_quantize(x)
    results["table", "act"] = quant.act_format_quantize(x, 4.0)
    results["table", "own"] = quant.configurable_table_quantize(x, TABLE)
    results["hints", "given"] = quant.configurable_table_quantize_rounding_hint(
        x, TABLE, TABLE.flip(0), 0.3
    )
    results["hints", "geomean"] = quant.configurable_table_quantize_geomean(
        x, TABLE.sort().values[1:]
    )
    return results


class Stack(nn.Sequential):
    pass


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        relu = nn.ReLU()
        self.features = nn.Sequential(
            nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.MaxPool1d(2)
        )
        self.shared = nn.Sequential(nn.Linear(3, 5), relu, nn.Linear(5, 5), relu, nn.Linear(5, 5))
        self.others = nn.ModuleDict({"0": nn.Linear(5, 5), "stack": Stack(nn.Linear(5, 5))})
        self.head = nn.Linear(20, 3)

    def forward(self, x):
        x = self.others["stack"](self.others["0"](self.shared(self.features(x))))
        return self.head(x.flatten(1))


def training(package, quant, auto_low, optim):
    """In formats and ranges where the package rounds only once."""
    number, results = package.FloatingPoint(8, 4), {}
    x = torch.randn(6, 2, 8, generator=torch.Generator().manual_seed(1))
    options = (
        ["conv", "linear", "activation", "normalization", "pool"],
        number,
        number,
        "nearest",
        "nearest",
    )

    def bits(man):
        return lambda t: quant.float_quantize(t, 8, man, "nearest")

    for kind, inner in (("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True})):
        model = auto_low.sequential_lower(Network(), *options) if kind == "SGD" else Network()
        if kind == "Adam":
            auto_low.lower(model, *options)
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.05, **inner)
        optimizer = optim.OptimLP(optimizer, bits(3), 1 / 1000, bits(2), bits(5), bits(9))
        for _ in range(4):
            optimizer.zero_grad()
            (1000 * (model(x) - 1).square().mean()).backward()
            optimizer.step()
        results[kind] = dict(model.state_dict())

    fixed, leaf = package.FixedPoint(4, 2), (2 * blocks()).requires_grad_()
    for backward in (fixed, None):
        for zeroes in (False, True):
            function = quant.quantizer(fixed, backward, "nearest", "nearest", zeroes, [torch.neg])
            (gradient,) = torch.autograd.grad(function(leaf), leaf, blocks().flip(0))
            results[f"quantizer {backward} {zeroes}"] = {"gradient": gradient + 0}
    for module in (name for name in package.__all__ if "Tanh" in name):
        (gradient,) = torch.autograd.grad(y := getattr(package, module)()(leaf), leaf, blocks())
        results[module] = {"value": y.detach(), "gradient": gradient}
    return results


def interface(package):
    """Each submodule's public names, with their parameters and defaults."""
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [package, *(importlib.import_module(info.name) for info in found)]
    return {
        f"{module.__name__.removeprefix(package.__name__)}:{name}": [
            (p.name, repr(p.default))
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in modules
        for name in module.__all__
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    name = sys.argv[1]
    parts = [importlib.import_module(name + part) for part in ("", ".quant", ".auto_low", ".optim")]
    layers = importlib.import_module(f"{name}.auto_low.auto_low").LAYERS_TYPES
    saved = {
        "file": parts[0].__file__,
        "roundings": roundings(name, parts[1]),
        "training": training(*parts),
        "interface": interface(parts[0]),
        "layers": {
            kind: sorted({cls.__name__ for cls in classes}) for kind, classes in layers.items()
        },
    }
    torch.save(saved, sys.argv[2])
