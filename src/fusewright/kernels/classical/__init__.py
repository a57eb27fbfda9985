"""Kernels for classical machine learning."""
