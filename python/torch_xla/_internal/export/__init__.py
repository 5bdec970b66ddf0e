"""Models as StableHLO that stands alone."""
