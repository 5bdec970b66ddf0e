"""Refuses a PyTorch other than the one built against, before loading the extension beside it could crash."""

from torch_xla._build_info import TORCH_VERSION

_BUILT_FOR = ".".join(TORCH_VERSION.split(".")[:2])

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        f"this torch_xla needs torch {_BUILT_FOR}, and none is installed: pip install 'torch=={_BUILT_FOR}.*'",
        name="torch",
    ) from None

_INSTALLED = ".".join(torch.__version__.split(".")[:2])
if _INSTALLED != _BUILT_FOR:
    raise ImportError(
        f"this torch_xla was built for torch {TORCH_VERSION}, but torch {torch.__version__} is installed: "
        f"install Lazuli's wheel for {_INSTALLED}, or install it from its source again with pip's --no-cache-dir"
    )
