"""What hipBLASLt and rocBLAS log: command lines for their benchmarks, and YAML."""

import re

from gemmery._shapes.blas import Call
from gemmery._shapes.shape import PassedOver
from gemmery.codegen.spec.errors import GemmeryError

COMMAND = re.compile(r"\b(hipblaslt|rocblas)-bench(?:\.exe)?\s+(?=-)")
# Other programs print objects with a "function" too.
YAML = re.compile(
    r"""\A(?=\s*-\s|[^{]*\{).*?\b(?:rocblas_function["']?\s*:|function["']?\s*:\s*["']?(?:matmul|\w*gemm))""", re.DOTALL
)
_SPELLINGS = {
    **{"f": "function", "rocblas_function": "function", "r": "precision", "batch": "batch_count"},
    **{"sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb"},
}
_GEMM = re.compile(r"matmul|(?:rocblas_)?([hsdcz]?)gemm(?:(?:_strided)?_batched)?(?:_ex3?)?(?:_64)?")
_OPTION = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:(?:=|\s+)(?!--?[A-Za-z])(\S+))?")


def read_command(line: str) -> Call:
    command = COMMAND.search(line)
    assert command
    given = {name: value.strip("\"';") or "true" for name, value in _OPTION.findall(line[command.end() :])}
    if given.keys() & {"yaml", "help", "h", "version"}:
        raise PassedOver("with no GEMM")
    # These are the benchmarks' own defaults.
    usual = ("matmul", "f16_r") if command[1] == "hipblaslt" else ("gemv", "f32_r")
    return _call(dict(zip(("function", "precision"), usual, strict=True)) | given)


def read_yaml(entry: str) -> Call:
    import yaml

    text = entry.replace("-", " ", 1) if re.match(r"\s*-\s", entry) else entry[entry.index("{") :]
    try:
        # This loader leaves every value as text, so the transpose N is not taken for "no".
        fields = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = getattr(error, "problem", None) or "it cannot be parsed"
        raise GemmeryError(f"the entry is not valid YAML ({reason}); mend or remove it") from None
    if not isinstance(fields, dict) or not fields.keys() & {"function", "rocblas_function"}:
        raise PassedOver("with no GEMM")
    # No argument is a list or a mapping, and through aliases a short one can be vast when it is written out.
    return _call({name: value if isinstance(value, str) else "[...]" for name, value in fields.items()})


def _call(given: Call) -> Call:
    call = {_SPELLINGS.get(name.lower(), name.lower()): value for name, value in given.items()}
    if not (gemm := _GEMM.fullmatch(call["function"])):
        raise PassedOver("with another function")
    return call | {"precision": gemm[1]} if gemm[1] else call
