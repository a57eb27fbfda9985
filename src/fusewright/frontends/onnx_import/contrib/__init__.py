"""Converters for the contrib ops of ONNX Runtime."""

DOMAIN = "com.microsoft"
