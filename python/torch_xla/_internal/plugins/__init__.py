"""Finds the PJRT plugin for a type of device, and says how to start it."""
