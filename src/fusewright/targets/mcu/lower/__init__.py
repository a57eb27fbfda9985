"""Lowering for a core without vectors and with little RAM: kernels by the row, their order, and exact offsets."""
