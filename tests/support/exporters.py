"""Arrays that say they are on a GPU, for tests in which nothing reads their elements."""

import ctypes
from dataclasses import dataclass
from typing import Any

CUDA, ROCM = 2, 10  # DLPack's device types
_TENSOR_AT = 32  # in DLManagedTensorVersioned
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Elsewhere:
    """A host array's DLPack export, with another device written into it."""

    array: Any
    device_type: int
    index: int
    copy: bool | None = None
    address: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device_type, self.index

    def __dlpack__(self, stream: int | None, max_version: tuple[int, int]) -> object:
        capsule = self.array.__dlpack__(max_version=max_version, copy=self.copy)
        tensor = _pointer(capsule, b"dltensor_versioned") + _TENSOR_AT
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        if self.address is not None:
            ctypes.c_uint64.from_address(tensor).value = self.address
        return capsule
