"""`gemmery::fused` in Inductor's generated wrapper.

Inductor allocates the results, and knows every size and stride. So the wrapper's head describes each kind of launch,
and a launch is then given bare buffers, with no views made and nothing checked, as a Triton kernel is:

    gemmery_0 = gemmery_graph.site('gelu(acc + x0)', 1, 1, 'cuda:0', None, ('s0',), lambda s0: [...])
    ...
    gemmery_0[s0,](buf3, arg5_1, arg6_1, buf4)
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import ir
from torch._inductor.codegen.wrapper import SubgraphPythonWrapperCodegen
from torch._inductor.lowering import add_needs_realized_inputs, fallback_handler, register_lowering, view
from torch._inductor.virtualized import V

from gemmery.torch._backend.barriers import add_barriers
from gemmery.torch._backend.fused import FUSED, as_stored, operand_shapes, product_shape, result_buffers

_HEAD = "from gemmery.torch._backend.launching import Graph as GemmeryGraph", "gemmery_graph = GemmeryGraph()"
_sites = WeakKeyDictionary[Any, dict[str, str]]()  # for each wrapper, the name of each site by its arguments


class _LaterResult(ir.InputsKernel):  # type: ignore[misc]
    """A result of a launch, after the first. Its base tells Inductor that it is in memory, but it is no operation."""

    def __init__(self, layout: Any, launch: "_Launch") -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> "_Launch":
        return self.launch

    def get_operation_name(self) -> str:
        return str(self.launch.get_operation_name())

    def should_allocate(self) -> bool:
        return True


class _Launch(ir.ExternKernelOut):  # type: ignore[misc]
    def __init__(self, inputs: Sequence[Any], buffers: Sequence[Any], formula: str, products: int, device: Any) -> None:
        self.later: list[_LaterResult] = []
        self.counts = [count for *_, count in buffers]  # of the results in each
        layouts = [ir.FixedLayout(inputs[0].get_device(), dtype, shape) for shape, dtype, _ in buffers]
        super().__init__(layouts[0], inputs, python_kernel_name="gemmery")
        self.later = [_LaterResult(layout, self) for layout in layouts[1:]]
        self.call = formula, products, sum(self.counts), str(layouts[0].device), device

    def get_outputs(self) -> list[Any]:
        return [self, *self.later]

    def codegen(self, wrapper: Any) -> None:
        results = [part for pair in zip(self.get_outputs(), self.counts, strict=True) for part in _parts(*pair)]
        tensors = [*self.inputs, *results]
        symbols, forms = _forms(tensors, wrapper)
        site = _site(wrapper, f"{', '.join(map(repr, (*self.call, symbols)))}, lambda {', '.join(symbols)}: {forms}")
        # Inductor allocates no result that it has found to be unread, but the kernel writes them all.
        unread = [each for each in self.get_outputs() if each.get_name() in V.graph.removed_buffers]
        for each in unread:
            wrapper.writeline(wrapper.make_buffer_allocation(each))
        self.codegen_comment(wrapper)
        sizes = "".join(f"{symbol}," for symbol in symbols) or "()"
        wrapper.writeline(f"{site}[{sizes}]({', '.join(each.get_name() for each in tensors)})")
        for each in unread:
            wrapper.writeline(f"del {each.get_name()}")


def _parts(buffer: Any, count: int) -> list[Any]:
    """The results that lie side by side in it."""
    if count == 1:
        return [buffer]
    (*rows, width), kind = buffer.get_size(), (buffer.get_device(), buffer.get_dtype())
    n = width // count
    layouts = [ir.FixedLayout(*kind, [*rows, n], buffer.get_stride(), at * n) for at in range(count)]
    return [ir.ReinterpretView(data=buffer, layout=layout) for layout in layouts]


def _forms(tensors: Sequence[Any], wrapper: Any) -> tuple[tuple[str, ...], str]:
    """The symbols that their layouts depend on, and the source of a list of `launching.Form`'s fields."""
    symbols: set[str] = set()

    def text(size: Any) -> str:
        if isinstance(size, int):
            return str(size)
        size = V.graph.sizevars.simplify(size)
        symbols.update(map(str, size.free_symbols))
        return str(wrapper.codegen_python_sizevar(size, simplify=False))

    def form(tensor: Any) -> str:
        shape, strides = (", ".join(map(text, each)) for each in (tensor.get_size(), tensor.get_stride()))
        offset = tensor.get_layout().offset if isinstance(tensor, ir.ReinterpretView) else 0
        dtype = str(as_stored(tensor.get_dtype())).removeprefix("torch.")
        return f"({dtype!r}, ({shape}), ({strides}), {text(offset)})"

    forms = ", ".join(map(form, tensors))
    return tuple(sorted(symbols)), f"[{forms}]"


def _site(wrapper: Any, arguments: str) -> str:
    """Layers that are alike share one."""
    root = wrapper.get_root_graph() if isinstance(wrapper, SubgraphPythonWrapperCodegen) else wrapper
    if root not in _sites:
        root.header.writelines(_HEAD)
    sites = _sites.setdefault(root, {})
    if arguments not in sites:
        sites[arguments] = f"gemmery_{len(sites)}"
        root.header.writeline(f"{sites[arguments]} = gemmery_graph.site({arguments})")
    return sites[arguments]


def _in_memory(tensor: Any, is_matrix: bool) -> Any:
    """With a fixed layout, in which the fast kernels can read it: either axis of a matrix may be the contiguous one."""
    tensor = ir.ExternKernel.realize_input(tensor)
    # A view may have been made from padded strides that are not yet final, and Inductor must not choose others now.
    (tensor.unwrap_view() if isinstance(tensor, ir.BaseView) else tensor).freeze_layout()
    one = V.graph.sizevars.statically_known_equals
    steps = [step for size, step in zip(tensor.get_size(), tensor.get_stride(), strict=True) if not one(size, 1)]
    if not steps or any(one(step, 1) for step in steps[-1 - is_matrix :]):
        return tensor
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(tensor))


@register_lowering(FUSED, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _lower(tensors: list[Any], products: int, formula: str, axes: str, dtypes: str, device: str | None) -> Any:
    add_barriers(V.graph, tensors[0].get_device())
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return fallback_handler(FUSED, add_to_fallback_set=False)(tensors, products, formula, axes, dtypes, device)
    shape = product_shape(tensors[0].get_size(), tensors[1].get_size())
    inputs = [_in_memory(each, True) for each in tensors[: 1 + products]]
    inputs += [_in_memory(each, False) for each in map(view, tensors[1 + products :], operand_shapes(shape, axes))]
    launch = _Launch(inputs, result_buffers(shape, dtypes), formula, products, device)
    return [ir.TensorBox.create(each) for each in launch.get_outputs()]


add_needs_realized_inputs(FUSED)
