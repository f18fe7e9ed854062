"""What an instance asks of a problem, and how it is launched. The kernel's signature is rendered from the same data."""

from collections.abc import Iterator

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.choices import Choices
from gemmery.codegen.spec.expressions import ceil_div
from gemmery.codegen.spec.geometry import Geometry, Side
from gemmery.codegen.spec.operation import Operand
from gemmery.codegen.spec.record import Argument, Launch, Map, Rule, Step

REDUCE_THREADS, REDUCE_RUN = 128, 4
_INT_MAX = 2**31 - 1
_MOST_BLOCKS = 2**22 - 1  # HIP counts a grid's threads in 32 bits
_LEAST_SHARE = 4  # K steps: fewer cost more in partial sums than they save


def is_persistent(choices: Choices) -> bool:
    """Whether a block may take several pieces of work."""
    return choices.pipeline == "tma" or choices.aligned == "none"


def has_whole_runs(choices: Choices, geometry: Geometry) -> bool:
    """Whether the rules ensure that no run of output columns is cut by an edge, or starts unaligned."""
    operation, axis = choices.operation, geometry.col_axis
    ragged = operation.grouping == "packed" and axis == "m"
    return choices.aligned == "all" and operation.outputs["out"].axes[-1] == axis and not ragged


def is_wide(choices: Choices, geometry: Geometry, tensor: Operand) -> bool:
    """Whether an output or an epilogue's operand is accessed a run at a time."""
    return has_whole_runs(choices, geometry) and tensor.axes.endswith(geometry.col_axis)


def unit_axis(choices: Choices, geometry: Geometry, name: str) -> str | None:
    """The axis along which the rules fix a tensor's stride at 1."""
    operation = choices.operation
    tensor = operation.tensors[name]
    if name in ("a", "b"):
        fixed = choices.aligned != "none"
    else:
        fixed = is_wide(choices, geometry, tensor) or (choices.store == "tma" and name in operation.outputs)
    return tensor.axes[-1] if fixed else None


def rules_of(choices: Choices, geometry: Geometry) -> tuple[Rule, ...]:
    operation, hopper, schedule = choices.operation, choices.pipeline == "tma", SCHEDULES[choices.schedule]
    rules: list[Rule] = []
    if choices.aligned != "none":
        for side in (geometry.left, geometry.right):
            rules += _input_rules(choices, geometry, side)
    stored = geometry.store_run if schedule.has_whole_tiles else 1
    run = max(stored, REDUCE_RUN if schedule.has_partials else 1)
    for name, tensor in (operation.outputs | operation.inputs).items():
        if choices.store == "tma" and name in operation.outputs:
            rules += _access_rules(name, tensor, max(16 // tensor.dtype.size, run))
            rules.append(_map_rule(name, tensor))
        elif is_wide(choices, geometry, tensor):
            rules += _access_rules(name, tensor, run)
    if hopper:
        rules.append(Rule("k > 0", "K above 0"))
        rules.append(Rule(f"max(max(m, n), max(k, batch)) < {_INT_MAX - 1024}", "sizes below 2^31"))
    if schedule.division == "stream_k":
        rules.append(Rule(f"k <= {choices.tile[2] << 18}", f"K up to {choices.tile[2] << 18}"))
    most = _INT_MAX if is_persistent(choices) and not schedule.has_partials else _MOST_BLOCKS
    rules.append(Rule(f"{_tiles(choices)} <= {most}", f"at most {most} tiles"))
    return tuple(dict.fromkeys(rules))


def _input_rules(choices: Choices, geometry: Geometry, side: Side) -> Iterator[Rule]:
    name, tensor = side.tensor, choices.operation.tensors[side.tensor]
    outer, size = tensor.axes[0], side.stored.size
    if choices.pipeline == "tma":
        yield from _access_rules(name, tensor, 16 // size, whole=False)
        yield _map_rule(name, tensor)
        return
    straight = choices.pipeline == "skip_b_lds" and name == "b"
    fragment = geometry.instruction.read_bytes // geometry.instruction.a.size if straight else 0
    yield from _access_rules(name, tensor, max(16 // size, fragment))
    # Offsets within a tile are 32 bits wide.
    most = _INT_MAX // size // (side.extent if side.k_major else geometry.depth)
    yield Rule(f"{name}_{outer} >= 0 and {name}_{outer} <= {most}", f"{name}'s leading dimension from 0 to {most}")


def _access_rules(name: str, tensor: Operand, run: int, whole: bool = True) -> Iterator[Rule]:
    """For a tensor that is accessed `run` elements at a time."""
    inner = tensor.axes[-1]
    yield Rule(f"{name}_{inner} == 1", f"{name} contiguous along {inner.upper()}")
    if run == 1:
        return
    if whole:
        yield Rule(f"{inner} % {run} == 0", f"{inner.upper()} a multiple of {run}")
    alignment = min(run * tensor.dtype.size, 16)
    elements = alignment // tensor.dtype.size
    yield Rule(f"{name} % {alignment} == 0", f"{name} aligned to {alignment} bytes")
    strides = " and ".join(f"{name}_{axis} % {elements} == 0" for axis in (*tensor.axes[:-1], "g"))
    yield Rule(strides, f"{name}'s strides multiples of {elements}")


def _map_rule(name: str, tensor: Operand) -> Rule:
    stride, limit = f"{name}_{tensor.axes[0]}", 2**40 // tensor.dtype.size
    return Rule(f"{stride} > 0 and {name}_g >= 0 and max({stride}, {name}_g) < {limit}", f"{name}'s strides positive")


def launch_of(choices: Choices, geometry: Geometry) -> Launch:
    schedule, hopper, cluster = SCHEDULES[choices.schedule], choices.pipeline == "tma", geometry.cluster_size
    at_once = f"max(units * {geometry.resident} // {cluster}, 1)"
    most = at_once if hopper else _MOST_BLOCKS if is_persistent(choices) else _INT_MAX
    definitions = {"steps": f"max(ceil_div(k, {choices.tile[2]}), 1)"}
    if schedule.division == "split_k":
        definitions["splits"] = f"max(min(min(splits, steps), {_MOST_BLOCKS} // tiles), 1)"
        definitions["workers"] = f"min(tiles * splits, {most})"
        partial_tiles, slots, extra = "tiles", "tiles * splits", ["splits"]
    elif schedule.division == "stream_k":
        definitions["workers"] = f"min({at_once}, tiles * steps)"
        definitions["shared"] = "tiles % workers"
        definitions["share"] = f"min(max(ceil_div(shared * steps, workers), {_LEAST_SHARE}), steps)"
        partial_tiles, slots, extra = "shared", "ceil_div(shared * steps, share) + shared", ["shared", "share"]
    else:
        definitions["workers"] = f"min(tiles, {most})"
        partial_tiles, slots, extra = "0", "0", []

    dynamic_lds = geometry.lds_bytes if choices.target.platform == "nvidia" else 0
    steps = [Step("gemm", f"workers * {cluster}", geometry.threads, dynamic_lds, hopper)]
    shared = [Argument(name, "i32", name) for name in ("tiles", "steps", "workers", *extra)]
    elements, workspace = geometry.rows * geometry.cols, "0"
    if schedule.has_partials:
        blocks = cluster * ceil_div(elements // REDUCE_RUN, REDUCE_THREADS)
        steps.append(Step("reduce", f"{partial_tiles} * {blocks}", REDUCE_THREADS, 0, hopper))
        shared.append(Argument("workspace", "pointer", "workspace"))
        workspace = f"({partial_tiles if schedule.atomic else slots}) * {cluster * elements * 4}"

    problem, row = problem_arguments(choices, geometry), tuple[Argument, ...]()
    if choices.operation.grouping == "list":
        row = (*problem, Argument("first_tile", "i32", "first_tile"))
        problem = (Argument("table", "pointer", "table"), Argument("batch", "i64", "batch"))
    arguments = (*problem, *shared)
    return Launch(_tiles(choices), tuple(definitions.items()), workspace, schedule.atomic, arguments, row, tuple(steps))


def _tiles(choices: Choices) -> str:
    span_m, span_n = (choices.tile[axis] * choices.cluster[axis] for axis in (0, 1))
    if choices.operation.grouping == "packed":
        return f"(m // {span_m} + batch) * ceil_div(n, {span_n})"
    return f"batch * ceil_div(m, {span_m}) * ceil_div(n, {span_n})"


def problem_arguments(choices: Choices, geometry: Geometry) -> tuple[Argument, ...]:
    """The members of the kernel's `Problem`."""
    operation, hopper = choices.operation, choices.pipeline == "tma"
    arguments = list(_maps(choices, geometry)) if hopper else []
    arguments += [Argument(size, "i64", size) for size in ("m", "n", "k", "batch")]
    for name, tensor in operation.tensors.items():
        axes = ["g"]
        if not (hopper and name in ("a", "b")):
            arguments.append(Argument(name, "pointer", name))
            axes += [axis for axis in tensor.axes if axis != unit_axis(choices, geometry, name)]
        arguments += [Argument(f"{name}_{axis}", "i64", f"{name}_{axis}") for axis in axes]
        if not tensor.axes:
            arguments.append(Argument(f"{name}_value", "i32" if tensor.dtype.is_integer else "f32", f"{name}_value"))
    if operation.grouping == "packed":
        arguments += [Argument("offsets", "pointer", "offsets"), Argument("offsets_g", "i64", "offsets_g")]
    return tuple(arguments)


def _maps(choices: Choices, geometry: Geometry) -> Iterator[Argument]:
    operation = choices.operation
    for side in (geometry.left, geometry.right):
        lines = (side.extent if side.k_major else geometry.depth) // choices.cluster[side.tensor == "a"]
        yield _map(side.tensor, operation.tensors[side.tensor], (128 // side.stored.size, lines))
    if choices.store == "tma":
        for name, tensor in operation.outputs.items():
            yield _map(name, tensor, geometry.strip[::-1] if tensor.axes[-1] == geometry.col_axis else geometry.strip)


def _map(name: str, tensor: Operand, box: tuple[int, int]) -> Argument:
    size, outer, inner = tensor.dtype.size, tensor.axes[0], tensor.axes[1]
    # TMA takes no stride of 0, so a tensor that the whole batch shares is a batch of one.
    sizes = (inner, outer, f"1 + (batch - 1) * ({name}_g != 0)")
    strides = (f"{name}_{outer} * {size}", f"max({name}_g * {size}, 16)")
    line = box[0] * size
    return Argument(f"{name}_map", "map", name, Map(size, sizes, strides, (*box, 1), line if line > 16 else 0))
