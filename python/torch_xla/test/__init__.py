"""Helpers for users' tests and training scripts."""
