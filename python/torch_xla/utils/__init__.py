"""Helpers for checkpointing, saving and exchanging tensors."""
