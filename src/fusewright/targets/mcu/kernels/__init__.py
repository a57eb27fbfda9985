"""Kernels for a core without vectors and with little RAM. Each call computes one row of a channels-last image."""
