"""PyTorch's forms of attention that it implements in Python, or only for CUDA."""
