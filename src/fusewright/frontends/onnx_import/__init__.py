"""ONNX in. `model.read_model` is the way in, and each op's converter is a function marked with `converts`."""
