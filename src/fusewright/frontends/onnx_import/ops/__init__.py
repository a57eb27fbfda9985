"""Converters for the standard ops of ONNX."""
