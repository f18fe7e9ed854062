"""A call, from its arrays to its launch. `gemm.py` is the way in."""
