"""Adds `xla` to the devices that Hugging Face's `kernels` package knows.

Transformers asks it for native kernels whenever a pretrained model changes between `train()` and `eval()`, and it
raises for a device that is not on its list. For one that is, but has no kernels, it keeps the model's own code.

Transformers 5.27 installs the package and uses it by default, so without this no pretrained model trains on any xla
device. The only setting that avoids it, `USE_HUB_KERNELS=0`, would turn kernels off for every other device too.
"""

from types import ModuleType

from torch_xla._internal.patches import late_imports


def accept_xla() -> None:
    late_imports.when_imported("kernels.*kernelize", _extend_the_list)


def _extend_the_list(module: ModuleType) -> None:
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda device: None if device == "xla" else validate(device)
