"""On `sys.path`, this folder stands for an installed ONNX Runtime. `fusewright exec` puts it first."""
