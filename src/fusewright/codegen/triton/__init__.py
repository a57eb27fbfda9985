"""Prints the kernel language as Triton."""
