"""Turns Python functions into calls and loops of the program, by running them once on placeholders."""
