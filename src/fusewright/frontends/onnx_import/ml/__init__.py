"""Converters for the ops of classical machine learning."""

DOMAIN = "ai.onnx.ml"
