"""Prints the kernel language as C99."""
