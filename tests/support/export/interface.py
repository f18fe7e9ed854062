"""gemmery.h through ctypes."""

from ctypes import CDLL, POINTER, Structure, c_char_p, c_double, c_int64, c_size_t, c_void_p, sizeof
from pathlib import Path

OK, INVALID_ARGUMENT, NOT_FOUND, UNSUPPORTED = range(4)
DEFAULT_STRIDE = -(2**63)


def _struct(**fields: type) -> type:
    class Versioned(Structure):
        _fields_ = (("struct_size", c_size_t), *fields.items())

        def __init__(self, *values: object) -> None:
            super().__init__(sizeof(self), *values)

    return Versioned


Operation = _struct(**dict.fromkeys(("name", "description", "layout", "epilogue", "groups"), c_char_p))
Instance = _struct(name=c_char_p)
Tensor = _struct(name=c_char_p, data=c_void_p, **dict.fromkeys("mnkg", c_int64), value=c_double, by_value=c_int64)
Problem = _struct(operation=c_char_p, **dict.fromkeys("mnkg", c_int64), tensors=POINTER(Tensor), count=c_size_t)
Device = _struct(target=c_char_p, model=c_char_p, compute_units=c_int64)
Options = _struct(instance=c_char_p, schedule=c_char_p, splits=c_int64)
Choice = _struct(instance=POINTER(Instance), basis=c_char_p, splits=c_int64, seconds=c_double)


def load(path: Path) -> CDLL:
    library, problems = CDLL(str(path)), (POINTER(Problem), c_size_t)
    library.gemmery_last_error.restype = c_char_p
    library.gemmery_find_operation.argtypes = c_char_p, POINTER(POINTER(Operation))
    library.gemmery_supports.argtypes = c_char_p, *problems
    library.gemmery_select.argtypes = *problems, POINTER(Options), POINTER(Device), POINTER(Choice)
    library.gemmery_plan_create.argtypes = *problems, POINTER(Options), POINTER(c_void_p)
    library.gemmery_plan_choice.argtypes = c_void_p, POINTER(Choice)
    library.gemmery_plan_workspace_bytes.restype = c_size_t
    library.gemmery_plan_run.argtypes = c_void_p, *problems, c_void_p, c_size_t, c_void_p
    return library
