"""Hopper's kernel: one warp has TMA fill a ring of stages, and warpgroups multiply from it with `wgmma`."""

from gemmery.codegen.kernels.hopper import context, contract, decoding, fit, space
from gemmery.codegen.kernels.kernel import Kernel
from gemmery.codegen.spec.tensors import BASIC_FORMS, INDEXED_FORMS, Form, Role

HOPPER = Kernel(
    name="hopper",
    instructions=("wgmma",),
    forms=BASIC_FORMS | INDEXED_FORMS | {Form(Role.ZEROS), Form(Role.OUTPUT_SCALES)},
    least_bits=4,
    ragged=("m", "k"),
    undecoded=decoding.undecoded,
    low_bit_space=decoding.space_of,
    fit=fit.fit,
    space_types=space.types,
    adapt=space.adapt,
    rules=contract.rules,
    launch=contract.launch,
    context=context.context,
    constants=context.constants,
)
