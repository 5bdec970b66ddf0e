"""`python -m torch_xla.demo` as a script, for `torch_xla.plan`. Its code is in python/torch_xla/demo/training.py."""

from torch_xla.demo.training import main

if __name__ == "__main__":
    main()
