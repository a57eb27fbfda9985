"""Reading ONNX. `model.read_model` is the way in. The converters in ops/, contrib/ and ml/ import this reader."""
