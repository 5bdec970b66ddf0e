"""The versions of this build."""

import torch

from torch_xla._build_info import VERSION as __version__

__all__ = ["__torch_gitrev__", "__version__", "__xla_gitrev__"]

__torch_gitrev__ = torch.version.git_version
# A build records no commit of its own, and scripts only print this.
__xla_gitrev__ = __version__
