"""Features whose interfaces torch_xla calls experimental."""
