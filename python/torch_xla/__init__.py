"""Lazuli: an independent, drop-in `torch_xla`.

Importing it makes `"xla"` a PyTorch device. The runtime starts at the first use of that device.
"""

from torch_xla._internal.startup import build_check as build_check  # isort: skip  # Must precede the extension.

from torch_xla import _XLAC as _XLAC
from torch_xla import amp, backends, runtime
from torch_xla._build_info import VERSION as __version__
from torch_xla._internal.base import lazy_modules
from torch_xla._internal.startup import installation
from torch_xla.core import xla_model as xm
from torch_xla.distributed import xla_backend as _xla_backend  # noqa: F401  # These four register themselves.
from torch_xla.experimental import dynamo_mark_sharding as _mark_sharding  # noqa: F401
from torch_xla.experimental import dynamo_set_buffer_donor as _set_buffer_donor  # noqa: F401
from torch_xla.experimental import quantized as _quantized  # noqa: F401
from torch_xla.plan import plan
from torch_xla.torch_xla import (
    compile,
    device,
    device_count,
    devices,
    launch,
    manual_seed,
    real_devices,
    set_custom_compile_options,
    step,
    sync,
)

__all__ = [
    "__version__",
    "amp",
    "backends",
    "compile",
    "device",
    "device_count",
    "devices",
    "launch",
    "manual_seed",
    "plan",
    "real_devices",
    "runtime",
    "set_custom_compile_options",
    "step",
    "sync",
    "xm",
]

__getattr__ = lazy_modules.attributes_of(
    __name__,
    {
        "plugins": "experimental.plugins",
        "save_as_stablehlo": "stablehlo:save_as_stablehlo",
        "save_torch_model_as_stablehlo": "stablehlo:save_torch_model_as_stablehlo",
        "tpu": "_internal.tpu",
        "xenv": "core.xla_env_vars",
        "xmp": "distributed.xla_multiprocessing",
        "xr": "runtime",
        "xu": "utils.utils",
    },
)

installation.install()
