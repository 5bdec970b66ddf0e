"""Users' kernels for NVIDIA's GPUs."""
