"""The benchmark: `python -m benchmarks` builds public models and times them beside ONNX Runtime and OpenVINO."""
