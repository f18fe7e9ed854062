"""A GEMM instance factory: specs in, a catalog of fast HIP kernels out."""

import importlib
from typing import TYPE_CHECKING

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.grouped import grouped_gemm
from gemmery.plans import Plan, gemm, plan
from gemmery.runtime.catalog import Catalog
from gemmery.runtime.problem import Problem

if TYPE_CHECKING:
    from gemmery.building import build
    from gemmery.codegen.spec.family import Spec
    from gemmery.tuning import tune

__all__ = ["Catalog", "GemmeryError", "Plan", "Problem", "Spec", "build", "gemm", "grouped_gemm", "plan", "tune"]

# These bring pydantic, jinja2 and the compilers, which a program that only launches never loads.
_LAZY = {"Spec": "gemmery.codegen.spec.family", "build": "gemmery.building", "tune": "gemmery.tuning"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'gemmery' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]
