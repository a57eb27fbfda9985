"""Turns the float ops between dequantize and quantize nodes (QDQ form) into integer arithmetic."""
