"""What the tiled kernel's templates are told."""

from collections.abc import Iterable, Iterator

from gemmery.codegen.kernels.constants import Constants, line
from gemmery.codegen.kernels.context import side_context
from gemmery.codegen.kernels.geometry import Side
from gemmery.codegen.kernels.tiled import estimates, grids
from gemmery.codegen.kernels.tiled.banks import lds_layout
from gemmery.codegen.kernels.tiled.decoding import rounds_bf16_by_hand
from gemmery.codegen.kernels.tiled.fit import STACK_PADDING, Tiled, read_transposed
from gemmery.codegen.kernels.views import Member, views_of
from gemmery.codegen.spec.axes import KINDS
from gemmery.codegen.spec.dtypes import DType

# Of vector instructions among multiplies. LLVM tries each in each place, and takes minutes over many more than this.
_MOST_PLACINGS = 20_000


def context(geometry: Tiled) -> dict[str, object]:
    share, instruction, stacked = geometry.share, geometry.instruction, geometry.instruction.sums.stack > 1
    has_slabs = any(read_transposed(geometry.choices.target, instruction, side) for side in geometry.sides)
    in_instruction = any(way.scaling == "instruction" for way in share.ways)
    template = "outer.j2" if stacked else "scaled.j2" if in_instruction else KINDS[instruction.kind].template
    return {
        "sides": [_side(geometry, side) for side in geometry.sides],
        "tile_members": [member for name in geometry.operation.tensors for member in _views(geometry, name)],
        "instruction_template": template,
        "sum_constraint": "r" if instruction.a.dtype.is_integer else "f",
        "methods": {way.method for way in share.ways if way.method},
        "by_hand": instruction.a.dtype == DType.BF16 and rounds_bf16_by_hand(geometry.choices.target),
        "other_dtypes": [DType.F16] * any(way.method == "halves" for way in share.ways),
        "gain": share.ways[0].gain * share.ways[1].gain,
        "interleaves_arithmetic": _interleaves_arithmetic(geometry),
        "in_instruction": in_instruction,
        "folds": share.segments > 0,
        "scales_tiles": in_instruction or share.segments > 0,
        "atom": "Tally" if share.segments else "Atom",  # the type that the instruction adds to
        "stacked": stacked,
        "minds_edges": stacked and _takes_small_odd_matrices(geometry),
        "has_slabs": has_slabs,
        "helpers": {"pick_bytes", "sync_block", *["read_transposed"] * has_slabs},
        "loads_early": geometry.loads_early,
        "store_extras": ["early"] * geometry.loads_early + ["workspace"] * geometry.operation.reduces,
    }


def _takes_small_odd_matrices(geometry: Tiled) -> bool:
    """As a batch of attention's products in f32 is. Many of their tiles are cut by an edge."""
    choices, operation = geometry.choices, geometry.operation
    is_plain = operation.groups.is_batch and not any(one.formula or one.decodes for one in operation.factors.values())
    return is_plain and choices.aligned == "none" and choices.target.platform == "nvidia"


def _interleaves_arithmetic(geometry: Tiled) -> bool:
    (down, across), instruction = geometry.atoms, geometry.instruction
    multiplies = down * across * geometry.operation.products * geometry.depth // instruction.k
    return 0 < sum(estimates.work(geometry.share)) * multiplies <= _MOST_PLACINGS and not KINDS[instruction.kind].vector


def _views(geometry: Tiled, name: str) -> Iterable[Member]:
    is_grid = geometry.operation.tensors[name].role in grids.GRIDS
    return [grids.view_of(geometry, name)] if is_grid else views_of(geometry, name)


def _side(geometry: Tiled, side: Side) -> dict[str, object]:
    share, index, fragment = geometry.share, geometry.sides.index(side), geometry.fragment(side)
    return side_context(geometry, side) | {
        "fragment": fragment,
        "atom": geometry.atom[index],
        "atoms": geometry.atoms[index],
        "lds": lds_layout(geometry.choices.target, geometry, side),
        "row_bytes": geometry.row_bytes(side),
        "read_bytes": geometry.instruction.read_bytes_of(fragment),
        "factor": side.factor,
        "decoding": side.decoding,
        "way": share.way(side),
        "lines": share.lines(side),
        "grids": {role: list(own.values()) for role in grids.GRIDS if (own := grids.members_of(geometry, side, role))},
    }


def constants(geometry: Tiled) -> Iterator[Constants]:
    share, choices, instruction = geometry.share, geometry.choices, geometry.instruction
    yield line("rows from one of a wave's atoms to the next", ROW_PITCH=geometry.atom[0])
    yield line("whether LDS holds one k after another, in place of rows", STACKED=instruction.sums.stack > 1)
    yield line("rows between one k and the next, beyond the tile's", STACK_PADDING=STACK_PADDING)
    yield line("waves that multiply", WAVES=geometry.waves_down * geometry.waves_across)
    yield line("waves side by side in the tile", WAVES_ACROSS=geometry.waves_across)
    yield line("threads that load", LOADERS=share.loaders)
    yield line("whether A and B are loaded in aligned, whole 16 bytes", ALIGNED_INPUTS=choices.aligned != "none")
    yield line("a lane's load straight to LDS", DIRECT_BYTES=choices.target.direct_load_bytes)
    yield line("slices into which a K tile is cut along K", SLICES=share.slices)
    yield line("slices that the registers can hold", SLICES_AHEAD=geometry.slices_ahead)
    yield line("parts of a K tile that have scales of their own", SEGMENTS=share.segments)
    yield line("whether scales are loaded a K tile before they are needed", SCALES_AHEAD=share.scales_ahead)
    decoding, scaling = estimates.work(share)
    yield line("a wave's vector instructions for a K tile, roughly", DECODING_WORK=decoding, SCALING_WORK=scaling)
    yield line("how lanes share out a row", K_GROUPS=instruction.a.k_groups, RUN_BYTES=share.run_bytes)
    yield line("multiplies that a slice feeds, one after another", PARTS=instruction.slice_k // instruction.k)
    yield line("instructions in one multiply of an atom", ATOM_INSTRUCTIONS=8 if instruction.kind == "dpp" else 1)
