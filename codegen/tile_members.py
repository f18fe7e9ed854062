"""The members of a kernel's `Tile`: each tensor, in the kernel's terms, from the tile's corner on."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmery.codegen.spec.access import MATRICES, access_of, has_map, side_of, unit_axis
from gemmery.codegen.spec.axes import STREAMING_ROWS
from gemmery.codegen.spec.instance import Instance


class Member(NamedTuple):
    """`value` is in terms of the problem `p`, the corner (`g`, `m`, `n`) and the tile's `m_count` and `n_count`."""

    type: str
    name: str
    value: str


def matrix_member(instance: Instance, name: str) -> str:
    return "twin" if name == "b1" else side_of(instance.geometry, name).name


def tile_members(instance: Instance) -> Iterator[Member]:
    operation, geometry = instance.operation, instance.geometry
    for name, (dtype, axes) in operation.tensors.items():
        matrix = f"p.{name}_g ? int(g) : 0"
        if not axes:
            value = f"p.{name} ? widen(p.{name}[g * p.{name}_g]) : p.{name}_value"
            yield Member("i32" if dtype.is_integer else "f32", name, value)
        elif name in operation.outputs or name in operation.inputs:
            kind = "OutputView" if name in operation.outputs else "InputView"
            view = f"{kind}<{dtype}, {access_of(instance, geometry, name)}>"
            yield Member(view, name, f"{{{_addressing(instance, name, geometry.row_axis, geometry.col_axis)}}}")
            if has_map(instance, geometry, name):
                corner = f"{{p.{name}_map, int({geometry.row_axis}), int({geometry.col_axis}), {matrix}}}"
                yield Member("Corner", f"{name}_corner", corner)
        elif name in ("sa", "sb"):
            yield _scales(instance, name)
        else:
            axis = side_of(geometry, name).axis
            member = matrix_member(instance, name) if name in MATRICES else name
            if has_map(instance, geometry, name):
                streamed = name != "a" and instance.tile[0] <= STREAMING_ROWS
                once = f"tiles_m == 1 && (p.batch == 1 || p.{name}_g)" if streamed else "false"
                yield Member("Source", member, f"{{p.{name}_map, int({axis}), {matrix}, l2_policy({once})}}")
            else:
                yield Member(f"Panel<{dtype}>", member, f"{{{_addressing(instance, name, axis, 'k')}, {axis}_count}}")
    if geometry.holds_rows:
        yield Member("i64", "n", "p.n")


def _addressing(instance: Instance, name: str, first: str, second: str) -> str:
    """A tensor's address at the corner, and its strides along two axes, with what the rules fix folded in."""
    axes, unit = instance.operation.tensors[name].axes, unit_axis(instance, instance.geometry, name)
    strides = {axis: "1" if axis == unit else f"p.{name}_{axis}" for axis in ("g", *axes)}
    corner = [axis if stride == "1" else f"{axis} * {stride}" for axis, stride in strides.items() if axis != "k"]
    return f"p.{name} + {' + '.join(corner)}, {strides.get(first, 0)}, {strides.get(second, 0)}"


def _scales(instance: Instance, name: str) -> Member:
    operation, side = instance.operation, side_of(instance.geometry, name)
    assert operation.scale_block
    axis, block = side.axis, operation.scale_block[name == "sb"]
    uniform = block % side.extent == 0 and not (operation.grouping == "packed" and axis == "m")
    data = f"p.{name} + g * p.{name}_g + {axis} / {block} * p.{name}_{axis}"
    value = f"{{{data}, p.{name}_{axis}, p.{name}_k, u32({axis} % {block}), {axis}_count}}"
    return Member(f"ScaleGrid<{block}, {str(uniform).lower()}>", f"{side.name}_scales", value)
