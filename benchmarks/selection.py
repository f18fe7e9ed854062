"""How near the cost model's own choice comes to the best instance, on problems that took no part in its fit."""

from dataclasses import replace
from typing import Any

import grouped
import problems
import torch
from fitting import Efficiency
from harness import Case, family_of, measure, save, target

import gemmery
from gemmery._settings import Settings

# Each one's operands by their shapes, its numbers, and what it does to the product.
EPILOGUES: dict[str | None, Any] = {
    None: ({}, {}, lambda acc: acc),
    "bias_relu": ({"bias": "n"}, {}, lambda acc, bias: (acc + bias).relu()),
    "fastgelu": ({}, {}, lambda acc: torch.nn.functional.gelu(acc, approximate="tanh")),
    "gated": ({"d0": "mn", "d1": "mn"}, {}, lambda acc, d0, d1: acc * d0.sigmoid() + d1),
    "bilinear": ({"d": "mn"}, {"alpha": 0.5, "beta": 0.25}, lambda acc, d: 0.5 * acc + 0.25 * d),
}
BF16_ERROR = 2.0**-8


def case(kind: str, fields: problems.Fields) -> Case:
    name = "{m}x{n}x{k}".format_map(fields)
    if "groups" in fields:
        layer = grouped.case("plain", *(fields[size] for size in ("groups", "m", "n", "k")))
        return replace(layer, name=name, group=kind, peers={}, error=BF16_ERROR)
    epilogue = fields.get("epilogue")
    shapes, numbers, formula = EPILOGUES[epilogue]

    def make() -> dict[str, Any]:
        axes = {"a": "mk", "b": "nk", "out": "mn", **shapes}
        drawn = {
            name: torch.randn([fields[axis] for axis in axes[name]], device="cuda", dtype=torch.bfloat16)
            for name in axes
        }
        return drawn | {"b": drawn["b"].T}

    def ours(a: Any, b: Any, **others: Any) -> Any:
        operands = numbers | {name: others.pop(name) for name in shapes}
        return gemmery.gemm(a, b, epilogue=epilogue, operands=operands, **others)

    def exact(a: Any, b: Any, out: Any, **operands: Any) -> Any:
        return formula(a.double() @ b.double(), **{name: value.double() for name, value in operands.items()})

    return Case(name, kind, gemmery.Problem(**fields, target=target()), make, ours, {}, exact, BF16_ERROR)


if __name__ == "__main__":
    cases = [case(*drawn) for drawn in problems.held_out()]
    specs = {one.group: family_of(one.problem) for one in cases}
    catalog = gemmery.build(specs.values(), target(), out=Settings.current().cache_path / "benchmarks")
    results = []
    for one in cases:
        results.append(measure(one, catalog, most=len(catalog)))
        save(results)
    print(f"{torch.cuda.get_device_name()}: the untuned choice's speed over the best instance's")
    for group in (*specs, None):
        shares = [min(one.best_us / one.untuned_us, 1) for one in results if group in (None, one.group)]
        print(f"{group or 'all':12}{len(shares):4} shapes: {Efficiency.of(shares)}")
