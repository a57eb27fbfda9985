"""The CUDA target: kernels generated as Triton, and replayed as one CUDA graph."""

from fusewright.targets.cuda.building import build
