"""Tools that show what the runtime is doing."""
