"""Calls to the Pallas kernels that JAX ships for TPUs. But for `payloads`, these modules import JAX."""
