"""E[g] = fastgelu(A[g] B[g]) in f16, for groups of different shapes, in one launch.

python examples/grouped_gemm_fastgelu.py 512x4096x1024 1792x2048x2048 96x1024x4096 --time=1
"""

import argparse

import numpy as np
from common import check, make_parser, print_time, run, size, uniform

import gemmery
from gemmery.devices import open_device
from gemmery.lookup import Choice, choose
from gemmery.profiling import measure
from gemmery.settings import Settings

Shape = tuple[int, int, int]


def shape(text: str) -> Shape:
    m, n, k = map(size, text.lower().split("x"))
    return m, n, k


def choice_for(args: argparse.Namespace) -> Choice:
    """The instance that `grouped_gemm` picks for these shapes. A list of groups has no plan to ask."""
    device = open_device(args.device)
    target, units = device.target.name, device.compute_units
    requests = [
        gemmery.Problem(*sizes, epilogue="fastgelu", groups=1, packed=False, target=target, compute_units=units).request
        for sizes in args.shapes
    ]
    whole = requests[0]._replace(groups=tuple(request.groups[0] for request in requests))
    return choose([whole], None, None, Settings.current())


def main() -> None:
    parser = make_parser(__doc__)
    usual = [(70, 128, 64), (5, 256, 192), (200, 64, 128), (33, 96, 32)]
    parser.add_argument("shapes", nargs="*", type=shape, default=usual, metavar="MxNxK", help="one for each group")
    args = parser.parse_args()
    inputs = [uniform(m, k) for m, _, k in args.shapes]
    weights = [uniform(n, k).T for _, n, k in args.shapes]

    outputs = gemmery.grouped_gemm(inputs, weights, epilogue="fastgelu", device=args.device)

    if args.verify:
        for a, b, e in zip(inputs, weights, outputs, strict=True):
            x = a.astype(np.float32) @ b.astype(np.float32)
            check(e, x * (1 + np.tanh(1.702 * x / 2)) / 2)  # x sigmoid(1.702 x), in a form that cannot overflow
    if args.time:
        choice = choice_for(args)
        print(f"instance: {choice.record.name} on {args.device}")
        print_time(args.device, lambda: next(measure(open_device(args.device), [choice])))


if __name__ == "__main__":
    run(main)
