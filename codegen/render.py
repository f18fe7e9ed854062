"""From an instance to its self-contained source. Python decides here; the templates only select and substitute."""

import functools
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import jinja2

from gemmery.codegen.constants import constants_of
from gemmery.codegen.formula import emit
from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.banks import lds_layout
from gemmery.codegen.spec.contract import is_wide, problem_arguments, unit_axis
from gemmery.codegen.spec.expressions import as_cpp
from gemmery.codegen.spec.fit_hopper import box_offsets, counts_groups
from gemmery.codegen.spec.geometry import Side
from gemmery.codegen.spec.instance import Instance
from gemmery.codegen.spec.instructions import Instruction
from gemmery.codegen.spec.record import Argument


class Field(NamedTuple):
    """An argument as C++ declares it. A tensor map is passed whole, and then known by its address."""

    name: str
    declared: str
    is_map: bool

    @property
    def type(self) -> str:
        return "const TensorMap*" if self.is_map else self.declared

    @property
    def parameter(self) -> str:
        return f"{'const __grid_constant__ ' if self.is_map else ''}{self.declared} {self.name}"

    def initializer(self, owner: str = "") -> str:
        return f"{'&' if self.is_map else ''}{owner}{self.name}"


class _Loader(jinja2.FileSystemLoader):
    """A plain header is included as it stands."""

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        text, path, fresh = super().get_source(environment, template)
        return f"{{% raw %}}{text}{{% endraw %}}" if template.endswith(".h") else text, path, fresh


@functools.cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=_Loader(str(resources.files("gemmery.templates"))),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    made.filters |= {"cpp": lambda flag: str(flag).lower(), "expression": as_cpp, "initializer": Field.initializer}
    return made


def render(instance: Instance) -> str:
    geometry, operation, schedule = instance.geometry, instance.operation, SCHEDULES[instance.schedule]
    instruction, hopper = geometry.instruction, instance.pipeline == "tma"
    partial_store = "direct" if instance.store == "tma" else instance.store
    context = {
        "instance": instance,
        "target": instance.target,
        "operation": operation,
        "geometry": geometry,
        "instruction": instruction,
        "schedule": schedule,
        "hopper": hopper,
        "constants": constants_of(instance),
        "dtypes": {instruction.a, instruction.b, *(tensor.dtype for tensor in operation.tensors.values())},
        "sides": [_side(instance, side) for side in (geometry.left, geometry.right)],
        "instruction_template": _instruction_template(instruction),
        "stacked": instruction.lanes.stack > 1,
        "counts_groups": counts_groups(instance),
        "sum_constraint": "r" if operation.accumulator.is_integer else "f",
        "stores": sorted({instance.store, partial_store} if schedule.has_partials else {instance.store}),
        "partial_store": partial_store,
        **_arguments(instance),
        **_epilogue(instance),
        **(_hopper(instance) if hopper else {}),
    }
    return environment().get_template("kernel.hip.j2").render(context)


def _instruction_template(instruction: Instruction) -> str:
    if instruction.lanes.stack > 1:
        return "outer.j2"
    return "matrix.j2" if instruction.kind in ("mfma", "wmma") else f"{instruction.kind}.j2"


def _arguments(instance: Instance) -> dict[str, object]:
    operation, launch = instance.operation, instance.record.launch
    pointers = {name: f"{tensor.dtype}*" for name, tensor in operation.tensors.items()}
    pointers |= {"a": f"const {operation.a}*", "b": f"const {operation.b}*"}
    pointers |= {"offsets": "const i32*", "table": "const Group*", "workspace": "Sum*"}

    def fields(arguments: tuple[Argument, ...]) -> list[Field]:
        declared = {"i32": "u32", "map": "TensorMap"}
        return [
            Field(
                name,
                pointers.get(name) or (kind if name.endswith("_value") else declared.get(kind, kind)),
                kind == "map",
            )
            for name, kind, *_ in arguments
        ]

    parameters = fields(launch.arguments)
    schedule_start = [field.name for field in parameters].index("tiles")
    return {
        "parameters": parameters,
        "problem_fields": fields(problem_arguments(instance, instance.geometry)),
        "problems_fields": parameters[:schedule_start],
        "row_fields": fields(launch.row),
        "schedule_fields": [field.name for field in parameters[schedule_start:] if field.name != "workspace"],
    }


def _addressing(instance: Instance, name: str, first: str, second: str) -> dict[str, str]:
    """A tensor's offset at a tile's corner, and its strides along two axes, with what the rules fix folded in."""
    axes, unit = instance.operation.tensors[name].axes, unit_axis(instance, instance.geometry, name)
    strides = {axis: "1" if axis == unit else f"p.{name}_{axis}" for axis in ("g", *axes)}
    corner = [axis if stride == "1" else f"{axis} * {stride}" for axis, stride in strides.items() if axis != "k"]
    return {"corner": " + ".join(corner), "strides": f"{strides.get(first, 0)}, {strides.get(second, 0)}"}


def _side(instance: Instance, side: Side) -> dict[str, object]:
    geometry, index = instance.geometry, int(side.name == "right")
    described: dict[str, object] = {**side._asdict(), "offset": geometry.right_offset * index}
    if instance.pipeline == "tma":
        return described
    return described | {
        **_addressing(instance, side.tensor, side.axis, "k"),
        "element": geometry.element(side),
        "atom": geometry.atom[index],
        "atoms": geometry.atoms[index],
        "lane_row": geometry.lane_row(side),
        "lane_rows": geometry.lane_rows(side),
        "lds": lds_layout(instance.target, geometry, side),
    }


def _epilogue(instance: Instance) -> dict[str, object]:
    operation, geometry = instance.operation, instance.geometry
    formula, tensors = operation.formula, operation.outputs | operation.inputs
    code = emit(formula)
    results = zip(operation.outputs, code.results, formula.integer_results, strict=True)
    exact = "i32" if formula.text == "acc" else "i64"
    return {
        "functions": formula.functions,
        "statements": code.statements,
        "results": {name: {"value": value, "type": exact if integer else "f32"} for name, value, integer in results},
        "views": [
            {
                "name": name,
                "dtype": tensor.dtype,
                "wide": is_wide(instance, geometry, tensor),
                "is_output": name in operation.outputs,
                **_addressing(instance, name, geometry.row_axis, geometry.col_axis),
            }
            for name, tensor in tensors.items()
            if tensor.axes
        ],
        "scalars": [
            {"name": name, "wide": "i32" if tensor.dtype.is_integer else "f32"}
            for name, tensor in tensors.items()
            if not tensor.axes
        ],
    }


def _hopper(instance: Instance) -> dict[str, object]:
    geometry = instance.geometry
    element = geometry.instruction.a
    # After the operands come their signs, for floats, and for 16-bit ones in shared memory whether to transpose them.
    immediates = [] if element.is_integer else [1, 1]
    if element.size == 2:
        in_memory = (geometry.right,) if geometry.converts else (geometry.left, geometry.right)
        immediates += [int(not side.k_major) for side in in_memory]
    return {
        "consumer": "promoting" if element.is_fp8 else "converting" if geometry.converts else "streaming",
        "wgmma_sums": geometry.cols // 2,
        "wgmma_immediates": "".join(f", {value}" for value in immediates),
        "box_offsets": box_offsets(instance.operation, geometry.strip[1]),
    }
