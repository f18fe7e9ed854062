"""`grouped_gemm` and `moe` on torch tensors. torch.compile traces both, so they keep to plain Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery._calls import gemm as calls
from gemmery._calls.lookup import CatalogLike
from gemmery._experts import calls as layers
from gemmery._experts.arguments import LayerArguments, LayerOptions
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.torch._call import dtypes_text
from gemmery.torch._decision import autocast
from gemmery.torch._dispatch import must_be_seen, needs_gradient
from gemmery.torch._experts import grouped, layer  # noqa: F401 (they register the gradients)
from gemmery.torch._experts.arguments import Matrix, flatten, one_or_pair, products_of
from gemmery.torch._experts.operators import GROUPED, LAYER
from gemmery.torch._functional import catalog_path


def grouped_gemm(
    a: Matrix,
    b: Matrix | tuple[Matrix, Matrix],
    *,
    offsets: Tensor,
    rows: Tensor | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Tensor | float] | None = None,
    out_dtype: Any = None,
    catalog: CatalogLike | None = None,
    device: str | None = None,
) -> Any:
    """`gemmery.grouped_gemm` on packed groups, as a PyTorch operator: it has gradients, and can be compiled.

    Neither pass reads `offsets` or `rows` on the host. Autocast converts `a` and `b`. Numbers are passed as floats.
    """
    matrices = _cast([a, *_weights("b", b)])
    flat, path = flatten(matrices, operands), None if catalog is None else catalog_path(catalog)
    routing = _tensors("offsets and rows", [offsets] if rows is None else [offsets, rows])
    if torch.compiler.is_compiling() or must_be_seen(flat.tensors + routing) or needs_gradient(flat.tensors):
        results = GROUPED(*flat, offsets, rows, epilogue, dtypes_text(out_dtype), path, device)
        return results[0] if len(results) == 1 else tuple(results)
    return calls.grouped_gemm(
        matrices[0], one_or_pair(matrices[1:]), offsets=offsets, rows=rows, epilogue=epilogue,
        operands=flat.whole()[1] if flat.numbers else operands, out_dtype=out_dtype, catalog=catalog, device=device,
    )  # fmt: skip


def moe(
    x: Matrix,
    up: Matrix | tuple[Matrix, Matrix],
    down: Matrix,
    ids: Tensor,
    weights: Tensor,
    *,
    epilogue: str | None = None,
    down_epilogue: str | None = None,
    operands: Mapping[str, Tensor | float] | None = None,
    hidden_dtype: Any = None,
    out_dtype: Any = None,
    recompute: bool = False,
    catalog: CatalogLike | None = None,
    device: str | None = None,
) -> Tensor:
    """`gemmery.moe` as a PyTorch operator: it has gradients, follows autocast, and can be compiled and captured.

    If the epilogue reads `acc0` and `acc1`, `up` may be one tensor, [G, H, 2I], whose halves are the pair.
    With `recompute`, the backward pass runs the layer again, so the forward one keeps nothing but its inputs.
    """
    matrices = _cast([x, *_weights("up", up), down])
    flat = flatten(matrices, operands)
    tensors = flat.tensors + _tensors("ids and weights", [ids, weights])
    training = needs_gradient(tensors)
    if not (training or torch.compiler.is_compiling() or must_be_seen(tensors)):
        direct: Tensor = layers.moe(
            matrices[0], one_or_pair(products_of(matrices[1:-1], matrices[-1], epilogue)), matrices[-1], ids, weights,
            epilogue=epilogue, down_epilogue=down_epilogue, operands=operands, hidden_dtype=hidden_dtype,
            out_dtype=out_dtype, catalog=catalog, device=device,
        )  # fmt: skip
        return direct
    if training and not isinstance(x, Tensor):
        raise GemmeryError("a layer whose x is quantised has no gradient; call it under torch.no_grad()")
    kept = dtypes_text(matrices[0].dtype) if training and not recompute else None
    formulas = epilogue, down_epilogue, dtypes_text(hidden_dtype), dtypes_text(out_dtype), kept
    result: Tensor = LAYER(*flat, ids, weights, *formulas, None if catalog is None else catalog_path(catalog), device)[
        0
    ]
    return result


def _weights(name: str, given: Any) -> list[Any]:
    if not isinstance(given, (tuple, list)):
        return [given]
    if len(given) != 2:
        raise GemmeryError(f"{name} has {len(given)} entries; give one weight, or a pair")
    return list(given)


def _tensors(names: str, given: list[Any]) -> list[Tensor]:
    for each in given:
        if not isinstance(each, Tensor):
            raise GemmeryError(f"{names} are tensors, not {type(each).__name__}; use torch.as_tensor")
    return given


def _cast(matrices: Sequence[Any]) -> list[Any]:
    return [autocast([each])[0] if isinstance(each, Tensor) else each for each in matrices]


def recorded_layer(arguments: LayerArguments, options: LayerOptions) -> Tensor:
    """`gemmery.moe`, on tensors of which one requires a gradient."""
    first = options.first
    if arguments.stream is not None:
        raise GemmeryError("a layer that is to have a gradient runs on the current stream; leave `stream` out")
    out_dtype = options.out_dtype or getattr(arguments.out, "dtype", None)
    with torch.autocast(arguments.ids.device.type if isinstance(arguments.ids, Tensor) else "cpu", enabled=False):
        result = moe(
            *arguments[:5], epilogue=first.epilogue, down_epilogue=options.down_epilogue, operands=arguments.operands,
            hidden_dtype=first.out_dtype, out_dtype=out_dtype, catalog=first.catalog,
            device=None if first.device is None else str(first.device),
        )  # fmt: skip
    if arguments.out is None:
        return result
    if not isinstance(arguments.out, Tensor) or (arguments.out.shape, arguments.out.dtype) != (
        result.shape,
        result.dtype,
    ):
        raise GemmeryError(f"out is no tensor like the result, {result.dtype} {tuple(result.shape)}; make it one")
    return arguments.out.copy_(result)
