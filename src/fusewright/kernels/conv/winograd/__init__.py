"""Winograd convolution, for float32 and for int8."""
