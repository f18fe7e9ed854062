"""E = alpha A B + beta D in f16: build a few instances, list those that support the problem, and run the best.

The best is the cost model's choice, or with --time=1 on a GPU the fastest.
"""

import math
import tempfile

import numpy as np
from common import add_sizes, check, make_parser, print_time, run, uniform

import gemmery

SPEC = gemmery.Spec(dtypes="f16", epilogue="bilinear", tiles=[(64, 64, 64), (128, 128, 64), (128, 256, 64)])


def main() -> None:
    parser = make_parser(__doc__)
    add_sizes(parser)
    parser.add_argument("--alpha", type=float, default=0.5)
    parser.add_argument("--beta", type=float, default=2.0)
    args = parser.parse_args()
    device = gemmery.device_info(args.device)
    a, b, d = uniform(args.M, args.K), uniform(args.N, args.K).T, uniform(args.M, args.N)
    operands = {"alpha": args.alpha, "beta": args.beta, "d": d}

    with tempfile.TemporaryDirectory() as folder:
        catalog = gemmery.build(SPEC, device.target, out=folder)
        problem = gemmery.Problem(
            args.M, args.N, args.K, epilogue="bilinear", target=device.target, compute_units=device.compute_units
        )
        print(*catalog.explain(problem), sep="\n")

        def plan(name: str) -> gemmery.Plan:
            return gemmery.plan(
                a, b, epilogue="bilinear", operands=operands, catalog=catalog, instance=name, device=device.name
            )

        best = catalog.select(problem)
        if args.time and not device.simulated:
            timings = [plan(instance.name).measure() for instance in catalog.candidates(problem)]
            print(*timings, sep="\n")
            best = min(timings, key=lambda timing: timing.seconds or math.inf).instance
        print(f"best instance: {best.name} on {device.name}")
        chosen = plan(best.name)
        e = chosen(a, b)

        if args.verify:
            check(e, args.alpha * (a.astype(np.float32) @ b.astype(np.float32)) + args.beta * d.astype(np.float32))
        if args.time:
            print_time(chosen)


if __name__ == "__main__":
    run(main)
