"""Running on several processes."""

from torch_xla._internal.base import lazy_modules

__getattr__ = lazy_modules.attributes_of(__name__)
