"""E = alpha A B + beta D in f16, with the arguments of Composable Kernel's example of that name.

    gemm_bilinear.py
    gemm_bilinear.py VERIFY INIT TIME
    gemm_bilinear.py VERIFY INIT TIME ALPHA BETA
    gemm_bilinear.py VERIFY INIT TIME M N K STRIDE_A STRIDE_B STRIDE_D STRIDE_E ALPHA BETA

VERIFY and TIME are 0 or 1. INIT is 0 for zeros, 1 for integers and 2 for decimals. B is column-major and the others
are row-major. A stride of 0 or -1 means packed.
"""

import numpy as np
from common import Array, check, make_parser, print_choice, print_time, random, run, size, uniform

import gemmery

SWITCHES, SCALARS = ("verify", "init", "time"), ("alpha", "beta")
SIZES, STRIDES = ("m", "n", "k"), ("stride_a", "stride_b", "stride_d", "stride_e")
FORMS = {len(names): names for names in ((), SWITCHES, SWITCHES + SCALARS, SWITCHES + SIZES + STRIDES + SCALARS)}


def matrix(rows: int, columns: int, stride: int, init: int) -> Array:
    if 0 < stride < columns:
        raise gemmery.GemmeryError(f"a stride of {stride} is less than a row of {columns}; give {columns} or more")
    view = np.zeros((rows, max(stride, columns)), np.float16)[:, :columns]
    if init:
        view[...] = random.integers(-5, 6, view.shape) if init == 1 else uniform(rows, columns)
    return view


def main() -> None:
    parser = make_parser(__doc__, switches=False)
    parser.add_argument("numbers", nargs="*", help="one of the forms above")
    numbers = parser.parse_args().numbers
    if len(numbers) not in FORMS:
        parser.error(f"{len(numbers)} numbers fit no form; give 0, 3, 5 or 12 (see --help)")
    parser = make_parser(__doc__, switches=False)
    for name in FORMS[len(numbers)]:
        parser.add_argument(name, type=float if name in SCALARS else size if name in SIZES else int)
    defaults = {"verify": 1, "init": 1, "time": 0, "m": 192, "n": 256, "k": 128, "alpha": 1.0, "beta": 1.0}
    parser.set_defaults(**defaults, **dict.fromkeys(STRIDES, 0))
    args = parser.parse_args()

    a = matrix(args.m, args.k, args.stride_a, args.init)
    b = matrix(args.n, args.k, args.stride_b, args.init).T
    d = matrix(args.m, args.n, args.stride_d, args.init)
    e = matrix(args.m, args.n, args.stride_e, 0)

    operands = {"alpha": args.alpha, "beta": args.beta, "d": d}
    plan = gemmery.plan(a, b, epilogue="bilinear", operands=operands, out=e, device=args.device)
    print_choice(plan, args.device)
    plan(a, b, out=e)

    if args.verify:
        check(e, args.alpha * (a.astype(np.float32) @ b.astype(np.float32)) + args.beta * d.astype(np.float32))
    if args.time:
        print_time(plan)


if __name__ == "__main__":
    run(main)
