"""Files that hold users' GEMM shapes: tables, BLAS logs and models' configurations."""

from gemmery.shapes.reading import read_shapes
from gemmery.shapes.shape import Shape, ShapeFile

__all__ = ["Shape", "ShapeFile", "read_shapes"]
