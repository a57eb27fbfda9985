"""What Optimum needs of `onnxruntime.transformers`, for when ONNX Runtime is not installed."""
