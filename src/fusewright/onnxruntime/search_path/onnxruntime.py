"""Importing this as `onnxruntime` gives the stand-in, since an import returns what it leaves in `sys.modules`."""

from fusewright.onnxruntime import install

if __name__ == "onnxruntime":
    install()
