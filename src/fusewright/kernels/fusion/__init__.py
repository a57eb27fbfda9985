"""Fusion: reading a value by computing the nodes that make it."""
