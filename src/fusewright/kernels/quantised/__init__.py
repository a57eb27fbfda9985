"""Kernels for quantised models, on machines with vectors."""
