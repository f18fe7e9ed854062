"""Files that hold users' GEMM shapes: tables, BLAS logs and models' configurations."""

from gemmery._shapes.reading import read_shapes
from gemmery._shapes.shape import Shape, ShapeFile

__all__ = ["Shape", "ShapeFile", "read_shapes"]
