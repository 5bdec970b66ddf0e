"""Features whose interfaces torch_xla calls experimental."""

from torch_xla._internal.base import lazy_modules
from torch_xla.experimental.eager import eager_mode, eager_mode_context, is_eager_mode

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]

__getattr__ = lazy_modules.attributes_of(__name__)
