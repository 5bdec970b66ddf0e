"""Helpers for checkpointing, saving and exchanging tensors."""

from torch_xla._internal.base import lazy_modules

__getattr__ = lazy_modules.attributes_of(__name__)
