"""Element types, and every spelling of them that is accepted."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np

from gemmery.codegen.spec.errors import GemmeryError, unknown


class DType(StrEnum):
    """An element type. Its value is also its name in device code."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    I8 = "i8"
    I32 = "i32"
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    E4M3FNUZ = "e4m3fnuz"
    E5M2FNUZ = "e5m2fnuz"

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def size(self) -> int:
        """Bytes in one element."""
        return _NUMPY[self].itemsize

    @property
    def is_integer(self) -> bool:
        return self in (DType.I8, DType.I32)

    @property
    def is_fp8(self) -> bool:
        return self.size == 1 and not self.is_integer

    @staticmethod
    def parse(spelling: object) -> "DType":
        """The dtype that a string, a numpy dtype or a torch dtype names."""
        name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
        name = name.strip().lower().removeprefix("torch.").removeprefix("numpy.").removeprefix("np.")
        if name in _SPELLINGS:
            return _SPELLINGS[name]
        if name in _NEAREST_OFFERED:
            raise GemmeryError(f"dtype {name} is not offered; use {_NEAREST_OFFERED[name]}")
        raise unknown("dtype", name, DType)


_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.F32: np.dtype(np.float32),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.I8: np.dtype(np.int8),
    DType.I32: np.dtype(np.int32),
    DType.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.E5M2: np.dtype(ml_dtypes.float8_e5m2),
    DType.E4M3FNUZ: np.dtype(ml_dtypes.float8_e4m3fnuz),
    DType.E5M2FNUZ: np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_SPELLINGS: dict[str, DType] = {
    **{dtype.value: dtype for dtype in DType},
    **{numpy.name: dtype for dtype, numpy in _NUMPY.items()},
    **{"fp32": DType.F32, "float": DType.F32, "fp16": DType.F16, "half": DType.F16, "e4m3fn": DType.E4M3},
}
_NEAREST_OFFERED = {
    **dict.fromkeys(("f64", "float64", "double"), "f32"),
    **dict.fromkeys(("i64", "int64", "long"), "i32"),
    **dict.fromkeys(("fp8", "f8"), "e4m3 or e5m2 (OCP), or e4m3fnuz or e5m2fnuz (gfx942's encodings)"),
}
