"""Packed groups under `wgmma`: tiles that take a group's own height, gathered rows, and groups along K."""

from collections.abc import Iterator

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import Side
from gemmery.codegen.kernels.rules import access_rules
from gemmery.codegen.spec.axes import GRAIN, SCHEDULES
from gemmery.codegen.spec.record import Launch, Map, Rule
from gemmery.codegen.spec.tensors import Tensor

COUNTED_GROUPS = 512
FINDER_REGISTERS = 8  # in which each lane keeps where a later tile lies
SORTED_SLOTS = 256  # up to which a block that picks its rows sorts them too
_MOST_FOR_ONE_WARP = 64
TALL_BOX = 64  # TMA brings so many of an elastic tile's rows at a time, while it can


def counts_groups(choices: Choices) -> bool:
    """Whether each block keeps a table of where the packed groups' tiles start. A second kernel would not have it."""
    operation = choices.operation
    alone = not SCHEDULES[choices.schedule].has_partials and not operation.reduces and not operation.formula.norm
    return operation.groups.ragged == "m" and alone


def is_elastic(choices: Choices, right: Side) -> bool:
    """Whether a tile is only as tall as its share of its group. That takes M as `wgmma`'s width, which is free."""
    operation = choices.operation
    spans_rows = "n" in operation.formula.result_axes  # the pieces of such a reduction have fixed places
    return operation.groups.ragged == right.axis and right.k_major and right.extent % GRAIN == 0 and not spans_rows


def widths(cols: int, consumer: str) -> range:
    """Those at which an elastic tile can multiply. A loop that decodes is long, and so has at most four copies."""
    most = {"streaming": cols, "decoding": 4}.get(consumer, 0)
    steps = (step for step in range(GRAIN, cols + 1, GRAIN) if cols % step == 0 and cols // step <= most)
    return next((range(step, cols + 1, step) for step in steps), range(0))


def pickers(choices: Choices, left: Side, right: Side) -> int:
    """The producer's threads that gather A's rows. With none, a kernel ahead copies them for TMA to read."""
    own = choices.cluster[1] == 1 and choices.aligned != "copied"  # only TMA can send a row to several blocks
    able = choices.operation.groups.gathers and is_elastic(choices, right) and counts_groups(choices)
    if not (own and able) or right.stored.is_fp8:
        return 0
    # Beside weights that are decoded, the other warps bring the scales. One warp keeps up with a low tile.
    return 128 if left.decoding == "instruction" else 32 * (right.extent <= _MOST_FOR_ONE_WARP)


def picking_rules(a: Tensor) -> Iterator[Rule]:
    yield from access_rules("a", a, a.dtype.within(16))
    yield Rule(f"a_m >= 0 and a_m < {a.dtype.within(2**32)}", "a's rows less than 4 GB apart", "layout", "a")


def with_fewer_sorts(launch: Launch) -> Launch:
    """As `count_rows` in templates/grouping/counted.h.j2 has it."""
    needed = f"(m > {SORTED_SLOTS} or batch > {COUNTED_GROUPS})"
    steps = (one._replace(blocks=f"{needed} * {one.blocks}") if one.kernel == "sort" else one for one in launch.steps)
    return launch._replace(steps=tuple(steps))


def windowed(whole: Map, depth: int) -> Map:
    """For groups along K. The third coordinate says at which row a window of one K tile starts.

    A box that starts above its window gets zeros there. So a group's last K tile is cut short, with no mask.
    """
    (inner, outer, _), pitch = whole.sizes, whole.strides[0]
    return whole._replace(sizes=(inner, str(depth), outer), strides=(pitch, pitch))
