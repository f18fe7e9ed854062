"""What an instance asks of a problem."""

from collections.abc import Iterator

from gemmery.codegen.spec.access import MATRICES, epilogue_run, has_lines, has_map, has_whole_runs, side_of, unit_axis
from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.choices import Choices
from gemmery.codegen.spec.contract import INT_MAX, MOST_BLOCKS, is_persistent, tiles_of
from gemmery.codegen.spec.geometry import Geometry
from gemmery.codegen.spec.operation import Operand
from gemmery.codegen.spec.record import Rule


def rules_of(choices: Choices, geometry: Geometry) -> tuple[Rule, ...]:
    operation, schedule, lines = choices.operation, SCHEDULES[choices.schedule], has_lines(choices, geometry)
    rules: list[Rule] = []
    for name, tensor in operation.tensors.items():
        if not unit_axis(choices, geometry, name):
            continue
        if name in MATRICES:
            rules += _input_rules(choices, geometry, name)
        elif name not in operation.outputs | operation.inputs:
            rules += _access_rules(name, tensor, 16 // side_of(geometry, name).stored.size)
        elif has_map(choices, geometry, name):
            rules += _access_rules(name, tensor, max(16 // tensor.dtype.size, epilogue_run(choices, geometry)))
            rules.append(_map_rule(name, tensor))
        else:
            rules += _access_rules(name, tensor, epilogue_run(choices, geometry))
    if has_whole_runs(choices, geometry) and any(geometry.col_axis in kind.axes for kind in operation.operands):
        # Even an operand that is gathered is then gathered in whole runs.
        axis, run = geometry.col_axis, epilogue_run(choices, geometry)
        rules += [Rule(f"{axis} % {run} == 0", f"{axis.upper()} a multiple of {run}")] if run > 1 else []
    if choices.pipeline == "tma":
        rules.append(Rule("min(min(m, n), k) > 0", "M, N and K above 0"))
    if choices.pipeline == "tma" or operation.formula.norm:
        rules.append(Rule(f"max(max(m, n), max(k, batch)) < {INT_MAX - 1024}", "sizes below 2^31"))
    if geometry.holds_rows:
        span = geometry.cols * geometry.cluster_size
        rules.append(Rule(f"n <= {span}", f"N up to {span}, to hold whole rows"))
        rules.append(Rule(f"n > {span - geometry.cols}", f"N above {span - geometry.cols}, to give each block a part"))
    if schedule.division == "stream_k":
        rules.append(Rule(f"k <= {choices.tile[2] << 18}", f"K up to {choices.tile[2] << 18}"))
    most = INT_MAX if is_persistent(choices) and not schedule.has_partials and not lines else MOST_BLOCKS
    rules.append(Rule(f"{tiles_of(choices)} <= {most}", f"at most {most} tiles"))
    return tuple(dict.fromkeys(rules))


def _input_rules(choices: Choices, geometry: Geometry, name: str) -> Iterator[Rule]:
    side, tensor = side_of(geometry, name), choices.operation.tensors[name]
    outer, size = tensor.axes[0], side.stored.size
    if choices.pipeline == "tma":
        yield from _access_rules(name, tensor, 16 // size, whole=False)
        yield _map_rule(name, tensor)
        return
    straight = choices.pipeline == "skip_b_lds" and name == "b"
    fragment = geometry.instruction.read_bytes // geometry.instruction.a.size if straight else 0
    yield from _access_rules(name, tensor, max(16 // size, fragment))
    # Offsets within a tile are 32 bits wide.
    most = INT_MAX // size // (side.extent if side.k_major else geometry.depth)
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
