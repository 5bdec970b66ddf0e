"""Collects a timeline, and writes it for Perfetto, TensorBoard and `torch.profiler`."""
