"""Makes `save_on_cpu` offload within the step's program. PyTorch's own copy would end the program at each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.device import offloading


def offload_xla_tensors(init: Callable[..., None], hooks: Any, /, *args: Any, **kwargs: Any) -> None:
    init(hooks, *args, **kwargs)
    pack_others, unpack_others = hooks.pack_hook, hooks.unpack_hook

    def pack(tensor: Tensor) -> Any:
        if tensor.device.type != "xla":
            return pack_others(tensor)
        # A parameter is on the device anyway.
        is_kept = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        return tensor.detach().clone() if is_kept else offloading.moved_copy(offloading.offload_, tensor)

    def unpack(packed: Any) -> Any:
        is_ours = isinstance(packed, Tensor)  # PyTorch packs a tuple.
        return offloading.moved_copy(offloading.fetch_, packed) if is_ours else unpack_others(packed)

    hooks.pack_hook, hooks.unpack_hook = pack, unpack
