"""Import this before timm, Transformers or Lightning wherever torchvision is on the path.

torchvision's library loads only beside one build of PyTorch. Beside any other, torchvision imports only if two of that
library's schemas exist.
"""

import importlib.util
from pathlib import Path

import torch

try:
    torch.ops.load_library(next(Path(importlib.util.find_spec("torchvision").origin).parent.glob("_C*.so")))
except OSError:
    for name in "nms", "qnms":
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )

import timm
import timm.data
import timm.optim
import timm.scheduler
import timm.utils

__all__ = ["timm"]
