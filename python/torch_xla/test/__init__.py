"""Helpers for users' tests and training scripts."""

from torch_xla._internal.base import lazy_modules

__getattr__ = lazy_modules.attributes_of(__name__)
