"""PyTorch TunableOp's untuned and result files."""

import re

from gemmery._shapes.blas import Call
from gemmery._shapes.shape import PassedOver
from gemmery.codegen.spec.errors import GemmeryError

# The types are bounded so that the search stays linear in a line's length.
MARK = re.compile(r"\wTunableOp_[^\s,;]{1,200}_[NTC]{2}\b|^\W*(?:\w+TunableOp_|Validator\b)")
_LINE = re.compile(
    r"""\b(?P<op>[A-Za-z]+)TunableOp_(?P<types>[^\s,;]{1,200})_[NTC]{2} [\s,;"']+
    (?P<transa>[ntcNTC])(?P<transb>[ntcNTC]) _(?P<m>\d+) _(?P<n>\d+) _(?P<k>\d+)
    (?:_B_(?P<batch_count>\d+))?
    (?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?
    (?:_rw_(?P<rowwise>[01]))?
    (?:_bias_(?P<bias_type>\w+))? (?![\w.-])""",
    re.VERBOSE,
)
_OPERATORS = ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm")


def read_call(line: str) -> Call:
    if re.match(r"\W*Validator\b", line):
        raise PassedOver("with a validator")
    if not (match := _LINE.search(line)):
        raise GemmeryError("the line is cut short or garbled; write it as GemmTunableOp_Half_TN,tn_6144_16_4096")
    call = {name: value for name, value in match.groupdict().items() if value}
    if call["op"] not in _OPERATORS:
        raise PassedOver(f"with the operator {call['op']}")
    if call["op"] == "GemmStridedBatched" and "batch_count" not in call:
        raise GemmeryError("the batch is missing; add it after K, as in nn_128_77_77_B_32")
    # A type's own name may hold underscores, but only before an encoding or a packing.
    types = re.split(r"_(?!e\dm\d|x\d)", call["types"])
    if len(types) != (3 if call["op"] == "ScaledGemm" else 1):
        raise GemmeryError(f"{call['op']} has the types {call['types']}; ScaledGemm takes three, and the others one")
    call |= {"a_type": types[0], "b_type": types[len(types) // 2], "c_type": types[-1]}
    if call["op"] == "ScaledGemm":
        call["scalea"] = call["scaleb"] = "2" if call.get("rowwise") == "1" else "1"
    call["bias_vector"] = str(call["op"] == "GemmAndBias" or call.get("bias_type", "None") != "None")
    return call
