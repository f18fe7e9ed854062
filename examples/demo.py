"""The whole factory with no GPU: build a gfx942 catalog, look up a problem, and run the choice in the simulator."""

import argparse
import time

import numpy as np
from common import check, run, uniform

import gemmery

M, N, K = 200, 384, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", default="build/demo", help="the catalog's folder (default: %(default)s)")
    folder = parser.parse_args().out

    print("1. Build: spec -> HIP source -> gfx942 code objects", flush=True)
    spec = gemmery.Spec(
        dtypes="f16",
        layouts="rcr",
        tiles=[(32, 64, 64), (64, 64, 64), (128, 128, 64)],
        epilogue="relu(acc + bias)",
        operands={"bias": "f16[n]"},
    )
    started = time.monotonic()
    catalog = gemmery.build(spec, targets="gfx942", out=folder)
    print(f"{len(catalog)} instances in {folder}, in {time.monotonic() - started:.1f} s")

    print(f"\n2. Look up relu(A B + bias) at {M}x{N}x{K}")
    problem = gemmery.Problem(m=M, n=N, k=K, dtype="f16", layout="rcr", epilogue="bias_relu", target="gfx942")
    print(*catalog.explain(problem), sep="\n")
    chosen = catalog.select(problem)

    print(f"\n3. Run {chosen.name} in the simulator", flush=True)
    a, b, bias = uniform(M, K), uniform(N, K).T, uniform(N)
    e = gemmery.gemm(
        a, b, epilogue="bias_relu", operands={"bias": bias}, catalog=catalog, instance=chosen.name, device="sim:gfx942"
    )
    check(e, np.maximum(a.astype(np.float32) @ b.astype(np.float32) + bias, 0))


if __name__ == "__main__":
    run(main)
