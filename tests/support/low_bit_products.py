"""Runs a product of low-bit matrices in each form of call, and compares it with f64.

The matrices take every code, and scales of one of three kinds. "grid" scales are powers of two, with which every
weight is exact in A's type. "rough" ones have all their digits. "extreme" ones span the range of their type from row
to row, and include a zero and a NaN. A result that is quantised has exact sums, so it must have the very codes and
scales that the manual's rules give.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

import gemmery
from gemmery.codegen.spec.definition import define, parse_dtypes
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.formats import FORMATS
from support.low_bit import ELEMENTS, Arrays, block_of, pack, quantised
from support.reference import assert_close, product, wide

_WIDE = ("f16", "bf16", "f32")
RESULTS = ("e4m3/128", "mxfp4", "mxfp8", "e5m2/128", "i8/32:f32", "i4/64:f32")


@dataclass(frozen=True)
class Kind:
    """A plain dtype, or a format."""

    name: str
    scales: str = ""  # where the format leaves their type open
    zeros: str = ""
    prepared: bool = False

    def __str__(self):
        extras = f":{self.scales}" * bool(self.scales) + f"+zeros:{self.zeros}" * bool(self.zeros)
        return self.name + extras + "+lanes1" * self.prepared

    @property
    def element(self):
        return self.name.partition("/")[0]

    @property
    def nibbles(self):
        return self.element in ("i4", "mxfp4", "nvfp4")


def draw_kind(chance):
    """Any format, the common ones more often."""
    name = chance.choice([*FORMATS, *["i4/32", "i4/128", "mxfp4", "mxfp4", "nvfp4", "mxfp8", "e4m3/128"] * 4])
    zeros = chance.choice(["", "", "", "u8", "i8"]) if name.startswith("i") else ""
    scales = chance.choice(_WIDE) if "/" in name else ""
    return Kind(name, scales, zeros, chance.random() < 0.25)


@dataclass(frozen=True)
class LowBit:
    a: Kind
    b: Kind
    pair: bool = False
    keywords: Mapping = field(default_factory=dict)
    result: str = "f32"

    @staticmethod
    def draw(chance):
        luck, plain = chance.random(), Kind(chance.choice(["f16", "bf16"] * 5 + ["f32", "e4m3", "e4m3fnuz", "i8"]))
        a, b = (
            (plain, draw_kind(chance))
            if luck < 0.5
            else (draw_kind(chance), plain if luck < 0.6 else draw_kind(chance))
        )
        return LowBit(a, b, chance.random() < 0.2)

    @staticmethod
    def draw_quantising(chance):
        plain, blocks = (Kind("bf16"), Kind("bf16")), (Kind("e4m3/128", "f32"), Kind("e4m3/128x128", "f32"))
        a, b = chance.choice([plain, plain, blocks, blocks, (Kind("e4m3"), Kind("e4m3")), (plain[0], Kind("mxfp4"))])
        return LowBit(a, b, chance.random() < 0.3, result=chance.choice(RESULTS[:2] + RESULTS))

    @property
    def quantises(self):
        return self.result != "f32"

    @property
    def epilogue(self):
        return "acc0 - 2 * acc1" if self.pair else "acc"

    def operation(self, layout="rcr", grouping="none"):
        """In that layout, as far as the formats allow it."""
        along_k = [kind.nibbles or kind.prepared for kind in (self.a, self.b)]
        layout = ("r" if along_k[0] else layout[0]) + ("c" if along_k[1] else layout[1]) + layout[2]
        layout = layout[:2] + "r" if self.quantises else layout
        return define(*parse_dtypes((str(self.a), str(self.b))), layout, self.epilogue, None, self.result, grouping)

    def fitted(self, sizes):
        """The next sizes that the formats can have."""
        multiples = [16 if kind.prepared else 1 for kind in (self.a, self.b)]
        multiples[1] = max(multiples[1], 1 + Kind(self.result).nibbles)
        multiples.append(max((1 + kind.nibbles) * (16 if kind.prepared else 1) for kind in (self.a, self.b)))
        return tuple(size + -size % multiple for size, multiple in zip(sizes, multiples, strict=True))


def check(rig, case, sizes, form="single", layout="rc", groups=None, scales=None):
    """`groups` are a list's sizes, or where packed groups end."""
    random = np.random.default_rng(sizes)
    scales = "grid" if case.quantises else scales or random.choice(["grid", "rough", "extreme"])
    shapes = [case.fitted(own) for own in (groups if form == "list" else [sizes])]
    batch = (len(groups or "abc"),)
    batches = {"batched": (batch, batch), "shared": (batch, ()), "packed": ((), batch)}.get(form, ((), ()))
    # Hopper sums fp8 products in fewer bits than f32 has, which only elements on a grid are proof against.
    coarse = rig.device.startswith("cuda") and case.a.element[0] == "e" and case.b.element.startswith(("e", "i4"))
    coarse = coarse or case.quantises
    calls, wanted = [], []
    for m, n, k in shapes:
        # Only one side is extreme, so that f32 holds the products.
        a_scales = "rough" if scales == "extreme" and case.b.name in FORMATS else scales
        a = _matrix(random, case.a, (*batches[0], m, k), a_scales, case.b, coarse)
        weights = [_matrix(random, case.b, (*batches[1], n, k), scales, case.a, coarse) for _ in range(1 + case.pair)]
        ends = [*groups[:-1], m] if form == "packed" else None
        wanted.append([_expected(rig, case, a, weights, ends, rounded) for rounded in _roundings(case)])
        there = tuple(_put(rig, case.b, one, layout[1] == "c", transposed=True) for one in weights)
        out = _blank(rig, case, wanted[-1][0][0].shape)
        calls.append((_put(rig, case.a, a, layout[0] == "r"), there if case.pair else there[0], out))

    keywords = {**case.keywords, "epilogue": case.epilogue}
    (a, b, out), outs = calls[0], [call[2] for call in calls]
    if form == "list":
        gemmery.grouped_gemm(
            [one[0] for one in calls], [one[1] for one in calls], out=outs, device=rig.device, **keywords
        )
    elif form == "packed":
        gemmery.grouped_gemm(a, b, offsets=rig.put(np.array(ends, np.int32)), out=out, device=rig.device, **keywords)
    else:
        rig.run(a, b, out, **keywords)
    for out, choices in zip(outs, wanted, strict=True):
        if case.quantises:
            _compare_codes(Arrays.of(out, rig.get), choices[0][0])
        else:
            _compare(rig.get(out), choices, scales)


def _blank(rig, case, shape):
    if not case.quantises:
        return rig.blank(shape, np.float32)
    kind, (*rows, n) = Kind(case.result.partition(":")[0]), shape
    blank = getattr(rig, "blank_tamely", rig.blank) if kind.nibbles else rig.blank
    data = blank((*rows, n // 2), np.uint8) if kind.nibbles else blank(shape, ELEMENTS[kind.element])
    blocks = -(-n // block_of(kind.name, 1, n)[1])
    return gemmery.Quantized(kind.name, data, rig.blank((*rows, blocks), np.float32 if "/" in kind.name else np.uint8))


def _compare_codes(got, exact):
    """By value, since the sign of a sum of zeros depends on its order."""
    if exact.size:
        expected = quantised(exact, got.format)
        np.testing.assert_array_equal(got.scales, expected.scales, "scales are wrong")
        np.testing.assert_array_equal(got.values(), expected.values(), "codes are wrong")


def _matrix(random, kind, shape, scales, other, coarse):
    """An array, or the Arrays of a format. No value is so small that a target may read it as 0."""
    if kind.name not in FORMATS:
        return _elements(random, DType(kind.name).numpy, shape, coarse)
    if kind.nibbles:
        data = pack(random.integers(0, 16, shape, np.uint8))
    else:
        data = _elements(random, np.dtype(ELEMENTS[kind.element]), shape, coarse)
    one = kind.name.endswith("tensor"), kind.name.endswith(("row", "tensor"))  # even along an axis that is empty
    sides = zip(shape[-2:], block_of(kind.name, *shape[-2:]), one, strict=True)
    grid = (*shape[:-2], *(1 if single else -(-size // block) for size, block, single in sides))
    dtype = DType(kind.scales or ("e4m3" if kind.name == "nvfp4" else "e8m0"))
    powers = random.integers(-3, 1, grid)
    if scales == "extreme":
        low, high = (-5, 5) if {dtype.value, other.name} & {"f16", "e4m3"} else (-100, 90)
        powers += random.integers(low, high + 1, (*grid[:-1], 1))
    values = 2.0**powers
    if scales != "grid" and dtype != DType.E8M0:
        values *= random.uniform(1, 2, grid) * random.choice([1, 1, 1, -1], grid)
    if scales == "extreme" and values.size > 4:
        values.flat[random.integers(values.size)] = 1 if dtype == DType.E8M0 else 0
        values.flat[random.integers(values.size)] = np.nan
    stored = values.astype(np.float32).astype(dtype.numpy)
    zeros = None
    if kind.zeros:  # any that leave a difference which bf16 holds
        low, high = (-128, 128) if kind.zeros == "i8" else (0, 256 if kind.nibbles else 129)
        zeros = random.integers(low, high, grid).astype(DType(kind.zeros).numpy)
    whole = 0.75 if kind.name == "nvfp4" else None
    return Arrays(kind.name, data, stored.view(np.uint8) if dtype == DType.E8M0 else stored, zeros, whole)


def _elements(random, dtype, shape, coarse):
    if dtype == np.int8:
        return random.integers(-128, 128, shape).astype(dtype)
    values = random.choice([0.0, -0.0, 1, -1, 1, -1], shape) * 2 ** random.uniform(-4, 3, shape)
    return (np.round(values) if coarse else values).astype(np.float32).astype(dtype)


def _put(rig, kind, matrix, along_k, transposed=False):
    def laid(values):
        return values if along_k else np.ascontiguousarray(values.swapaxes(-1, -2)).swapaxes(-1, -2)

    if not isinstance(matrix, Arrays):
        return rig.put(laid(matrix).swapaxes(-1, -2) if transposed else laid(matrix))
    data = laid(matrix.data)
    if kind.prepared:
        *batch, rows, width = data.shape
        data = data.reshape(*batch, rows // 16, 16, width // 16, 16).swapaxes(-3, -2).copy()
    # Bytes that are shared or interleaved cannot have any strides.
    put = getattr(rig, "put_densely" if kind.prepared else "put_tamely" if kind.nibbles else "put", rig.put)
    grids = [grid if grid is None else rig.put(grid) for grid in (matrix.scales, matrix.zeros)]
    made = gemmery.Quantized(kind.name + "+lanes1" * kind.prepared, put(data), *grids, matrix.tensor_scale)
    return made.mT if transposed else made


def _roundings(case):
    """Beside a 16-bit A, a weight whose scales change along K may be rounded once to A's type."""
    may_round = case.a.name in _WIDE and case.b.name[-1].isdigit() and "/" in case.b.name
    return (None, DType(case.a.name).numpy) if may_round else (None,)


def _expected(rig, case, a, weights, ends, rounded):
    """The result, and its tolerance."""
    left, total, bound = a.values() if isinstance(a, Arrays) else wide(a), 0, 0
    for weight, times in zip(weights, (1, -2), strict=False):
        right = (weight.values() if isinstance(weight, Arrays) else wide(weight)).swapaxes(-1, -2)
        right = right.astype(np.float32).astype(rounded) if rounded else right
        with np.errstate(invalid="ignore"):
            if ends:
                parts = [
                    product(left[start:end], right[g], rig.device)
                    for g, (start, end) in enumerate(pairwise([0, *ends]))
                ]
                exact, error = map(np.concatenate, zip(*parts, strict=True))
            else:
                exact, error = product(left, right, rig.device)
        total, bound = total + times * exact, bound + abs(times) * error
    return total, bound


def _compare(got, choices, scales):
    for exact, error in choices:
        try:
            finite = ~np.isnan(exact)
            assert np.isnan(got[~finite]).all(), "results that should be NaN are wrong"
            return assert_close(np.where(finite, got, 0), np.where(finite, exact, 0), np.where(finite, error, 0))
        except AssertionError as fault:
            last = fault
    raise AssertionError(f"with {scales} scales, {last}")
