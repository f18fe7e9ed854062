"""The backward pass of an expert layer.

The forward pass keeps the routing and the first GEMM's products, and not the gathered tokens or the slots' results.
Where nothing follows the second product, a slot's weight commutes with that GEMM. One launch then gives the gradients
of the products and of the weight, and the weighted hidden values too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.codegen.formula.gradient import results_of, substituted
from gemmery.codegen.spec.definition import formula_text
from gemmery.codegen.spec.operation import PLAIN, product_names
from gemmery.torch._call import dtypes_text
from gemmery.torch._experts.again import gradients_with_a_graph
from gemmery.torch._experts.arguments import Flat, Place, products_of
from gemmery.torch._experts.operators import COMBINE, LAYER, first_formula, read_by
from gemmery.torch._experts.steps import Steps, derivative, in_order, ranges_of, wanted_in
from gemmery.torch._frozen import library

_WEIGHT = "weight"
_BOTH = "acc0, acc1"  # as a name for their gradients side by side


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    flat, (ids, weights, *ctx.formulas, _, catalog, device) = Flat(*inputs[:4]), inputs[4:]
    ctx.set_materialize_grads(False)
    ctx.flat, ctx.needs = flat._replace(tensors=[]), [each.requires_grad for each in (weights, *flat.tensors)]
    ctx.place, ctx.ranges = Place(catalog, device), ranges_of(*flat.whole(), output[0])
    kept: list[Tensor | None] = list(output[1:])
    ctx.mark_non_differentiable(*kept)
    ctx.hidden_type = output[4].dtype if kept else None
    if kept and formula_text(ctx.formulas[1]) == PLAIN:
        kept[3] = None  # the hidden values
    # With the routing kept, only the shape of `ids` counts, and its buffer may be used again.
    ctx.save_for_backward(torch.empty_like(ids) if kept else ids.clone(), weights, *flat.tensors, *kept)


def _backward(ctx: Any, upstream: Sequence[Tensor | None]) -> tuple[object, ...]:
    ids, weights, *rest = ctx.saved_tensors
    count = len(ctx.needs) - 1
    flat, kept = ctx.flat._replace(tensors=rest[:count]), rest[count:]
    del rest
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained, the products go as soon as they have been read
    found: list[Tensor | None] = [None] * (1 + count)
    if upstream[0] is not None:
        wide = dtypes_text(ctx.ranges.stored(ctx.ranges.factors))
        offsets, rows, places, hidden, *products = (
            kept or LAYER(*flat, ids, weights, *ctx.formulas, wide, *ctx.place)[1:]
        )
        del kept
        steps, spots = Steps(offsets, ctx.place, ctx.ranges), places.long() % (places.shape[0] + 1)
        if torch.is_grad_enabled():
            hidden_type = ctx.hidden_type or hidden.dtype
            found = gradients_with_a_graph(steps, flat, weights, ctx.formulas, rows, spots, hidden_type, upstream[0])
        else:
            slots = _Slots(rows.clamp(min=0), places, spots, hidden, products)
            found = _gradients(steps, flat, ctx.needs[1:], ctx.formulas, ids, weights, slots, upstream[0])
    return found[1:], None, None, None, None, found[0] if ctx.needs[0] else None, *[None] * 7


class _Slots(NamedTuple):
    """What the forward pass knew of them."""

    tokens: Tensor  # of each packed row
    places: Tensor
    spots: Tensor  # the same, but one past the last row for a slot that has none
    hidden: Tensor | None
    products: list[Tensor]  # emptied once they have been read


def _gradients(
    steps: Steps, flat: Flat, needs: Sequence[bool], formulas: Sequence[str | None], ids: Tensor, weights: Tensor,
    slots: _Slots, upstream: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    """Of the weights, and then of each tensor."""
    (x, *ups, down), operands = flat.whole()
    (wants_x, *wants, wants_down), names = wanted_in(flat, needs, formulas[0])
    products = product_names(len(products_of(ups, down, formulas[0])))
    first, second = first_formula(formulas[0], len(products)), formula_text(formulas[1])
    joins = len(products) > len(ups)  # the pair is one tensor, and so takes one GEMM for each gradient
    known = dict(zip(products, slots.products, strict=True)) | read_by(first, operands)
    wanted = [name for name, want in zip(products, wants * (1 + joins), strict=True) if want or wants_x]
    wanted += [name for name in names if name in known]

    weight = weights.new_zeros(slots.spots.shape[0] + 1, dtype=torch.float32)
    weight = weight.scatter_(0, slots.spots, weights.flatten().float())[:-1, None]
    flowing, hidden = steps.ranges.as_factor(upstream).index_select(0, slots.tokens), slots.hidden
    later: dict[str, Tensor] = {}
    if second == PLAIN:
        factors = steps.factors(flowing, steps.values(down).mT)
        earlier, of_weight, hidden = _through(steps, first, factors, known, wanted, weight, None, joins)
    else:
        read = read_by(second, operands)
        own = [PLAIN, *(name for name in names if name in read)]
        later, of_weight, _ = _through(steps, second, [hidden, down], read, own, weight, flowing)
        flowing = later.pop(PLAIN) if PLAIN in later else torch.zeros_like(flowing)
        factors = steps.factors(flowing, steps.values(down).mT) if wanted else []
        earlier = _through(steps, first, factors, known, wanted, None, None, joins)[0] if wanted else {}
    of_operands = {name: torch.zeros_like(operands[name]) for name in names}
    for own_gradients in (earlier, later):
        for name in filter(own_gradients.__contains__, names):
            of_operands[name] = of_operands[name] + steps.of_operand(operands[name], own_gradients.pop(name))
    sums = [earlier.pop(name, None) for name in products]
    sums = [earlier.pop(_BOTH, _side_by_side(sums))] if joins else sums

    # All that has a row for every slot is dropped as early as it can be, and the GEMM that reads the least comes last.
    del known, slots.products[:]
    of_x = _of_x(steps, x, ups, sums, slots.places, ids) if wants_x else None
    of_ups = _of_ups(steps, x, ups, sums, wants, slots.tokens)
    del sums
    of_down = steps.of_weight(down, hidden, flowing) if wants_down else None
    of_weights = torch.nn.functional.pad(of_weight[:, 0], (0, 1)).index_select(0, slots.spots).view(weights.shape)
    return [of_weights.to(weights.dtype), *in_order(flat, [of_x, *of_ups, of_down], of_operands)]


def _side_by_side(pair: Sequence[Tensor | None]) -> Tensor | None:
    """For a formula that has a gradient for only one of its products, or for neither."""
    like = next((each for each in pair if each is not None), None)
    return like if like is None else torch.cat([torch.zeros_like(like) if each is None else each for each in pair], -1)


def _of_ups(
    steps: Steps, x: Tensor, ups: Sequence[Any], sums: Sequence[Tensor | None], wants: Sequence[bool], tokens: Tensor
) -> list[Tensor | None]:
    if not any(wants):
        return [None] * len(ups)
    inputs = steps.values(x).index_select(0, tokens)

    def of(up: Tensor, each: Tensor | None) -> Tensor:
        return torch.zeros_like(up) if each is None else steps.of_weight(up, inputs, each)

    return [of(up, each) if want else None for up, each, want in zip(ups, sums, wants, strict=True)]


def _through(
    steps: Steps, formula: str, factors: Sequence[Any], known: Mapping[str, Any], wanted: Sequence[str],
    weight: Tensor | None, flowing: Tensor | None, joins: bool = False,
) -> tuple[dict[str, Tensor], Any, Any]:  # fmt: skip
    """One GEMM that takes a gradient back through `weight * formula`, whose names have these `known` values.

    The GEMM gives the formula's `acc`, if `flowing` is its result's gradient. Otherwise it gives that gradient.
    Returns the gradients of the names that are `wanted`; and with a weight, its own, and then in the second case the
    weighted result. If it `joins`, and both products have gradients, they come as `_BOTH`.
    """
    own = {name: f"v{at}" for at, name in enumerate([*known, *[PLAIN] * (flowing is not None)])}
    values = {own[name]: value for name, value in known.items()} | {_WEIGHT: weight, "flowing": flowing}
    text = substituted(formula, own)
    text = text if weight is None else substituted(f"{_WEIGHT} * result", {"result": text})
    gradient = derivative(text, [*(own[name] for name in wanted), *[_WEIGHT] * (weight is not None)], [0], formula)
    # The derivative names its inputs afresh, and adds an `acc` of zero.
    inputs = {PLAIN: "0.0", "g0": PLAIN if flowing is None else "flowing", **gradient.operands}
    computed = results_of(substituted(gradient.formula, inputs)) if gradient.formula else []
    texts = dict.fromkeys(gradient.passed, inputs["g0"]) | {
        name: computed[at] for name, at in gradient.computed.items()
    }

    found = [name for name in wanted if own[name] in texts]
    parts = {f"r{at}": texts[own[name]] for at, name in enumerate(found)}
    types = [known[name].dtype if name in known else steps.ranges.factors for name in found]
    results, dtypes = list(parts), [steps.ranges.stored(each) for each in types]
    sums_later = weight is not None and steps.sums_rows_later(weight)
    if weight is not None:
        parts |= {"slope": texts[_WEIGHT], "weighted": text}
        results += ["slope" if sums_later else "row_sum(slope)", *["weighted"] * (flowing is None)]
        dtypes += [torch.bfloat16 if sums_later else torch.float32]
        dtypes += [steps.ranges.stored(steps.ranges.factors)] * (flowing is None)
    if not results:
        return {}, None, None
    whole = substituted(", ".join(results), parts)
    whole = whole if flowing is None else substituted(whole, {own[PLAIN]: PLAIN})
    joins = joins and tuple(found[:2]) == tuple(product_names(2))
    found = [_BOTH, *found[2:]] if joins else found
    made = steps.run(factors[0], factors[1:], whole, read_by(whole, values), dtypes, joins=joins)
    of_weight, weighted, *_ = *made[len(found) :], None, None
    if of_weight is not None and sums_later:
        of_weight = of_weight.sum(1, keepdim=True, dtype=torch.float32)
    return dict(zip(found, made, strict=False)), of_weight, weighted


def _of_x(
    steps: Steps, x: Tensor, ups: Sequence[Any], sums: Sequence[Tensor | None], places: Tensor, ids: Tensor
) -> Tensor:
    terms = [steps.factors(each, steps.values(up).mT) for each, up in zip(sums, ups, strict=True) if each is not None]
    if not terms:
        return torch.zeros_like(x)
    dtype = steps.ranges.stored(x.dtype)
    addend = steps.multiply(terms[0][0], terms[0][1], dtype) if len(terms) == 2 else None
    total: Tensor = COMBINE(*terms[-1], addend, steps.offsets, places, ids, dtype, *steps.place)
    return total.to(x.dtype)


torch.library.register_autograd("gemmery::moe", _backward, setup_context=_save, lib=library)
