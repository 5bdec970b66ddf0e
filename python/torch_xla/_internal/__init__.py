"""What the public modules are built from. Nothing here is a stable interface."""
