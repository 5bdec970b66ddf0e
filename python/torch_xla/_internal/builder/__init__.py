"""Programs written operation by operation, in XLA's terms."""
