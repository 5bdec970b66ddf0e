"""Device, step and replica functions, under the module names that torch_xla has for them."""
