"""Low-bit weights, block-scaled fp8 and quantising epilogues, each beside the strongest peer, on drawn layers.

The groups that are compared with Humming and DeepGEMM are left out unless those are installed, with CUDA_HOME set:

    pip install humming-kernels==0.1.21.post1 sgl-deep-gemm==0.1.4.post1 apache-tvm-ffi==0.1.11
"""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate, islice, pairwise
from typing import Any

import torch
import workloads
from harness import Case, run, target

import gemmery

EACH = 12  # shapes in a group
FEW, MANY, LARGE = (1, 64), (65, 8192), (257, 8192)  # of M
BLOCK = 128  # the peers take only whole blocks of N and K, and of a group's rows
BF16_ERROR, FP8_ERROR = 2.5e-3, 2.7e-2  # of rounding a weight and a result; of rounding a result to e4m3
HUMMING = {
    "i4/128": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
Sizes = tuple[int, int, int]


def draw(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def shapes(seed: int, band: tuple[int, int], count: int = EACH) -> list[Sizes]:
    drawn = workloads.drawn(random.Random(f"low-bit {seed} {band}"), *band)
    return list(islice(((m, n, k) for m, n, k in drawn if not n % BLOCK and not k % BLOCK), count))


def weight(floats: Any, format: str) -> Any:
    """As B."""
    return gemmery.quantize(floats, format).prepare().mT


@cache
def prepared(format: str) -> str:
    return str(weight(draw(BLOCK, BLOCK), format).format)


def exact(a: Any, b: Any, **_: Any) -> Any:
    left, right = (each.dequantize() if isinstance(each, gemmery.Quantized) else each for each in (a, b))
    return left.double() @ right.double()


def ours(a: Any, b: Any, out: Any, workspace: Any, **_: Any) -> Any:
    return gemmery.gemm(a, b, out=out, workspace=workspace)


def weights_only(
    group: str, format: str, sizes: Sizes, peer: str, make_peer: Callable[[Any, int], Any], inputs: str = "bf16"
) -> Case:
    """`make_peer` takes the weight's floats and M, and gives a function of the input and the output."""
    m, n, k = sizes

    def make() -> dict[str, Any]:
        floats, a = draw(n, k), draw(m, k) if inputs == "bf16" else gemmery.quantize(draw(m, k), inputs)
        return {"a": a, "b": weight(floats, format), "out": draw(m, n), "peer": make_peer(floats, m)}

    dtype = f"{inputs} x {prepared(format)}" + ":bf16" * (inputs != "bf16")
    problem = gemmery.Problem(m, n, k, dtype=dtype, target=target())
    peers = {peer: lambda a, out, peer, **_: peer(a, out)}
    return Case(f"{inputs} x {format} {m}x{n}x{k}", group, problem, make, ours, peers, exact, BF16_ERROR)


def humming(format: str, floats: Any, m: int, fp8: bool = False) -> Any:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    inputs = {"dtype": "float8e4m3"} if fp8 else None
    layer = HummingLayer(*floats.shape, dict(HUMMING[format]), inputs, torch_dtype=floats.dtype).cuda()
    layer.load_from_unquantized(floats)
    layer.transform()
    # It compiles every row of the table that it is given.
    rows = [row for row in get_heuristics_config(layer.humming_config) if row[0] < m <= row[1]]
    if fp8:
        return lambda a, out: layer(a.data, outputs=out, input_scale=a.scales, tuning_config=rows)
    return lambda a, out: layer(a, outputs=out, tuning_config=rows)


def our_mxfp4(floats: Any, m: int) -> Any:
    b = weight(floats, "mxfp4")
    return lambda a, out: gemmery.gemm(a, b, out=out)


def cublas(floats: Any, m: int) -> Any:
    return lambda a, out: torch.mm(a, floats.T, out=out)


def block_scaled(sizes: Sizes, rows: list[int] | None = None) -> Case:
    """`rows` has each group's."""
    import deep_gemm

    deep_gemm.set_pdl(True)
    (m, n, k), ends = sizes, list(accumulate(rows or ()))

    def make() -> dict[str, Any]:
        a = gemmery.quantize(draw(m, k), "e4m3/128")
        w = gemmery.quantize(draw(*[len(ends)] * bool(ends), n, k), "e4m3/128x128")
        by_columns = a.scales.new_empty(k // BLOCK, -(-m // 4) * 4).T[:m].copy_(a.scales)  # as DeepGEMM's TMA needs
        made = {"a": a, "b": w.prepare().mT, "out": draw(m, n), "peer": ((a.data, by_columns), (w.data, w.scales))}
        if rows:
            made["offsets"] = a.scales.new_tensor(ends, dtype=torch.int32)
            made["peer_ids"] = torch.repeat_interleave(a.scales.new_tensor(rows, dtype=torch.int64)).int()
        return made

    def theirs(out: Any, peer: Any, peer_ids: Any = None, **_: Any) -> Any:
        if rows:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*peer, out, peer_ids, compiled_dims="nk")
        else:
            deep_gemm.fp8_gemm_nt(*peer, out, compiled_dims="nk")
        return out

    def grouped(a: Any, b: Any, out: Any, offsets: Any, workspace: Any, **_: Any) -> Any:
        return gemmery.grouped_gemm(a, b, offsets=offsets, out=out, workspace=workspace)

    def exact_groups(a: Any, b: Any, **_: Any) -> Any:
        return torch.cat([exact(a[start:end], b[at]) for at, (start, end) in enumerate(pairwise([0, *ends]))])

    dtype = f"e4m3/128 x {prepared('e4m3/128x128')}"
    problem = gemmery.Problem(m, n, k, dtype=dtype, groups=len(ends) or None, target=target())
    if rows:
        name = f"fp8 {m}x{n}x{k} in {len(rows)}"
        return Case(name, "fp8-grouped", problem, make, grouped, {"DeepGEMM": theirs}, exact_groups)
    return Case(f"fp8 {m}x{n}x{k}", "fp8-dense", problem, make, ours, {"DeepGEMM": theirs}, exact)


def expert_layers(seed: int) -> Iterator[tuple[Sizes, list[int]]]:
    chance = random.Random(f"low-bit experts {seed}")
    while True:
        groups, usual = chance.choice([8, 16, 32, 64, 128]), workloads.between(chance, 1, 16)
        rows = [BLOCK * max(round(usual * chance.uniform(0.5, 1.5)), 1) for _ in range(groups)]
        n, k = (workloads.between(chance, 768, 8192) // BLOCK * BLOCK for _ in range(2))
        if sum(rows) * n * k <= 6e11 and groups * n * k <= 6e8:
            yield (sum(rows), n, k), rows


def quantising(sizes: Sizes) -> Case:
    m, n, k = sizes

    def make() -> dict[str, Any]:
        out = draw(m, n)
        return {"a": draw(m, k), "b": draw(n, k).T, "out": out, "codes": gemmery.quantize(out * 0, "e4m3/128")}

    return Case(
        f"to e4m3/128 {m}x{n}x{k}",
        "quantising",
        gemmery.Problem(m, n, k, dtype="bf16", out_dtype="e4m3/128", target=target()),
        make,
        lambda a, b, codes, workspace, **_: gemmery.gemm(a, b, out=codes, workspace=workspace),
        {"to bf16": lambda a, b, out, **_: gemmery.gemm(a, b, out=out)},
        exact,
        FP8_ERROR,
    )


def cases(seed: int) -> list[Case]:
    few, many, large = (shapes(seed, band) for band in (FEW, MANY, LARGE))
    found = [
        weights_only(f"{format}-{label}", format, sizes, "Humming", partial(humming, format))
        for format in (HUMMING if find_spec("humming") else ())
        for label, band in (("few", few), ("many", many))
        for sizes in band
    ]
    for sizes in few[::2] + many[::2] if find_spec("humming") else ():
        peer = partial(humming, "i4/128", fp8=True)
        found.append(weights_only("fp8-i4", "i4/128", sizes, "Humming", peer, "e4m3/row"))
    for format in ("nvfp4", "i4/32"):
        found += [weights_only(format, format, sizes, "our mxfp4", our_mxfp4) for sizes in few[::2] + many[::2]]
    formats = ("i8/row", "e4m3/row", "i8/128") * EACH
    found += [weights_only("8-bit", *pair, "cuBLAS", cublas) for pair in zip(formats, large, strict=False)]
    if find_spec("deep_gemm"):
        found += [*map(block_scaled, large), *(block_scaled(*one) for one in islice(expert_layers(seed), EACH // 2))]
    return found + list(map(quantising, few[::2] + many[::2]))


if __name__ == "__main__":
    run(__doc__, cases)
