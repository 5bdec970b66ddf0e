"""What differs in Python between the versions of PyTorch that Lazuli runs on, 2.11 to 2.14."""

import torch.utils.checkpoint

# Where a checkpoint without re-entrant autograd starts. Either takes the function first.
CHECKPOINT_START = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(torch.utils.checkpoint, name)
)

# The `device_type` that leaves the choice to `fork_rng`.
FORK_RNG_DEFAULT = None if torch.__version__ >= "2.13" else "cuda"
