"""E = relu(A B + bias) in f16, as one kernel.

python examples/gemm_bias_relu.py -M 2048 -N 8192 -K 2048 --verify=1 --time=1
"""

import numpy as np
from common import add_sizes, check, make_parser, print_choice, print_time, run, uniform

import gemmery


def main() -> None:
    parser = make_parser(__doc__)
    add_sizes(parser)
    args = parser.parse_args()
    a, weights, bias = uniform(args.M, args.K), uniform(args.N, args.K), uniform(args.N)

    plan = gemmery.plan(a, weights.T, epilogue="relu(acc + bias)", operands={"bias": bias}, device=args.device)
    print_choice(plan, args.device)
    e = plan(a, weights.T)

    if args.verify:
        check(e, np.maximum(a.astype(np.float32) @ weights.T.astype(np.float32) + bias, 0))
    if args.time:
        print_time(plan)


if __name__ == "__main__":
    run(main)
