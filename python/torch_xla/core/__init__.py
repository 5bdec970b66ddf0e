"""Device, step and replica functions, under the module names that torch_xla has for them."""

from torch_xla._internal.base import lazy_modules

__getattr__ = lazy_modules.attributes_of(__name__)
