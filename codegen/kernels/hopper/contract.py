"""What Hopper's kernel asks of the tensors that TMA moves, and how it is launched."""

from collections.abc import Iterator

from gemmery.codegen.kernels.access import epilogue_run, unit_axis
from gemmery.codegen.kernels.hopper.copies import GATHERED, copied_matrices, copy_of, with_copies, with_gather
from gemmery.codegen.kernels.hopper.fit import Hopper
from gemmery.codegen.kernels.hopper.groups import picking_rules, windowed, with_fewer_sorts
from gemmery.codegen.kernels.launch import launch_of, problem_arguments, workers_at_once
from gemmery.codegen.kernels.rules import SMALL_SIZES, access_rules
from gemmery.codegen.spec.axes import GRAIN
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.record import Argument, Launch, Map, Rule
from gemmery.codegen.spec.tensors import Role


def rules(geometry: Hopper) -> Iterator[Rule]:
    for name in geometry.boxes:
        if not unit_axis(geometry, name):  # it is copied if it must be
            continue
        tensor = geometry.operation.tensors[name]
        if tensor.role == Role.MATRIX:
            yield from access_rules(name, tensor, tensor.dtype.within(16), whole=False)
            if tensor.dtype.per_byte > 1:
                yield Rule.multiple("k", tensor.dtype.per_byte)
        else:
            yield from access_rules(name, tensor, max(tensor.dtype.within(16), epilogue_run(geometry)))
        stride, limit = f"{name}_{tensor.axes[0]}", tensor.dtype.within(2**40)
        condition = f"{stride} > 0 and {name}_g >= 0 and max({stride}, {name}_g) < {limit}"
        yield Rule(condition, f"{name}'s strides positive", "layout", name)
    if geometry.pickers:
        yield from picking_rules(geometry.operation.a.data)
    yield Rule("min(min(m, n), k) > 0", "M, N and K above 0")
    yield SMALL_SIZES
    a, b = geometry.operation.a, geometry.operation.b
    if geometry.chunk and b.scales and (b.zero or b.zeros) and a.dtype == DType.F16:
        # TMA fills a partial block with code 0, whose value may overflow though no weight does.
        yield Rule.multiple("k", b.scales.block_along("k"))
    if geometry.holds_rows:
        span = geometry.cols * geometry.cluster_size
        yield Rule.at_most("n", span, ", to hold whole rows")
        yield Rule.above("n", span - geometry.cols, ", to give each block a part")


def launch(geometry: Hopper) -> Launch:
    copied = copied_matrices(geometry.choices)
    matrices = geometry.operation.having(Role.MATRIX)
    mapped = [name for name, tensor in matrices.items() if not copied and not tensor.indexed_axis]
    problem = (*(one for name in geometry.boxes for one in _maps(geometry, name)), *problem_arguments(geometry, mapped))
    plain = launch_of(geometry, problem, workers_at_once(geometry), overlap=True)
    if geometry.pickers:
        plain = with_fewer_sorts(plain)
    elif geometry.operation.groups.gathers:
        plain = with_gather(plain, geometry.operation.a.data)
    return with_copies(plain, copied) if copied else plain


def _maps(geometry: Hopper, name: str) -> Iterator[Argument]:
    tensor, box = geometry.operation.tensors[name], geometry.boxes[name]
    size, outer, inner = tensor.dtype.bytes(1), tensor.axes[0], tensor.axes[1]
    # To TMA, the elements that share a byte are one.
    per_byte = tensor.dtype.per_byte
    in_bytes = f"// {per_byte}" if per_byte > 1 else f"* {size}"
    inner, box = inner + f" {in_bytes}" * (per_byte > 1), (box[0] // per_byte, box[1])
    # TMA takes no stride of 0, so a tensor that the whole batch shares is a batch of one.
    sizes = (inner, outer, f"1 + (batch - 1) * ({name}_g != 0)")
    own = GATHERED if tensor.indexed_axis else (name, f"{name}_{outer} {in_bytes}", f"max({name}_g {in_bytes}, 16)")
    address, *strides = copy_of(name, tensor, own) if name in copied_matrices(geometry.choices) else own
    line = box[0] * size
    whole = Map(size, sizes, tuple(strides), (*map(str, box), "1"), line if line > 16 else 0)
    along_k = geometry.operation.groups.ragged == outer == "k"
    yield Argument(f"{name}_map", "map", address, windowed(whole, geometry.depth) if along_k else whole)
    if tensor.role == Role.MATRIX and geometry.elastic and outer == "m":
        yield Argument(f"{name}_edge", "map", address, whole._replace(box=(str(box[0]), str(GRAIN), "1")))
    elif tensor.role == Role.MATRIX and geometry.has_edge_map(geometry.side_of(tensor)):
        # Where the boxes divide the rows, this map is empty, and so is never encoded.
        rest = f"{outer} % {box[1]}"
        edge = whole._replace(sizes=(inner, f"{outer} * ({rest} != 0)", sizes[2]), box=(str(box[0]), rest, "1"))
        yield Argument(f"{name}_edge", "map", address, edge)
