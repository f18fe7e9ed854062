"""A GEMM instance factory: specs in, a catalog of fast HIP kernels out."""
