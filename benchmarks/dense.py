"""The dense suite, bf16 as a PyTorch Linear has it, beside the faster of cuBLAS and cuBLASLt."""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Case, run, target

import gemmery


def make(m: int, n: int, k: int) -> dict[str, Any]:
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    return {"a": draw(m, k), "b": draw(n, k).T, "out": draw(m, n)}


def blas(library: str, a: Any, b: Any, out: Any) -> Any:
    torch.backends.cuda.preferred_blas_library(library)
    return torch.mm(a, b, out=out)


def case(name: str, group: str, m: int, n: int, k: int) -> Case:
    return Case(
        name,
        group,
        gemmery.Problem(m, n, k, dtype="bf16", target=target()),
        partial(make, m, n, k),
        gemmery.gemm,
        {library: partial(blas, library) for library in ("cublas", "cublaslt")},
        lambda a, b, out: a.double() @ b.double(),
    )


if __name__ == "__main__":
    with Path(__file__).with_suffix(".csv").open() as file:
        rows = list(csv.DictReader(file))
    run(__doc__, [case(row["name"], row["group"], int(row["m"]), int(row["n"]), int(row["k"])) for row in rows])
