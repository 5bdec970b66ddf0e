"""Trains a small GPT on the xla device: `python -m torch_xla.demo [TEXT]`."""
