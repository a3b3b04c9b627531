"""Capture, algebraic rewrites, cutting regions, and the floor."""
