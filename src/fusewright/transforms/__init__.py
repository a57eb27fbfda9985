"""Whole-graph changes that a user asks for: gradients, quantisation and extraction."""
