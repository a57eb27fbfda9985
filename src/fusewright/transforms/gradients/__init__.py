"""Reverse-mode differentiation as a graph transform."""

from fusewright.transforms.gradients.grad import grad
from fusewright.transforms.gradients.named_weights import weights, weights_as_inputs
