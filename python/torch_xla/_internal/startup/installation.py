"""All that importing `torch_xla` changes in the process."""

import atexit

from torch_xla import _XLAC
from torch_xla._internal.diagnostics import notices
from torch_xla._internal.kernels import long_attention
from torch_xla._internal.ops import decompositions
from torch_xla._internal.patches import table
from torch_xla._internal.plugins import starting
from torch_xla._internal.startup import absent_names, extension_calls, old_paths


def install() -> None:
    starting.install()
    notices.install()
    _XLAC.set_decompositions(decompositions.find)
    long_attention.register()
    extension_calls.install()
    old_paths.install()
    table.install()
    absent_names.install()
    atexit.register(_XLAC.prepare_for_exit)
