"""Import this before timm, Transformers or Lightning wherever torchvision is on the path.

torchvision's wheel is built for CUDA. Beside the CPU build of PyTorch its library does not load, and it then imports
only if two of that library's schemas exist.
"""

import importlib.metadata

import torch

if "+" not in importlib.metadata.version("torchvision") and torch.version.cuda is None:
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
