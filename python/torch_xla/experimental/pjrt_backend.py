"""Scripts import this for `init_method="pjrt://"`, which is `xla://`. `import torch_xla` has registered both."""
