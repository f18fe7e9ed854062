"""From a spec to a catalog: rendering, compiling and checking kernels."""
