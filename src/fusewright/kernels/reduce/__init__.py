"""Kernels that combine the elements along axes: reductions, norms, running totals and sorting."""
