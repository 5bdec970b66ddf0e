"""Kernels as JAX functions, under torch_xla's paths. They are JAX's own."""
