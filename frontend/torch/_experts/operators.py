"""The operators, on real tensors and on fake ones. `grouped` and `layer` give them their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmery._calls.choosing import read_options
from gemmery._calls.gemm import _run, grouped_gemm
from gemmery._calls.tensors import COMBINED, IDS, OFFSETS, PLACES, ROWS, WEIGHTS, Key
from gemmery._experts.arguments import GATED, LayerArguments, hidden_type, read_layer, sizes_of
from gemmery._experts.calls import moe
from gemmery.codegen.formula.gradient import with_products
from gemmery.codegen.spec.definition import formula_text, operand_names
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import parse_stored
from gemmery.codegen.spec.operation import product_names
from gemmery.torch._call import FLOATS
from gemmery.torch._experts.arguments import (
    FLAT,
    Flat,
    Place,
    dtypes_of,
    one_or_pair,
    outline,
    products_of,
    stored_of,
    torch_dtype,
)
from gemmery.torch._frozen import library

_PLACE = "str? catalog, str? device"


def _grouped(*arguments: Any) -> list[Tensor]:
    (a, *bs), operands = Flat(*arguments[:4]).whole()
    offsets, rows, epilogue, out_dtype, catalog, device = arguments[4:]
    result = grouped_gemm(
        a, one_or_pair(bs), offsets=offsets, rows=rows, epilogue=epilogue, operands=operands,
        out_dtype=dtypes_of(out_dtype), catalog=catalog, device=device,
    )  # fmt: skip
    return list(result) if type(result) is tuple else [result]


def _fake_grouped(*arguments: Any) -> list[Tensor]:
    (a, *bs), operands = Flat(*arguments[:4]).whole()
    (offsets, rows, epilogue, out_dtype), left, right = arguments[4:8], tuple(a.shape), tuple(bs[0].shape)
    if len(left) != 2 or len(right) not in (2, 3) or left[1] != right[-2]:
        raise GemmeryError(f"a has shape {left} and b {right}; give [T, K] and [G, K, N], or [M, T] and [T, N]")
    operation = outline(stored_of(a), bs, epilogue, operands, dtypes_of(out_dtype))
    m, n, batch = left[0] if rows is None else rows.shape[0], right[-1], offsets.shape if len(right) == 2 else ()
    shapes = {"mn": (*batch, m, n), "m": (*batch, m, 1), "n": (*offsets.shape, 1, n)}
    results = zip(operation.formula.result_axes, operation.results, strict=True)
    return [offsets.new_empty(shapes[axes], dtype=torch_dtype(stored)) for axes, stored in results]


def first_formula(epilogue: str | None, products: int) -> str:
    return GATED if epilogue is None and products == 2 else formula_text(epilogue)


def read_by(formula: str | None, operands: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in operands.items() if name in operand_names(formula)}


def _half(
    grouping: str, a: Any, bs: Sequence[Any], epilogue: str | None, operands: Mapping[str, Any],
    outs: tuple[Tensor, ...], routing: dict[Key, Tensor], place: Place,
) -> None:  # fmt: skip
    """One of a layer's GEMMs, on arrays of the caller's."""
    options = read_options(grouping, epilogue, None, None, None, None, None, None, None, *place)
    _run(options, a, one_or_pair(bs), outs, dict(operands), None, routing, None, None)


def _joined(*arguments: Any) -> list[Tensor]:
    """As `_grouped` on packed rows, with the first two results side by side in one. Rows of no group are left unset."""
    (a, *bs), operands = Flat(*arguments[:4]).whole()
    offsets, _, epilogue, _, *where = arguments[4:]
    made = both, *others = _fake_joined(*arguments)
    _half("packed", a, bs, epilogue, operands, (*both.chunk(2, -1), *others), {OFFSETS: offsets}, Place(*where))
    return made


def _fake_joined(*arguments: Any) -> list[Tensor]:
    made = _fake_grouped(*arguments)
    (rows, columns), like = made[0].shape, made[0].new_empty(0)
    del made[:2]  # before more is asked for
    return [like.new_empty((rows, 2 * columns)), *made]


def _layer(*arguments: Any) -> list[Tensor]:
    """With a type for the products, it also gives the offsets, rows, places, hidden values and those products."""
    (x, *ups, down), operands = Flat(*arguments[:4]).whole()
    ids, weights, epilogue, down_epilogue, hidden_dtype, out_dtype, kept, *where = arguments[4:]
    ups = products_of(ups, down, epilogue)
    if kept is None:
        result = moe(
            x, one_or_pair(ups), down, ids, weights, epilogue=epilogue, down_epilogue=down_epilogue, operands=operands,
            hidden_dtype=hidden_dtype, out_dtype=out_dtype, catalog=where[0], device=where[1],
        )  # fmt: skip
        return [result]
    sizes = sizes_of(
        read_layer(LayerArguments(x, one_or_pair(ups), down, ids, weights, None, operands, None, None)).tensors
    )
    made = result, offsets, rows, places, hidden, *products = _fake_layer(*arguments)
    if not all(sizes[:3]):
        return [each.fill_(-1 if each is rows or each is places else 0) for each in made]
    formula, names = first_formula(epilogue, len(ups)), product_names(len(ups))
    routing = {IDS: ids, OFFSETS.routed: offsets, ROWS.routed: rows, PLACES.routed: places}
    first = with_products(formula, names)
    _half("dispatch", x, ups, first, read_by(formula, operands), (hidden, *products), routing, Place(*where))
    _weigh(
        hidden, down, down_epilogue, read_by(down_epilogue, operands), offsets, places, weights, result, Place(*where)
    )
    return made


def _weigh(
    a: Tensor, b: Any, epilogue: str | None, operands: Mapping[str, Any], offsets: Tensor, places: Tensor,
    weights: Tensor, result: Tensor, place: Place,
) -> None:  # fmt: skip
    routing = {OFFSETS: offsets, PLACES: places, WEIGHTS: weights, COMBINED: result}
    _half("combine", a, [b], epilogue, operands, (result.new_empty(len(a), result.shape[1]),), routing, place)


def _fake_layer(*arguments: Any) -> list[Tensor]:
    (x, *ups, down), operands = Flat(*arguments[:4]).whole()
    ids, _, epilogue, down_epilogue, hidden_dtype, out_dtype, kept = arguments[4:11]
    if (len(x.shape), len(down.shape), ids.dim()) != (2, 3, 2):
        shapes = f"x has shape {tuple(x.shape)}, down {tuple(down.shape)} and ids {tuple(ids.shape)}"
        raise GemmeryError(f"{shapes}; give [T, H], [G, I, H] and [T, top]")
    ups = products_of(ups, down, epilogue)
    formula, later = first_formula(epilogue, len(ups)), read_by(down_epilogue, operands)
    own = {name: value for name, value in operands.items() if name not in later} | read_by(formula, operands)
    hidden, *more = outline(
        stored_of(x), ups, formula, own, hidden_dtype or hidden_type(stored_of(x), out_dtype)
    ).results
    usual = x.dtype if isinstance(x, Tensor) and x.dtype in FLOATS else None
    dtype, *others = outline(hidden, [down], down_epilogue, later, out_dtype or usual).results
    if more or others:
        raise GemmeryError("a formula has several results, and a layer's have one each; leave one")
    made = [ids.new_empty((x.shape[0], down.shape[2]), dtype=torch_dtype(dtype))]
    if kept is not None:
        slots = ids.shape[0] * ids.shape[1]
        made += [ids.new_empty((size,), dtype=torch.int32) for size in (down.shape[0], slots, slots)]
        types = hidden, *[parse_stored(kept)] * len(ups)
        made += [ids.new_empty((slots, down.shape[1]), dtype=torch_dtype(each)) for each in types]
    return made


def _combine(*arguments: Any) -> Tensor:
    """Each token's sum over its slots of `a @ b + addend`."""
    a, b, addend, offsets, places, ids, _, *where = arguments
    result = _fake_combine(*arguments)
    if not places.numel() or not offsets.numel():
        return result.zero_()
    ones, operands = ids.new_ones((), dtype=torch.float32).expand(ids.shape), {} if addend is None else {"d": addend}
    _weigh(a, b, "acc + d" if operands else None, operands, offsets, places, ones, result, Place(*where))
    return result


def _fake_combine(*arguments: Any) -> Tensor:
    a, b, *_, ids, dtype = arguments[:7]
    result: Tensor = a.new_empty((ids.shape[0], b.shape[2]), dtype=dtype)
    return result


def _define(name: str, parameters: str, results: str, real: Any, fake: Any) -> Any:
    library.define(f"{name}({parameters}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmery::{name}", fake, lib=library)
    return getattr(torch.ops.gemmery, name).default


_FORMULAS = "str? epilogue, str? down_epilogue, str? hidden_dtype, str? out_dtype, str? kept"
_ROUTING = "Tensor offsets, Tensor places, Tensor ids"
_GROUPS = f"{FLAT}, Tensor offsets, Tensor? rows, str? epilogue, str? out_dtype, {_PLACE}"
GROUPED = _define("grouped_gemm", _GROUPS, "Tensor[]", _grouped, _fake_grouped)
JOINED = _define("joined_gemm", _GROUPS, "Tensor[]", _joined, _fake_joined)
LAYER = _define("moe", f"{FLAT}, Tensor ids, Tensor weights, {_FORMULAS}, {_PLACE}", "Tensor[]", _layer, _fake_layer)
COMBINE = _define(
    "combine", f"Tensor a, Tensor b, Tensor? addend, {_ROUTING}, ScalarType dtype, {_PLACE}", "Tensor",
    _combine, _fake_combine,
)  # fmt: skip


@register_flop_formula([GROUPED.overloadpacket, JOINED.overloadpacket], get_raw=True)  # type: ignore[untyped-decorator]
def _grouped_flops(*arguments: Any, out_val: Any = None) -> int:
    (a, *bs), _ = Flat(*arguments[:4]).whole()
    rows = a.shape[0] if arguments[5] is None else arguments[5].shape[0]
    return int(2 * len(bs) * rows * a.shape[1] * bs[0].shape[-1])


@register_flop_formula(torch.ops.gemmery.moe, get_raw=True)  # type: ignore[untyped-decorator]
def _layer_flops(*arguments: Any, out_val: Any = None) -> int:
    (_, *weights), _ = Flat(*arguments[:4]).whole()
    return int(2 * arguments[4].numel() * sum(each.shape[1] * each.shape[2] for each in weights))


@register_flop_formula(torch.ops.gemmery.combine)  # type: ignore[untyped-decorator]
def _combine_flops(a: Sequence[int], b: Sequence[int], *others: Any, **results: Any) -> int:
    return 2 * a[0] * a[1] * b[2]
