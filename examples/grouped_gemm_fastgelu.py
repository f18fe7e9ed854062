"""E[g] = fastgelu(A[g] B[g]) in f16, for groups of different shapes, in one launch.

python examples/grouped_gemm_fastgelu.py 512x4096x1024 1792x2048x2048 96x1024x4096 --time=1
"""

import numpy as np
from common import check, make_parser, print_choice, print_time, run, size, uniform

import gemmery

Shape = tuple[int, int, int]


def shape(text: str) -> Shape:
    m, n, k = map(size, text.lower().split("x"))
    return m, n, k


def main() -> None:
    parser = make_parser(__doc__)
    usual = [(70, 128, 64), (5, 256, 192), (200, 64, 128), (33, 96, 32)]
    parser.add_argument("shapes", nargs="*", type=shape, default=usual, metavar="MxNxK", help="one for each group")
    args = parser.parse_args()
    inputs = [uniform(m, k) for m, _, k in args.shapes]
    weights = [uniform(n, k).T for _, n, k in args.shapes]

    # For a single call, gemmery.grouped_gemm takes the same arguments and gives the outputs.
    plan = gemmery.plan(inputs, weights, epilogue="fastgelu", device=args.device)
    print_choice(plan, args.device)
    outputs = plan(inputs, weights)

    if args.verify:
        for a, b, e in zip(inputs, weights, outputs, strict=True):
            x = a.astype(np.float32) @ b.astype(np.float32)
            check(e, x * (1 + np.tanh(1.702 * x / 2)) / 2)  # x sigmoid(1.702 x), in a form that cannot overflow
    if args.time:
        print_time(plan)


if __name__ == "__main__":
    run(main)
