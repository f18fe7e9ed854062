"""`gemmery::gemm` in Inductor's generated wrapper: a layer's call becomes a bare launch, as the backend's are.

Called as an operator, it would have its views made, its tensors checked and its results asserted on at every step.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._inductor import config
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch._inductor.lowering import (
    add_layout_constraint,
    add_needs_realized_inputs,
    constrain_to_fake_tensors,
    fallback_handler,
    lowerings,
    register_lowering,
)
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from gemmery.torch import _backend
from gemmery.torch._backend.fused import FUSED, product_shape
from gemmery.torch._backend.placement import AXES
from gemmery.torch._call import FLOATS, Call, unpacked
from gemmery.torch._dispatch import OPERATOR

_as_an_operator = fallback_handler(OPERATOR, add_to_fallback_set=False)


@register_lowering(OPERATOR, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _lower(*arguments: Any, **named: Any) -> Any:
    given = dict(zip((each.name for each in OPERATOR._schema.arguments), arguments, strict=False)) | named
    ordered: list[Any] = [given.get(each.name) for each in OPERATOR._schema.arguments]
    tensors, numbers, call = unpacked(*ordered)
    node = V.graph.current_node
    values, results = [each.meta["val"] for each in node.args[0]], node.meta["val"]
    if numbers or V.graph.cpp_wrapper or V.graph.fx_wrapper or (axes := _axes(call, values, results)) is None:
        return _as_an_operator(*arguments, **named)
    names = {name: f"x{at}" for at, name in enumerate(call.names.split())}
    formula = re.sub(r"\b[^\W\d]\w*\b(?!\s*\()", lambda word: names.get(word[0], word[0]), call.epilogue or "")
    dtypes = ",".join(str(each.dtype).removeprefix("torch.") for each in results)
    return lowerings[FUSED](tensors, call.products, formula, axes, dtypes, call.device)


def _axes(call: Call, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> str | None:
    """Those of the operands, if the call is like a layer's: rows by a matrix, with vectors and whole operands."""
    (a, b), operands = tensors[:2], tensors[1 + call.products :]
    plain = Call(call.products, False, call.names, call.epilogue, call.out_dtype, None, call.device)
    if call != plain or not call.names.isascii() or "acc" not in (call.epilogue or ""):
        return None
    if {*re.findall(r"\bx\d+\b", call.epilogue or "")} - {*call.names.split()}:  # it defines a name that FUSED takes
        return None
    if a.dim() not in (2, 3) or b.dim() != 2 or any(each.dtype not in FLOATS for each in (*tensors, *results)):
        return None
    shape = tuple(product_shape(a.shape, b.shape))

    def spans(tensor: Tensor) -> str:
        own = tuple(tensor.shape)
        fits = 0 < len(own) <= len(shape) and statically_known_true(sym_eq(own, shape[-len(own) :]))
        return AXES[-len(own) :] if fits else ""

    whole = all(len(spans(each)) == len(shape) for each in results)
    return ",".join(map(spans, operands)) if whole and all(map(spans, operands)) else None


add_needs_realized_inputs(OPERATOR)
add_layout_constraint(OPERATOR, constrain_to_fake_tensors)  # so the kernels are those that `swap` has built
# Inductor's caches are keyed by its configuration, and must not serve a wrapper that another gemmery wrote.
_SOURCES = (__file__, *sorted(map(str, Path(_backend.__file__).parent.glob("*.py"))))
config.unsafe_marked_cacheable_functions["torch.ops.gemmery.gemm"] = get_hash_for_files(_SOURCES).hex()
