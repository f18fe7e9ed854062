"""A catalog as rows of the structs in runtime/library/src/catalog.h, with their members in the same order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gemmery._export.initializers import Code
from gemmery._export.nodes import Nodes
from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.expressions import round_up
from gemmery.codegen.spec.factors import outer_scales
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import (
    ARGUMENT_BYTES,
    Argument,
    Launch,
    Map,
    Record,
    Rule,
    argument_offsets,
    operation_rules,
)
from gemmery.codegen.spec.scaled_names import labels
from gemmery.codegen.spec.targets import find_target
from gemmery.codegen.spec.tensors import Role
from gemmery.runtime.catalog import Catalog
from gemmery.runtime.cost import Card, constants_for, kind_of
from gemmery.runtime.work import Demands, Traits

Row = tuple[object, ...]
_FORMULAS = {"a": "a_op", "b": "b_op", "out": "epilogue"}


def public_names(operation: Operation) -> dict[str, str]:
    """What callers call each tensor. An operand whose name is taken twice gets its formula's in front."""
    names = {name: operation.given_names.get(name, name) for name in operation.tensors}
    uses = Counter(names.values())
    for name, operand in operation.having(Role.OPERAND).items():
        if uses[names[name]] > 1:
            names[name] = f"{_FORMULAS[operand.owner]}:{names[name]}"
    return names


def families_of(catalog: Catalog) -> dict[str, dict[str, list[Record]]]:
    """By operation and then by target, all in the order of their names. The first record spells the operation."""
    families: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in sorted(catalog, key=lambda record: (record.operation.slug, record.target, record.name)):
        families[record.operation.slug][record.target].append(record)
    return families


class Tables:
    """Equal arrays are stored once, and each comes after those that it refers to."""

    def __init__(self, catalog: Catalog) -> None:
        self.nodes = Nodes()
        self.arrays: dict[tuple[str, Row], str] = {}  # the name for each type and rows
        self.objects: dict[str, Record] = {}  # by their symbols
        self.most_arguments = self.most_argument_bytes = 1
        self._symbols: dict[str, str] = {}
        self._launches: dict[Launch, Code] = {}
        self._results = sorted(catalog.results)
        self.operations = self._span("Operation", map(self._operation, families_of(catalog).values()))
        slugs = {record.operation.slug for record in catalog}
        renames = (pair for pair in labels().items() if any(f"_{pair[1]}" in slug for slug in slugs))
        self.renames = self._span("Rename", renames)
        schedules = ((name, one.division == "split_k", one.atomic) for name, one in SCHEDULES.items())
        self.schedules = self._span("Schedule", schedules)
        platforms = sorted({find_target(target).platform for target in catalog.targets})
        self.platforms = self._span("Platform", (Code(f"Platform::{platform}") for platform in platforms))

    def _array(self, kind: str, rows: Row) -> Code:
        return Code(self.arrays.setdefault((kind, rows), f"{kind.lower()}_{len(self.arrays)}"))

    def _span(self, kind: str, rows: Iterable[object]) -> Row:
        listed = tuple(rows)
        return (self._array(kind, listed), len(listed)) if listed else ()

    def _operation(self, families: dict[str, list[Record]]) -> Row:
        operation = next(iter(families.values()))[0].operation
        texts = operation.slug, str(operation), operation.layout, operation.written, operation.groups.name
        tensors = (self._tensor(operation, name, public) for name, public in public_names(operation).items())
        return (
            (Code("sizeof(gemmery_operation)"), *texts),
            ord(operation.groups.ragged or "\0"),
            operation.groups.listed,
            operation.groups.gathers,
            operation.groups.routes,
            operation.schedule_limit,
            self._rules(operation_rules(operation)),
            _doubles(Demands.of(operation)),
            self._span("Tensor", tensors),
            self._span("Family", map(self._family, families.values())),
        )

    def _tensor(self, operation: Operation, name: str, public: str) -> Row:
        tensor = operation.tensors[name]
        role, dtype, axes = tensor.role, tensor.dtype, tensor.axes
        shown = public, str(dtype), "g" if role == Role.OFFSETS else axes, tensor.block or (1, 1), dtype.bytes(1)
        # Checkpoints lay blocks' tensors out like their matrix. Experts' vectors and scalars are shared or are not.
        factor = operation.factors.get(tensor.owner)
        crossed = bool(tensor.block and factor and axes != factor.data.axes)
        ragged = operation.groups.ragged
        per_group = role == Role.OPERAND and ragged is not None and len(axes) < 2 and ragged not in axes
        # So are a format's in any batch, since they belong to a matrix.
        outer = {
            one.name for side, own in operation.factors.items() for one in outer_scales(own.format, side, own.copies)
        }
        per_group |= len(axes) < 2 and (role == Role.ZEROS or operation.given_names.get(name) in outer)
        info = Code("sizeof(gemmery_tensor_info)"), *shown, int(operation.writes(tensor)), dtype.bits
        typed = Code(f"Role::{role.name.lower()}"), Code(f"Owner::{tensor.owner}"), len(axes), dtype.is_integer
        return info, *typed, crossed, per_group, bool(tensor.indexed_axis), self.nodes.tensor(name)

    def _family(self, records: Sequence[Record]) -> Row:
        target, slug = find_target(records[0].target), records[0].operation.slug
        card = target.compute_units, _doubles(Card.of(target))
        constants = constants_for(target.platform, kind_of(records[0].operation, target))
        row = target.name, Code(f"Platform::{target.platform}"), *card, _doubles(constants)
        positions = {record.name: position for position, record in enumerate(records)}
        results = (
            (
                one.model,
                one.compute_units,
                self._span("Sizes", one.sizes),
                one.alignment,
                positions[one.instance],
                one.splits,
            )
            for one in self._results
            if (one.target, one.operation) == (target.name, slug) and one.instance in positions
        )
        instances = self._span("Instance", map(self._instance, records))
        return self._array("Target", (row,)), instances, self._span("Tuned", results)

    def _instance(self, record: Record) -> Row:
        assert record.build
        symbol = self._symbols.setdefault(record.build.sha256, f"object_{len(self._symbols)}")
        self.objects.setdefault(symbol, record)
        if record.launch not in self._launches:
            self._launches[record.launch] = self._array("Launch", (self._launch(record.launch),))
        texts = record.name, record.target, record.instruction, record.pipeline, record.schedule, record.store
        return (
            (Code("sizeof(gemmery_instance)"), *texts, record.tile),
            Code(symbol),
            SCHEDULES[record.schedule].atomic,
            self._rules(record.requirements),
            self._launches[record.launch],
            self._array("Traits", (_doubles(Traits.of(record)),)),
        )

    def _rules(self, rules: Iterable[Rule]) -> Row:
        return self._span("Rule", ((self.nodes.expression(rule.condition), rule.reason) for rule in rules))

    def _launch(self, launch: Launch) -> Row:
        expression = self.nodes.expression
        steps = (
            (one.kernel, expression(one.blocks), one.threads, one.dynamic_lds, one.overlap, expression(one.cluster))
            for one in launch.steps
        )
        return (
            expression(launch.tiles),
            self._span(
                "Definition", ((self.nodes.variable(name), expression(text)) for name, text in launch.definitions)
            ),
            expression(launch.workspace),
            launch.zeroed,
            launch.counts_clusters,
            self._arguments(launch.arguments),
            self._arguments(launch.row),
            self._span("Step", steps),
        )

    def _arguments(self, arguments: tuple[Argument, ...]) -> Row:
        offsets, end = argument_offsets(arguments)
        padded = round_up(end, max((ARGUMENT_BYTES[argument.type] for argument in arguments), default=1))
        self.most_arguments = max(self.most_arguments, len(arguments))
        self.most_argument_bytes = max(self.most_argument_bytes, padded)
        return self._span("Argument", map(self._argument, arguments, offsets)), end, padded

    def _argument(self, argument: Argument, offset: int) -> Row:
        live = argument.type in ("pointer", "map") or argument.scalar
        tensor_map = argument.map and self._map(argument.map)
        return Code(f"Type::{argument.type}"), offset, live, self.nodes.expression(argument.value), tensor_map

    def _map(self, form: Map) -> Code:
        sizes, strides, box = (self._span("Expression", map(self.nodes.expression, part)) for part in form[1:4])
        return self._array("Map", ((form.element_bytes, sizes, strides, box, form.swizzle_bytes),))


def _doubles(numbers: Iterable[float]) -> Row:
    return tuple(map(float, numbers))
