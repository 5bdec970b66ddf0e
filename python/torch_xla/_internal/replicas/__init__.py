"""Processes as replicas: who they are, how they start, and what they do together."""
