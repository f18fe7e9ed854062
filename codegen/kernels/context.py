"""What the templates of every kernel are told. Python decides here; the templates only select and substitute."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gemmery.codegen.formula import emit, emit_norm_input, reducers, result_types
from gemmery.codegen.kernels.access import access_of, has_lines, has_whole_runs, pieces_of, unit_axis
from gemmery.codegen.kernels.geometry import Geometry, Side, full_outputs_of
from gemmery.codegen.kernels.launch import numbers_live_rows
from gemmery.codegen.kernels.quantising import strip_sharers
from gemmery.codegen.kernels.views import matrix_member
from gemmery.codegen.spec.axes import KINDS
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.operation import Operation, product_names
from gemmery.codegen.spec.record import Argument, Launch
from gemmery.codegen.spec.tensors import ROUTING_ROLES, Role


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


class Matrix(NamedTuple):
    name: str  # in `Tile`
    side: str  # the struct that describes it
    shift: str  # added to a buffer's address, for the second of two weights


def shared_context(geometry: Geometry, launch: Launch) -> dict[str, object]:
    """A kernel's own context may replace any of it."""
    operation, instruction, store = geometry.operation, geometry.instruction, geometry.choices.store
    tensor_types = [tensor.dtype for tensor in operation.tensors.values() if tensor.role not in ROUTING_ROLES]
    tensor_types += [DType.F16, DType.BF16] * operation.groups.combines  # which the slots' weights may be
    return {
        "target": geometry.choices.target,
        "operation": operation,
        "geometry": geometry,
        "instruction": instruction,
        "vector_units": KINDS[instruction.kind].vector,
        "schedule": geometry.schedule,
        "summary": list(_summary(operation)),
        "dtypes": {*instruction.types, *operation.multiplied, *tensor_types},
        "matrices": [_matrix(geometry, name) for name in operation.having(Role.MATRIX)],
        "sum_constraint": "r" if operation.accumulator.is_integer else "f",
        "overlaps": any(step.overlap for step in launch.steps),
        "partial_store": store,
        "stores": [store],
        "store_extras": ["workspace"] * operation.reduces,  # what the store takes after the sums, the wave and the sink
        "schedule_header": "split_k_cluster" if geometry.schedule.in_cluster else geometry.schedule.division,
        "slot_panels": False,
        "loads_early": False,
        "minds_edges": False,
        "filled_in": None,  # the epilogue's operands that the store fetches itself, if it is one that can
        "counts_groups": False,
        "lists_few": False,
        "numbers_live_rows": numbers_live_rows(geometry),
        "steps": [step.kernel for step in launch.steps],
        "unit_axes": {name: unit_axis(geometry, name) for name in operation.tensors},
        "helpers": set(),  # the optional functions of the platform's header that it calls
        "other_dtypes": [],  # that no tensor has
        "other_views": [],  # that no member of `Tile` has
        **_arguments(operation, launch),
        **_epilogue(geometry),
    }


def side_context(geometry: Geometry, side: Side) -> dict[str, object]:
    index = geometry.sides.index(side)
    return {
        **{key: getattr(side, key) for key in ("name", "tensor", "stored", "k_major", "extent", "copies")},
        "multiplied": side.factor.multiplied,
        "offset": index * geometry.left.copies * geometry.matrix_bytes[0],
        "copy_bytes": (side.copies - 1) * geometry.matrix_bytes[index],
        "transformed": side.transformed,
        "transform": _transform(geometry, side) if side.transformed else None,
    }


def _summary(operation: Operation) -> Iterator[str]:
    """What is computed, in canonical terms alone, so that equal operations have equal sources."""
    for side, factor in operation.factors.items():
        if factor.formula:
            yield f"{side}_op({side}) = {factor.formula.text}, rounded to {factor.multiplied}"
    a = "a_op(a)" if operation.a.formula else "a"
    for product, b in zip(product_names(operation.products), operation.b.matrices, strict=True):
        yield f"{product} = {a} @ {f'b_op({b})' if operation.b.formula else b}, summed in {operation.accumulator}"
    for name, scales in operation.having(Role.SCALES).items():
        yield f"with {scales.owner} scaled by {name} in blocks of {' x '.join(map(str, scales.block))}"
    for name, indices in operation.having(Role.INDICES).items():
        yield f"with the rows of {indices.owner} picked by {name}"
    *steps, results = operation.epilogue.split("; ")
    yield from steps
    yield f"{', '.join(operation.outputs)} = {results}"
    for name, format in operation.quantised.items():
        yield f"with {name} quantised to {format}, whose scales are s{name}"
    yield f"where {', '.join(f'{name}: {tensor}' for name, tensor in operation.tensors.items())}"


def _matrix(geometry: Geometry, name: str) -> Matrix:
    side = geometry.side_of(geometry.operation.tensors[name])
    struct = side.name.capitalize()
    return Matrix(matrix_member(geometry, name), struct, "" if name == side.tensor else f" + {struct}::COPY_BYTES")


def _arguments(operation: Operation, launch: Launch) -> dict[str, object]:
    declared = {
        name: f"{'' if operation.writes(one) else 'const '}{one.dtype}*" for name, one in operation.tensors.items()
    }
    declared |= {"table": "const Group*", "workspace": "Sum*"}

    def plain(argument: Argument) -> str:
        return (
            argument.type if argument.scalar else {"i32": "u32", "map": "TensorMap"}.get(argument.type, argument.type)
        )

    def fields(arguments: Iterable[Argument]) -> list[Field]:
        return [Field(one.name, declared.get(one.name) or plain(one), bool(one.map)) for one in arguments]

    parameters, row = fields(launch.arguments), fields(launch.row)
    schedule_start = [field.name for field in parameters].index("tiles")
    return {
        "parameters": parameters,
        "problem_fields": row[:-1] or parameters[:schedule_start],
        "problems_fields": parameters[:schedule_start],
        "row_fields": row,
        "schedule_fields": [field.name for field in parameters[schedule_start:] if field.declared == "u32"],
    }


def _transform(geometry: Geometry, side: Side) -> dict[str, object]:
    formula, inputs = geometry.operation.side_formula(side.tensor), side.factor.operands
    loaded = {
        name: {"name": name, "dtype": tensor.dtype, "access": access_of(geometry, tensor)}
        for name, tensor in inputs.items()
        if tensor.axes
    }
    return {
        "code": emit(formula),
        "type": result_types(formula)[0],
        "along_k": side.k_major or side.decoding == "registers",
        "scalars": [name for name in inputs if name not in loaded],
        "fixed": [operand for name, operand in loaded.items() if "k" not in inputs[name].axes],
        "moving": [operand for name, operand in loaded.items() if "k" in inputs[name].axes],
    }


def _may_be_coarse(geometry: Geometry) -> bool:
    """Whether shorter forms of the functions serve. They have been timed only on NVIDIA."""
    operation = geometry.operation
    narrow = all(out.dtype.bits == 16 for out in operation.outputs.values())
    return geometry.choices.target.platform == "nvidia" and narrow and not operation.formula.norm


def _epilogue(geometry: Geometry) -> dict[str, object]:
    operation, formula = geometry.operation, geometry.operation.formula
    transforms = [operation.side_formula(side.tensor) for side in geometry.sides if side.transformed]
    reductions = [
        {**pieces._asdict(), "reducer": reducer, "struct": f"Reducer{index}"}
        for pieces, (index, reducer) in zip(pieces_of(geometry), reducers(formula).items(), strict=True)
    ]
    return {
        "functions": formula.functions.union(*(each.functions for each in transforms)),
        "code": emit(formula),
        "coarse": _may_be_coarse(geometry) and not transforms,
        "products": product_names(operation.products),
        "result_types": dict(zip(operation.outputs, result_types(formula), strict=True)),
        "loaded": {name: operand for name, operand in operation.inputs.items() if operand.axes},
        "full_outputs": full_outputs_of(operation),
        "reductions": reductions,
        "norm": formula.norm,
        "norm_input": emit_norm_input(formula) if formula.norm else None,
        "has_lines": has_lines(geometry),
        "quantisers": {f"{name.capitalize()}Block": format for name, format in operation.quantised.items()},
        "shares_strips": strip_sharers(geometry.choices, geometry.strip[1]) > 1,
        "whole_runs": has_whole_runs(geometry),
    }
