"""The backend's pass, run without Inductor's compilers or any kernel: PyTorch works out each formula."""

import random

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.nn import functional

from gemmery.torch._backend.fused import FUSED
from gemmery.torch._backend.narrowing import narrow
from gemmery.torch._backend.products import Scope
from gemmery.torch._backend.rewriting import rewrite

FUNCTIONS = {
    **{name: getattr(torch, name) for name in "abs erf exp log relu round rsqrt sigmoid sqrt tanh trunc".split()},  # noqa: SIM905
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "min": lambda x, y: torch.minimum(torch.as_tensor(x), torch.as_tensor(y)),
    "max": lambda x, y: torch.maximum(torch.as_tensor(x), torch.as_tensor(y)),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_slope": lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "fastgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "inf": torch.inf,
    "nan": torch.nan,
}


def worked_out(tensors, products, formula, axes, dtypes, device):
    a, *others = (tensor.float() for tensor in tensors)
    sums = [a @ b for b in others[:products]]
    names = FUNCTIONS | dict(zip(["acc"] if products == 1 else ["acc0", "acc1"], sums, strict=True))
    sizes = list(zip("gmn"[-a.dim() :], sums[0].shape, strict=True))
    for at, (operand, own) in enumerate(zip(others[products:], axes.split(","), strict=False)):
        names[f"x{at}"] = operand.reshape([size if axis in own else 1 for axis, size in sizes])
    *statements, last = formula.split("; ")
    exec("\n".join([*statements, f"results = [{last}]"]), names)
    results = iter(names["results"])
    buffers = [[next(results).to(getattr(torch, name)) for name in each.split("+")] for each in dtypes.split(",")]
    return [torch.cat(parts, -1).contiguous() for parts in buffers]


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        return super().call_function(worked_out if target is FUSED else target, args, kwargs)


class Rewritten:
    """`function`, whose graphs are made as Inductor makes them. It keeps the report on each."""

    def __init__(self, function, dynamic=False, **scope):
        self.reports, self.graphs, self._scope = [], [], Scope(**{"host": True} | scope)
        self._traced = aot_function(
            function, self.compile, partition_fn=self.partition, dynamic=dynamic,
            decompositions=select_decomp_table(), keep_inference_input_mutations=True,
        )  # fmt: skip

    def partition(self, module, *inputs, **options):
        narrow(module.graph, self._scope)
        return min_cut_rematerialization_partition(module, *inputs, **options)

    def compile(self, module, inputs):
        view_to_reshape(module)
        self.reports.append(rewrite(module.graph, self._scope))
        module.graph.lint()
        self.graphs.append(module.graph)
        return make_boxed_func(lambda *given: _Interpreter(module).run(*given))

    def __call__(self, *inputs):
        return self._traced(*inputs)

    @property
    def formulas(self):
        return [product.formula for report in self.reports for product in report.products]


@torch.no_grad()
def distance(results, exact):
    """The relative error of several tensors together."""
    errors = sum(
        float((result.double() - each.double()).square().sum()) for result, each in zip(results, exact, strict=True)
    )
    return (errors / sum(float(each.double().square().sum()) for each in exact)) ** 0.5


B, T, K, N = 2, 3, 8, 12
SHAPES = {"x": (B, T, K), "w": (N, K), "v": (N, K), "b": (N,), "r": (B, T, N), "m": (B * T, K), "y": (B, K, N)}
SHAPES |= {"row": (B, T, 1), "position": (T, N), "down": (K, N), "sample": (B, 1, N), "one": ()}


def inputs_of(function, dtype=torch.float32, grad=False):
    """A function's parameters are named after their shapes."""
    generator, names = torch.Generator().manual_seed(0), function.__code__.co_varnames[: function.__code__.co_argcount]
    return [torch.randn(SHAPES[name], generator=generator).to(dtype).requires_grad_(grad) for name in names]


def random_function(seed):
    """Products, views, element-wise work and reductions, joined at random."""

    def function(x, w, v, b, r, row, position, down):
        chance, values = random.Random(seed), [r, functional.linear(x, w)]
        steps = [
            lambda p, q: p + q,
            lambda p, q: p * q.sigmoid(),
            lambda p, q: torch.where(p > 0, q, 0.5),
            lambda p, q: p * chance.choice([b, row, position, 0.5]),
            lambda p, q: functional.gelu(p),
            lambda p, q: p.clone(),
            lambda p, q: p - q.mean(chance.randrange(3), keepdim=True),
            lambda p, q: (p.transpose(0, 2) * q.transpose(0, 2).tanh()).transpose(0, 2),
            lambda p, q: (
                (p.reshape(B * T, 3, 4).permute(2, 0, 1) + b.view(3, 4).T[:, None]).permute(1, 2, 0).reshape(p.shape)
            ),
            lambda p, q: p.transpose(0, 1).contiguous().transpose(0, 1),
            lambda p, q: functional.linear(x, chance.choice([w, v]), chance.choice([b, None])),
            lambda p, q: functional.linear(functional.linear(p, down) / 4, v),
            lambda p, q: torch.baddbmm(q, p @ q.mT / 16, q.tanh()),
        ]
        for _ in range(14):
            values.append(chance.choice(steps)(chance.choice(values[-3:]), chance.choice(values)))
        return [values[-1], *chance.sample(values[1:-1], 2)]

    return function


def with_gradients(function, inputs):
    """Its results, and then the gradients of the inputs if they have any."""
    results = list(function(*inputs))
    if not inputs[0].requires_grad:
        return results
    return [*results, *torch.autograd.grad(sum(each.sin().sum() for each in results), inputs, materialize_grads=True)]
